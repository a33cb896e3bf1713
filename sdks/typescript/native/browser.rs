//! A reply as the streams that browsers' chat clients read.

use std::sync::Arc;

use napi::bindgen_prelude::Uint8Array;
use napi::{Env, Result};
use napi_derive::napi;
use onceward::browser::{self, Chat, respond};
use onceward::operation::wire;
use tokio::sync::Mutex;

use crate::conversation::Conversation;
use crate::op::{Op, spawn};
use crate::values::raise;

#[napi(object, object_from_js = false)]
pub struct BrowserResponse {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub text: String,
    pub relay: Option<Relay>,
}

#[napi(object, object_from_js = false)]
pub struct Piece {
    pub text: Option<String>,
    pub is_unattended: bool,
}

#[napi]
pub struct Relay {
    relay: Arc<Mutex<browser::Relay>>,
    message: i64,
}

#[napi]
impl Relay {
    #[napi]
    pub fn message(&self) -> i64 {
        self.message
    }

    #[napi]
    pub fn next<'e>(&self, env: &'e Env, drives: bool) -> Result<Op<'e, Piece>> {
        let relay = Arc::clone(&self.relay);
        spawn(env, async move {
            let mut relay = relay.lock().await;
            Ok(Piece { text: relay.next(drives).await?, is_unattended: relay.is_unattended() })
        })
    }
}

#[napi]
impl Conversation {
    #[napi]
    pub fn respond<'e>(
        &self,
        env: &'e Env,
        opening: String,
        protocol: String,
        body: Option<Uint8Array>,
        by: Option<String>,
    ) -> Result<Op<'e, BrowserResponse>> {
        let chat = Chat::of(&self.0, self.1.clone(), wire::parse(&opening).map_err(raise)?, by);
        let (protocol, body) = (protocol.parse().map_err(raise)?, body.map(|it| it.to_vec()));
        spawn(env, async move {
            let browser::Response { status, headers, text, relay } = respond(chat, protocol, body.as_deref()).await?;
            let headers = headers.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            let relay = relay.map(|it| Relay { message: it.message().0 as i64, relay: Arc::new(Mutex::new(it)) });
            Ok(BrowserResponse { status, headers, text, relay })
        })
    }
}
