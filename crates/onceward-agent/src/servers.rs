//! MCP servers: starting them, listing their tools, and telling how a call went.
//!
//! What matters of a failure is whether the tool may have run. Only a call that was never sent is known not to have.
//! No error code proves it: some servers say "invalid params" after the tool has run, if its result is malformed.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use onceward::{Json, http};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Url, redirect};
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, ErrorCode, ProtocolVersion, Tool};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{Peer, RoleClient, ServiceError};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// How long a server may take to start. A launcher may have to download it first.
pub(crate) const STARTING: Duration = Duration::from_secs(120);
/// How long `rmcp` waits for the answer to its probe.
const PROBING: Duration = Duration::from_secs(10);
/// A server's environment has these of ours. It must not see the model's key, or the store's.
const INHERITED: [&str; 12] = [
    "HOME",
    "LANG",
    "LC_ALL",
    "LOGNAME",
    "PATH",
    "SHELL",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TERM",
    "TMPDIR",
    "TZ",
    "USER",
];

type Connected = Result<RunningService<RoleClient, ()>, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) struct Server {
    pub(crate) name: String,
    pub(crate) address: Address,
    /// Whether its tools change nothing but the workspace.
    pub(crate) workspace_only: bool,
    pub(crate) trust_hints: bool,
    pub(crate) approval: bool,
    pub(crate) timeout: Duration,
    /// By tool, each with its place in the file.
    pub(crate) rules: BTreeMap<String, (String, Rule)>,
    /// With the workspace that it was made for.
    pub(crate) connection: Mutex<Option<(PathBuf, RunningService<RoleClient, ()>)>>,
}

pub(crate) enum Address {
    /// Each word and value is in pieces, between which goes the workspace.
    Command {
        words: Vec<Vec<String>>,
        env: Vec<(String, Vec<String>)>,
        folder: PathBuf,
    },
    Url {
        url: Url,
        headers: HashMap<HeaderName, HeaderValue>,
    },
}

/// What the file says of one tool.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    pub(crate) read_only: Option<bool>,
    pub(crate) approval: Option<bool>,
    #[serde(default)]
    pub(crate) hidden: bool,
}

/// Why a call has no result.
pub(crate) enum CallError {
    /// The tool did not run.
    Unsent(String),
    /// It may have, though the server calls the request wrong. So the same request would fail again.
    Rejected(String),
    /// It may have.
    Unknown(String),
}

impl Server {
    pub(crate) fn rule(&self, tool: &str) -> Rule {
        self.rules.get(tool).map(|(_, rule)| *rule).unwrap_or_default()
    }

    pub(crate) async fn tools(&self, workspace: &Path) -> Result<Vec<Tool>, String> {
        let listed = timeout(STARTING, self.peer(workspace).await?.list_all_tools()).await;
        let listed = listed.map_err(|late| late.to_string()).and_then(|listed| listed.map_err(|why| why.to_string()));
        let tools = listed.map_err(|why| format!("the server {} did not list its tools: {why}", self.name))?;
        self.check_rules(&tools.iter().map(|tool| tool.name.as_ref()).collect::<Vec<_>>()).map(|()| tools)
    }

    /// A misspelt rule would let a tool run without its approval.
    pub(crate) fn check_rules(&self, tools: &[&str]) -> Result<(), String> {
        match self.rules.iter().find(|(name, _)| !tools.contains(&name.as_str())) {
            Some((name, (place, _))) => {
                Err(format!("{place}: the server {} has no tool {name}; it has {:.1000}", self.name, tools.join(", ")))
            }
            None => Ok(()),
        }
    }

    /// The tool's text, or `{"error": text}` if it says that it failed.
    pub(crate) async fn call(&self, tool: &str, arguments: &Json, workspace: &Path) -> Result<Json, CallError> {
        let peer = self.peer(workspace).await.map_err(CallError::Unsent)?;
        let mut request = CallToolRequestParams::new(tool.to_owned());
        request.arguments = arguments.as_object().cloned();
        let refusals = [ErrorCode::INVALID_PARAMS, ErrorCode::METHOD_NOT_FOUND, ErrorCode::INVALID_REQUEST];
        let why = match timeout(self.timeout, peer.call_tool_once(request)).await {
            Ok(Ok(CallToolResponse::Complete(result))) => return Ok(read(&result)),
            Ok(Err(ServiceError::McpError(error))) if refusals.contains(&error.code) => {
                let why = format!("the server {} answered error {}: {:.1000}", self.name, error.code.0, error.message);
                return Err(CallError::Rejected(why));
            }
            Ok(Ok(_)) => "asked for input, or began a task, neither of which is supported".to_owned(),
            Ok(Err(error)) => format!("gave no result: {error}"),
            Err(_) => format!("gave no result within {} s", self.timeout.as_secs()),
        };
        Err(CallError::Unknown(format!("the server {} {why:.1000}", self.name)))
    }

    pub(crate) async fn close(&self) {
        if let Some((_, connection)) = self.connection.lock().await.take() {
            connection.cancel().await.ok();
        }
    }

    /// Starts the server, or starts it again if it has died or the workspace has moved.
    async fn peer(&self, workspace: &Path) -> Result<Peer<RoleClient>, String> {
        let mut kept = self.connection.lock().await;
        let is_good = |(folder, it): &(PathBuf, RunningService<_, _>)| folder == workspace && !it.is_transport_closed();
        let connection = match kept.take().filter(is_good) {
            Some((_, connection)) => connection,
            None => {
                let made = timeout(STARTING, self.connect(workspace)).await.unwrap_or_else(|late| Err(late.into()));
                made.map_err(|why| format!("the server {} cannot be reached: {:.1000}", self.name, why.to_string()))?
            }
        };
        Ok(kept.insert((workspace.to_owned(), connection)).1.peer().clone())
    }

    /// A server that is slow to answer the probe is taken to speak an older revision of MCP. If it was only slow to
    /// start, it answers the probe after all and refuses the old handshake. So it gets a second try, with no such guess.
    async fn connect(&self, workspace: &Path) -> Connected {
        let (began, newest) = (Instant::now(), || vec![ProtocolVersion::V_2026_07_28]);
        let either = ClientLifecycleMode::Auto { preferred_versions: newest(), legacy_version: None };
        match self.connect_as(either, workspace).await {
            Err(first) if began.elapsed() >= PROBING => {
                let only_newest = ClientLifecycleMode::Discover { preferred_versions: newest() };
                self.connect_as(only_newest, workspace).await.map_err(|_| first)
            }
            connected => connected,
        }
    }

    async fn connect_as(&self, lifecycle: ClientLifecycleMode, workspace: &Path) -> Connected {
        match &self.address {
            Address::Command { words, env, folder } => {
                let whole = |pieces: &Vec<String>| {
                    pieces.iter().map(OsString::from).collect::<Vec<_>>().join(workspace.as_os_str())
                };
                let mut words = words.iter().map(whole);
                let program = PathBuf::from(words.next().unwrap_or_default());
                let mut command = Command::new(if program.components().count() > 1 {
                    folder.join(&program)
                } else {
                    program.clone()
                });
                command.args(words).current_dir(folder).env_clear();
                command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
                command.envs(env.iter().map(|(name, value)| (name, whole(value))));
                let child = TokioChildProcess::new(command).map_err(|why| format!("{}: {why}", program.display()))?;
                Ok(().serve_with_lifecycle(child, lifecycle).await?)
            }
            Address::Url { url, headers } => {
                let client = http::suited(reqwest::Client::builder().redirect(redirect::Policy::none()), url);
                let client = client.default_headers(headers.clone().into_iter().collect()).build()?;
                // This sends a call again only if the server says that it does not know the session, and so took none.
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                Ok(
                    ().serve_with_lifecycle(StreamableHttpClientTransport::with_client(client, config), lifecycle)
                        .await?,
                )
            }
        }
    }
}

fn read(result: &CallToolResult) -> Json {
    let text =
        |block: Json| match block["text"].as_str().or(block["resource"]["text"].as_str()).or(block["uri"].as_str()) {
            Some(text) => text.to_owned(),
            None => format!("[{} left out]", block["type"].as_str().unwrap_or("content")),
        };
    let text = match &result.structured_content {
        Some(structured) if result.content.is_empty() => structured.to_string(),
        _ => result.content.iter().map(|block| text(json!(block))).collect::<Vec<_>>().join("\n"),
    };
    if result.is_error == Some(true) { json!({"error": text}) } else { text.into() }
}
