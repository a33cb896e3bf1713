//! Conversations, for browsers' chat clients.

use std::sync::Arc;

use axum::Router;

use crate::request::Shared;

pub(crate) fn router(_: &Arc<Shared>) -> Router {
    Router::new()
}
