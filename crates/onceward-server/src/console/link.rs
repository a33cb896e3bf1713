//! The page behind a link in a webhook's event, on which a person answers one question without signing in.
//!
//! Mail scanners and chat previews open links, so a GET only shows the question. It takes the form's POST to answer.
//! The page has no script, and its addresses are relative, so that a proxy need pass on only `/answer`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use maud::{DOCTYPE, Markup, html};
use onceward::host::Link;
use onceward::{Error, Result, Value};

use super::forms::Form;
use super::layout::{sentence, text};
use super::question::Question;
use crate::problem::Problem;
use crate::request::{FIXED_LIMIT, Shared};

const POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; \
    frame-ancestors 'none'; base-uri 'none'";
const TOO_LARGE: &str = "this is too large to show in full, so it cannot be approved from a link; use the console";

pub(crate) fn router(shared: &Arc<Shared>) -> Router {
    let file = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/answer", get(show).post(answer))
        .route("/answer/style.css", file("text/css; charset=utf-8", include_str!("console.css")))
        .route("/answer/icon.svg", file("image/svg+xml", include_str!("icon.svg")))
        .layer(axum::middleware::map_response(guard))
        .with_state(Arc::clone(shared))
}

/// Mail programs add parameters of their own to a link, so any others are overlooked.
async fn show(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let query = request.uri().query().unwrap_or_default().to_owned();
    let given = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "link").unwrap_or_default().1;
    match open(&shared, &given).await {
        Ok(link) => form(&link, &given, "", None).await.unwrap_or_else(refused),
        Err(refusal) => *refusal,
    }
}

async fn answer(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let sent = match Form::read(request.into_body(), FIXED_LIMIT.0).await {
        Ok(sent) => sent,
        Err(error) => return refused(error),
    };
    let link = match open(&shared, sent.text("link")).await {
        Ok(link) => link,
        Err(refusal) => return *refusal,
    };
    match record(&shared, &link, &sent).await {
        Ok(title) => outcome(StatusCode::OK, title, "Your answer is on record. You can close this page."),
        Err(error @ (Error::Invalid(_) | Error::InvalidField { .. })) => {
            form(&link, sent.text("link"), sent.text("reason"), Some(error)).await.unwrap_or_else(refused)
        }
        Err(error) => refused(error),
    }
}

async fn open(shared: &Shared, given: &str) -> Result<Link, Box<Response>> {
    let link = shared.host.open_link(given).await.map_err(refused)?;
    let too_often = |_| outcome(StatusCode::TOO_MANY_REQUESTS, "Too many requests", "Try again in a second.");
    shared.count_request(&link.requester()).map_err(too_often)?;
    Ok(link)
}

/// Returns what to tell the person.
async fn record(shared: &Shared, link: &Link, sent: &Form) -> Result<&'static str> {
    let (answer, (_, wait)) = (sent.value()?, link.question().await?);
    let question = Question::of(&wait)?;
    let title = match (question.is_approval(), answer == true) {
        (_, true) if !question.is_shown_in_full() => return Err(Error::Invalid(TOO_LARGE.to_owned())),
        (true, true) => "Approved",
        (true, false) => "Denied",
        (false, _) => "Answered",
    };
    link.answer(Value::from_plain(answer, shared.host.limits())?, sent.optional("reason")).await.map(|()| title)
}

async fn form(link: &Link, given: &str, reason: &str, complaint: Option<Error>) -> Result<Response> {
    let (agent, wait) = link.question().await?;
    let question = Question::of(&wait)?;
    let may_approve = !question.is_yes_or_no() || question.is_shown_in_full();
    let body = html! {
        article.card.wait {
            header {
                (question.pill())
                h2 { (text(&wait.name)) }
                span.quiet { (text(link.run())) " · " (text(&agent)) }
            }
            div.sides {
                div {
                    p { (text(wait.reason())) }
                    @if !may_approve { p.complaint { (sentence(TOO_LARGE)) } }
                    (question.terms(None))
                    (question.subject())
                }
                div {
                    form.act method="post" action="answer" {
                        input type="hidden" name="link" value=(given);
                        @if let Some(by) = link.by() { p { "You answer as " strong { (text(by)) } "." } }
                        (question.controls(reason, may_approve))
                        @if let Some(error) = &complaint { p.complaint role="alert" { (text(sentence(&error.to_string()))) } }
                    }
                }
            }
        }
    };
    let status = if complaint.is_some() { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK };
    Ok((status, shell(if question.is_approval() { "Approve or deny" } else { "Answer" }, body)).into_response())
}

fn refused(error: Error) -> Response {
    let (message, status) = (sentence(&error.to_string()), Problem::from(error).status());
    match status {
        // What is wrong with the store is for its operator, who has it in the log.
        _ if status.is_server_error() => {
            outcome(status, "The server is in trouble", "Open the link again later, to see how the question stands.")
        }
        StatusCode::UNAUTHORIZED => outcome(StatusCode::FORBIDDEN, "This link does not work", &message),
        StatusCode::CONFLICT | StatusCode::GONE => outcome(StatusCode::GONE, "Nothing is left to answer", &message),
        _ => outcome(status, "That did not work", &message),
    }
}

fn outcome(status: StatusCode, title: &str, message: &str) -> Response {
    (status, shell(title, html! { div.empty { h1 { (title) } p #outcome { (text(message)) } } })).into_response()
}

/// The title says nothing about the question, as a chat's preview shows it to the whole channel.
fn shell(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Onceward" }
                link rel="icon" href="answer/icon.svg";
                link rel="stylesheet" href="answer/style.css";
            }
            body {
                header.top { span.brand { img src="answer/icon.svg" alt="" width="22" height="22"; "Onceward" } }
                main { (body) }
            }
        }
    }
}

async fn guard(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-frame-options", "DENY"),
        ("x-content-type-options", "nosniff"),
        ("x-robots-tag", "noindex"),
        ("referrer-policy", "no-referrer"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
