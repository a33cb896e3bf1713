//! One request by somebody who is signed in, and the addresses of pages.

use maud::{Markup, html};
use onceward::host::Session;
use onceward::operation::{List, Request, RunSummary};
use onceward::{Error, Limits, Result};
use onceward_core::{RunId, Timestamp};

#[derive(Clone)]
pub(super) struct PageContext {
    pub(super) session: Session,
    /// What its forms carry, and another site cannot know.
    pub(super) token: String,
    pub(super) path: String,
    pub(super) now: Timestamp,
    pub(super) limits: Limits,
}

impl PageContext {
    pub(super) async fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        self.session.ask(request).await
    }

    /// Whether to offer something. It is the engine that refuses.
    pub(super) fn may<R: Request>(&self) -> bool {
        self.session.caller().role.reach(R::ROW.right).is_some()
    }

    pub(super) fn run_id(&self, id: &str) -> Result<RunId> {
        RunId::new(id, &self.limits)
    }

    /// A run as the index has it, which takes no longer for a long one.
    pub(super) async fn summary(&self, id: &RunId) -> Result<RunSummary> {
        let found = self.ask(List { id: Some(id.clone()), ..List::newest(1) }).await?.runs.pop();
        found.ok_or_else(|| Error::NotFound(format!("there is no run {id}, or it has been erased")))
    }

    /// A form that has `action` done, with these `fields` besides its own.
    pub(super) fn form(&self, action: &str, fields: &[(&str, &str)], body: Markup) -> Markup {
        let own = [("do", action), ("token", &self.token), ("back", &self.path)];
        html! {
            form.act method="post" action="/ui/act" {
                @for (name, value) in own.iter().chain(fields) { input type="hidden" name=(name) value=(value); }
                (body)
                p.complaint role="alert" {}
            }
        }
    }
}

/// Ids go in the query, where neither a slash nor `..` means anything. A parameter with no value is left out.
pub(super) fn link(path: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

pub(super) fn run_link(run: &RunId, view: &str, at: Option<u64>) -> String {
    link("/ui/run", &[("id", run.as_str()), ("view", view), ("at", &at.map(|at| at.to_string()).unwrap_or_default())])
}

/// `path` if it is one of the console's own, so that no link can send somebody on to another site.
pub(super) fn local_path(path: &str) -> &str {
    let (route, is_plain) = (path.split('?').next().unwrap_or_default(), path.bytes().all(|it| it.is_ascii_graphic()));
    let is_page = route.strip_prefix("/ui/").is_some_and(|page| page.bytes().all(|it| it.is_ascii_lowercase()));
    if is_plain && (is_page || route == "/ui") { path } else { "/ui" }
}
