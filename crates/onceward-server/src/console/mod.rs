//! The console: pages for people, made on the server from the same operations as the API, under the same roles.
//!
//! Every page is a GET that works without its script, and every change is a POST to `act`. The script only fetches
//! pages again, to keep parts of them live, and to load the parts that must read a long journal.

mod act;
mod auth;
mod context;
mod conversation;
mod forms;
mod inbox;
mod layout;
mod ledger;
pub(crate) mod link;
mod moments;
mod question;
mod records;
mod run;
mod runs;
mod timeline;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, any, get, post};
use onceward::host::Host;
use onceward::{Error, Result};
use serde::de::DeserializeOwned;

use self::auth::Sessions;
use self::context::PageContext;
use self::layout::Page;
use crate::problem::Problem;
use crate::routes::read_query;

const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

pub(crate) struct Console {
    host: Host,
    sessions: Sessions,
}

impl Console {
    pub(crate) fn new(host: Host, port: u16, is_tls: bool) -> Arc<Self> {
        Arc::new(Self { host, sessions: Sessions::new(port, is_tls) })
    }

    /// A path that signs in whoever first opens it, as the owner of the store.
    pub(crate) fn invite(&self) -> Result<String> {
        Ok(format!("/ui/sign-in?link={}", self.sessions.invite()?))
    }

    pub(crate) fn router(self: &Arc<Self>) -> Router {
        let file = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
        Router::new()
            .route("/ui", self.page(inbox::page))
            .route("/ui/", get(async || Redirect::to("/ui")))
            .route("/ui/runs", self.page(runs::page))
            .route("/ui/run", self.page(run::page))
            .route("/ui/compare", self.page(moments::compare))
            .route("/ui/records", self.page(records::list))
            .route("/ui/record", self.page(records::page))
            .route("/ui/ledger", self.page(ledger::page))
            .route("/ui/stability", self.page(ledger::stability))
            .route("/ui/sign-in", get(auth::show).post(auth::sign_in))
            .route("/ui/act", post(act::answer))
            .route("/ui/console.css", file("text/css; charset=utf-8", include_str!("console.css")))
            .route("/ui/console.js", file("text/javascript; charset=utf-8", include_str!("console.js")))
            .route("/ui/icon.svg", file("image/svg+xml", include_str!("icon.svg")))
            .route("/ui/{*rest}", any(async || refused(None, Error::NotFound("there is no such page".to_owned()))))
            .layer(axum::middleware::map_response(guard))
            .with_state(Arc::clone(self))
    }

    fn page<Q, F>(self: &Arc<Self>, render: fn(PageContext, Q) -> F) -> MethodRouter<Arc<Self>>
    where
        Q: DeserializeOwned + Send + 'static,
        F: Future<Output = Result<Page>> + Send + 'static,
    {
        let console = Arc::clone(self);
        get(async move |request: Request| {
            let head = request.into_parts().0;
            let cx = match console.authenticate(&head).await {
                Ok(cx) => cx,
                Err(Error::Unauthorized(_)) => return auth::redirect_to_sign_in(&head),
                Err(error) => return refused(None, error),
            };
            let page = async { render(cx.clone(), read_query(head.uri.query().unwrap_or_default())?).await };
            match page.await {
                Ok(page) => layout::shell(Some(&cx), console.sessions.take_flash(&head), &page).into_response(),
                Err(error) => refused(Some(&cx), error),
            }
        })
    }
}

fn refused(cx: Option<&PageContext>, error: Error) -> Response {
    let (message, status) = (error.to_string(), Problem::from(error).status());
    (status, layout::shell(cx, None, &layout::problem(status == StatusCode::NOT_FOUND, &message))).into_response()
}

async fn guard(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
