//! Records as MCP tools, on standard input and output and at `/mcp`. No session is kept, in either revision of the
//! protocol: the key says who is calling, as it does everywhere else.

mod tools;

use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use onceward::host::{Host, Session};
use onceward::operation::{Operation, Reply};
use onceward::{Client, Error, Options, Result, Secret};
use onceward_core::record::MAX_BYTES;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use crate::request::{Shared, refusal};

const INSTRUCTIONS: &str = "Onceward keeps your work as signed records, so that you can carry on after losing your \
    context. Call list_work first, and finish what it lists. Call declare_intent before you begin anything long, \
    note_progress as you go, and complete_work at the end. You are not done until `remaining` is 0.";

/// The way to the engine.
#[derive(Clone)]
enum Assistant {
    /// One request over HTTP.
    Admitted(Session),
    /// The key is checked on each call, so that revoking it ends a long-lived process's use of it.
    Bearer(Host, Secret),
    Direct(Client),
}

impl Assistant {
    async fn send(&self, operation: Operation) -> Result<Reply> {
        match self {
            Self::Admitted(session) => Ok(session.execute(operation, None).await?.0),
            Self::Bearer(host, key) => Ok(host.authenticate(key.reveal()).await?.execute(operation, None).await?.0),
            Self::Direct(client) => client.send(operation).await,
        }
    }
}

impl ServerHandler for Assistant {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("onceward", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params(format!("there is no tool {:.64}", request.name), None);
        let operation =
            tools::operation(&request.name, request.arguments.clone().unwrap_or_default()).ok_or_else(unknown)?;
        let text = |json: onceward::Json| vec![ContentBlock::text(json.to_string())];
        Ok(match async { tools::reply(&self.send(operation?).await?) }.await {
            Ok(reply) => CallToolResult::success(text(reply)),
            Err(error) => CallToolResult::error(text(tools::refusal(&error))),
        }
        .into())
    }
}

/// Serves MCP on standard input and output until the input ends. With an API key in `options` the caller is that key's
/// bearer, even on a store that it could open directly.
pub async fn serve_mcp_on_stdio(options: Options) -> Result<()> {
    let assistant = match options.api_key.clone().filter(|_| !options.is_remote()) {
        Some(key) => {
            let host = Host::open(&options).await?;
            host.authenticate(key.reveal()).await?.check_has_key("MCP")?;
            Assistant::Bearer(host, key)
        }
        None => Assistant::Direct(Client::open(options).await?),
    };
    let served = assistant.clone().serve(rmcp::transport::stdio()).await;
    served.map_err(|why| Error::Invalid(format!("no MCP client is on standard input: {why}")))?.waiting().await.ok();
    match assistant {
        Assistant::Bearer(host, _) => host.seal().await?,
        Assistant::Direct(client) => client.wind_up().await,
        Assistant::Admitted(_) => {}
    }
    Ok(())
}

pub(crate) async fn answer(shared: Arc<Shared>, request: Request) -> Response {
    let admitted = shared.admit(request.headers()).await;
    let session = match admitted.and_then(|it| it.check_has_key("MCP").map(|()| it).map_err(refusal)) {
        Ok(session) => session,
        Err(problem) => return shared.stamp(problem.into_response()),
    };
    // A server may have any name. What keeps out a page that has taken that name is the key, and its origin.
    let local = ["http://localhost:*", "http://127.0.0.1:*", "http://[::1]:*"];
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts().with_allowed_origins(local);
    let config = config.with_legacy_session_mode(false).with_json_response(true).with_max_request_body_bytes(MAX_BYTES);
    let service = StreamableHttpService::new(
        move || Ok(Assistant::Admitted(session.clone())),
        Arc::<NeverSessionManager>::default(),
        config,
    );
    shared.stamp(service.handle(request).await.into_response())
}
