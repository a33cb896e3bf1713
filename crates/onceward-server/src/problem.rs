//! Errors, as RFC 9457 has them.

use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use onceward::operation::{NextStep, Outlook};
use onceward::{Error, StoreFault};
use onceward_core::text::inert;
use schemars::JsonSchema;
use serde::Serialize;

/// Why a request was refused, and what to do instead.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Problem {
    /// The status in words.
    title: &'static str,
    status: u16,
    /// What is wrong, and how to mend it.
    detail: String,
    /// A name for the cause that programs can rely on.
    code: &'static str,
    /// A JSON Pointer to the part of the body or query that is at fault.
    field: Option<String>,
    /// Where to read how this server is used.
    help: &'static str,
    /// How many records wait for the caller, if it is known who that is.
    remaining: Option<u64>,
    next_steps: Vec<NextStep>,
    /// The same error, for SDKs. Only the routes under `/v1/operations` have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        let (title, status, detail) = (status.canonical_reason().unwrap_or_default(), status.as_u16(), detail.into());
        Self {
            title,
            status,
            detail,
            code,
            field: None,
            help: "/llms.txt",
            remaining: None,
            next_steps: Vec::new(),
            error: None,
        }
    }

    /// Gives it another status and code. SDKs still get the error that it was made from.
    pub(crate) fn recast(self, status: StatusCode, code: &'static str) -> Self {
        Self { error: self.error, ..Self::new(status, code, self.detail) }
    }

    pub(crate) fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// Makes it one for people and models, who are also told what is left for them to do.
    pub(crate) fn guided(mut self, outlook: Option<Outlook>) -> Self {
        self.error = None;
        if let Some(Outlook { remaining, next_steps, .. }) = outlook {
            (self.remaining, self.next_steps) = (Some(remaining), next_steps);
        }
        self
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::KeyReused => StatusCode::BAD_REQUEST,
            Error::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Erased(_) => StatusCode::GONE,
            Error::Invalid(_) | Error::InvalidField { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Store { fault: StoreFault::Unavailable, .. } => StatusCode::SERVICE_UNAVAILABLE,
            Error::Store { fault: StoreFault::Full, .. } => StatusCode::INSUFFICIENT_STORAGE,
            Error::Store { .. }
            | Error::Tampered { .. }
            | Error::Violation { .. }
            | Error::Unverified(_)
            | Error::Key(_)
            | Error::Stopped
            | Error::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::CONFLICT,
        };
        if status.is_server_error() {
            log(&error);
        }
        let field = if let Error::InvalidField { field, .. } = &error { Some(field.clone()) } else { None };
        Self { field, error: Some(error.clone()), ..Self::new(status, error.code(), error.to_string()) }
    }
}

impl IntoResponse for Problem {
    fn into_response(mut self) -> Response {
        let status = self.status();
        if [StatusCode::UNAUTHORIZED, StatusCode::NOT_FOUND].contains(&status) {
            self.detail += ". GET /llms.txt says how to use this server.";
        }
        let body = serde_json::to_string(&self).unwrap_or_default();
        let mut response = (status, [(CONTENT_TYPE, "application/problem+json")], body).into_response();
        let advice = match status {
            // Its connection is what the server is short of.
            _ if self.code == "too_many_readers" => Some((CONNECTION, "close")),
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// Tells the operator of trouble that is not the caller's doing.
pub(crate) fn log(error: &Error) {
    tracing::error!(code = error.code(), "{}", inert(&error.to_string()));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_store(fault: StoreFault) -> Response {
        Problem::from(Error::Store { fault, message: String::new() }).into_response()
    }

    #[test]
    fn a_caller_is_told_to_try_again_only_if_the_trouble_may_pass() {
        let advice = |response: Response| (response.status().as_u16(), response.headers().contains_key(RETRY_AFTER));
        assert_eq!(advice(of_store(StoreFault::Unavailable)), (503, true));
        assert_eq!(advice(of_store(StoreFault::Full)), (507, false));
        assert_eq!(advice(of_store(StoreFault::ReadOnly)), (500, false));
        assert_eq!(advice(Problem::from(Error::Conflict(String::new())).into_response()), (409, false));
    }

    #[test]
    fn a_caller_with_no_key_is_told_how_to_send_one() {
        let response = Problem::from(Error::Unauthorized(String::new())).into_response();
        assert_eq!(response.status(), StatusCode::UNAUTHORIZED);
        assert_eq!(response.headers()[WWW_AUTHENTICATE], "Bearer");
        assert_eq!(response.headers()[CONTENT_TYPE], "application/problem+json");
    }

    #[test]
    fn everybody_is_told_the_field_at_fault_and_only_sdks_get_the_error_itself() {
        let error = Error::field("/ttl", "it is too long");
        let for_sdks = serde_json::json!(Problem::from(error.clone()));
        let for_people = serde_json::json!(Problem::from(error.clone()).guided(None));
        assert_eq!([&for_sdks["field"], &for_people["field"]], ["/ttl", "/ttl"]);
        assert_eq!(serde_json::from_value::<Error>(for_sdks["error"].clone()).unwrap(), error);
        assert_eq!(for_people.get("error"), None);
    }
}
