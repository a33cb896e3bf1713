//! Signing in, and telling our own pages' requests from another site's.
//!
//! A cookie holds a random name for a session, which is kept in this process alone, so no key reaches a browser's disk.
//! The key is checked again on every request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{COOKIE, HOST, ORIGIN, SET_COOKIE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use onceward::{Error, Result};
use onceward_core::Digest;
use parking_lot::Mutex;
use serde::Deserialize;

use super::context::{PageContext, link, local_path};
use super::forms::Form;
use super::layout::{self, Page};
use super::{Console, refused};
use crate::routes::read_query;

const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const INVITATION: Duration = Duration::from_secs(15 * 60);
/// A key's oldest session ends when it starts one more.
const SESSIONS_FOR_A_KEY: usize = 32;

pub(super) struct Sessions {
    /// Browsers share a machine's cookies among its ports.
    cookie: String,
    is_tls: bool,
    /// By the hashes of their names, so that the time of a look-up tells nothing.
    by_name: Mutex<HashMap<Digest, BrowserSession>>,
    invitation: Mutex<Option<(Digest, Instant)>>,
}

struct BrowserSession {
    /// The owner of the store has none.
    key: Option<String>,
    started: Instant,
    /// What came of its last change, for the next page.
    flash: Option<String>,
}

fn random() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| Error::Invalid(format!("there are no random numbers: {error}")))?;
    Ok(Digest(bytes).to_string())
}

impl Sessions {
    pub(super) fn new(port: u16, is_tls: bool) -> Self {
        Self { cookie: format!("onceward-{port}"), is_tls, by_name: Mutex::default(), invitation: Mutex::default() }
    }

    pub(super) fn invite(&self) -> Result<String> {
        let token = random()?;
        *self.invitation.lock() = Some((Digest::of(token.as_bytes()), Instant::now()));
        Ok(token)
    }

    fn name_in<'a>(&self, head: &'a Parts) -> Option<&'a str> {
        let cookies =
            head.headers.get_all(COOKIE).iter().filter_map(|it| it.to_str().ok()).flat_map(|it| it.split(';'));
        cookies.filter_map(|it| it.trim().split_once('=')).find(|(name, _)| *name == self.cookie).map(|(_, it)| it)
    }

    fn with_session<T>(&self, head: &Parts, change: impl FnOnce(&mut BrowserSession) -> T) -> Option<T> {
        let name = Digest::of(self.name_in(head)?.as_bytes());
        self.by_name.lock().get_mut(&name).filter(|session| session.started.elapsed() < LIFETIME).map(change)
    }

    pub(super) fn set_flash(&self, head: &Parts, flash: String) {
        self.with_session(head, |session| session.flash = Some(flash));
    }

    /// The script's own fetches leave it for the page that a person will see.
    pub(super) fn take_flash(&self, head: &Parts) -> Option<String> {
        self.with_session(head, |session| session.flash.take_if(|_| !head.headers.contains_key("x-onceward-script")))?
    }

    pub(super) fn sign_out(&self, head: &Parts) {
        self.name_in(head).map(|name| self.by_name.lock().remove(&Digest::of(name.as_bytes())));
    }

    fn start(&self, head: &Parts, key: Option<String>, to: &str) -> Result<Response> {
        let (name, mut by_name) = (random()?, self.by_name.lock());
        by_name.retain(|_, session| session.started.elapsed() < LIFETIME);
        let own: Vec<_> =
            by_name.iter().filter(|(_, it)| it.key == key).map(|(name, it)| (it.started, *name)).collect();
        own.iter().min().filter(|_| own.len() >= SESSIONS_FOR_A_KEY).map(|(_, oldest)| by_name.remove(oldest));
        by_name.insert(Digest::of(name.as_bytes()), BrowserSession { key, started: Instant::now(), flash: None });
        // A proxy may be what speaks TLS.
        let is_tls = self.is_tls || head.headers.get(ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https:"));
        let secure = if is_tls { "; Secure" } else { "" };
        let cookie = format!("{}={name}; Path=/ui; HttpOnly; SameSite=Lax{secure}", self.cookie);
        Ok(([(SET_COOKIE, cookie)], Redirect::to(local_path(to))).into_response())
    }
}

impl Console {
    pub(super) async fn authenticate(&self, head: &Parts) -> Result<PageContext> {
        let out = || Error::Unauthorized("you have been signed out; sign in again in another tab".to_owned());
        let session = match self.sessions.with_session(head, |session| session.key.clone()).ok_or_else(out)? {
            Some(key) => self.host.authenticate(&key).await?,
            None => self.host.owner(),
        };
        let token =
            Digest::of(format!("form {}", self.sessions.name_in(head).unwrap_or_default()).as_bytes()).to_string();
        let path = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        Ok(PageContext { session, token, path, now: self.host.now(), limits: *self.host.limits() })
    }
}

/// Refuses a request that a browser says another site has made. That includes another port of this machine.
pub(super) fn check_origin(head: &Parts) -> Result<()> {
    let header = |name: &str| head.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let is_ours = match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
        (Some(site), _) => site == "same-origin",
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) == header(HOST.as_str()),
        (None, None) => true,
    };
    is_ours.then_some(()).ok_or_else(|| Error::Forbidden("the request came from another site".to_owned()))
}

pub(super) fn redirect_to_sign_in(head: &Parts) -> Response {
    let wanted = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    Redirect::to(&link("/ui/sign-in", &[("to", &wanted)])).into_response()
}

#[derive(Default, Deserialize)]
struct SignInQuery {
    link: Option<String>,
    to: Option<String>,
}

pub(super) async fn show(State(console): State<Arc<Console>>, request: Request) -> Response {
    let head = request.into_parts().0;
    let SignInQuery { link, to } = read_query(head.uri.query().unwrap_or_default()).unwrap_or_default();
    let (sessions, to) = (&console.sessions, to.unwrap_or_default());
    let Some(given) = link.map(|link| Digest::of(link.as_bytes())) else { return form(&to, None) };
    match sessions.invitation.lock().take_if(|(token, made)| *token == given && made.elapsed() < INVITATION) {
        Some(_) => sessions.start(&head, None, &to).unwrap_or_else(|error| refused(None, error)),
        None if sessions.with_session(&head, |_| ()).is_some() => Redirect::to("/ui").into_response(),
        None => form(&to, Some("That link has been used, or is too old. Run onceward ui again.")),
    }
}

pub(super) async fn sign_in(State(console): State<Arc<Console>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let given = match async { check_origin(&head).and(Form::read(body, 16 << 10).await) }.await {
        Ok(given) => given,
        Err(error) => return refused(None, error),
    };
    let key = given.text("key").trim();
    match console.host.authenticate(key).await.and_then(|session| session.check_has_key("the console")) {
        Ok(()) => console.sessions.start(&head, Some(key.to_owned()), given.text("to")),
        Err(Error::Unauthorized(why) | Error::Forbidden(why)) => {
            Ok(form(given.text("to"), Some(&layout::sentence(&why))))
        }
        Err(error) => Err(error),
    }
    .unwrap_or_else(|error| refused(None, error))
}

fn form(to: &str, complaint: Option<&str>) -> Response {
    let body = html! {
        form.card.sign-in method="post" action="/ui/sign-in" {
            h1 { "Sign in" }
            input type="hidden" name="to" value=(local_path(to));
            label { "API key" input type="password" name="key" required autofocus autocomplete="current-password"; }
            @if let Some(complaint) = complaint { p.complaint role="alert" { (complaint) } }
            button.primary { "Sign in" }
            p.quiet {
                "What you can see and do depends on the key's role. An operator makes one with "
                code { "onceward keys create NAME --role approver" } "."
            }
        }
    };
    let status = if complaint.is_some() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    (status, layout::shell(None, None, &Page::new("", "Sign in", body))).into_response()
}

#[cfg(test)]
mod tests {
    use axum::http::header::LOCATION;

    use super::*;

    fn head(headers: &[(&str, &str)]) -> Parts {
        let request = headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        request.body(()).unwrap().into_parts().0
    }

    /// Returns the head of that browser's next request.
    fn sign_in_with(sessions: &Sessions, key: &str) -> Parts {
        let response = sessions.start(&head(&[]), Some(key.to_owned()), "").unwrap();
        let (cookie, _) = response.headers()[SET_COOKIE].to_str().unwrap().split_once(';').unwrap();
        assert!(!cookie.contains(key), "a key must not reach the browser's disk");
        head(&[("cookie", &format!("onceward-1=other; {cookie}"))])
    }

    fn key_of(sessions: &Sessions, head: &Parts) -> Option<String> {
        sessions.with_session(head, |session| session.key.clone())?
    }

    #[test]
    fn a_request_from_another_site_or_port_is_refused() {
        let is_taken = |header| check_origin(&head(&[("host", "localhost:80"), header])).is_ok();
        assert!(is_taken(("origin", "http://localhost:80")) && is_taken(("sec-fetch-site", "same-origin")));
        for header in [("origin", "http://localhost:81"), ("origin", "null"), ("sec-fetch-site", "same-site")] {
            assert!(!is_taken(header), "{header:?}");
        }
    }

    #[test]
    fn signing_out_ends_only_that_browsers_session() {
        let sessions = Sessions::new(80, false);
        let browsers = [sign_in_with(&sessions, "my key"), sign_in_with(&sessions, "my key")];
        sessions.sign_out(&browsers[0]);
        assert_eq!(browsers.map(|head| key_of(&sessions, &head)), [None, Some("my key".to_owned())]);
    }

    #[test]
    fn a_key_that_keeps_signing_in_ends_its_own_sessions_and_nobody_elses() {
        let sessions = Sessions::new(80, false);
        let other = sign_in_with(&sessions, "other key");
        let own: Vec<_> = (0..=SESSIONS_FOR_A_KEY).map(|_| sign_in_with(&sessions, "my key")).collect();
        assert_eq!(own.iter().filter_map(|head| key_of(&sessions, head)).count(), SESSIONS_FOR_A_KEY);
        assert!(key_of(&sessions, &other).is_some());
    }

    #[test]
    fn the_cookie_is_secure_behind_a_tls_proxy_and_signing_in_never_leaves_the_console() {
        let start =
            |origin| Sessions::new(80, false).start(&head(&[("origin", origin)]), None, "//example.com").unwrap();
        let is_secure = |origin| start(origin).headers()[SET_COOKIE].to_str().unwrap().ends_with("; Secure");
        assert_eq!(["https://localhost", "http://localhost"].map(is_secure), [true, false]);
        assert_eq!(start("http://localhost").headers()[LOCATION], "/ui");
    }
}
