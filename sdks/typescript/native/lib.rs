//! The driver and the operation table, for Node. `src/native.ts` describes what is here.
//!
//! Values cross as their tagged text, or as an outline and the histories that it names.
//! Whatever can wait runs on threads of ours and returns a promise, which alone keeps
//! the process alive.

#![cfg_attr(test, allow(dead_code, reason = "napi registers nothing in a test build"))]

mod browser;
mod call;
mod conversation;
mod driver;
mod history;
mod memory;
mod op;
mod store;
mod values;
mod worker;

use napi::Result;
use napi_derive::napi;

use crate::values::raise;

#[napi]
pub fn command_line(args: Vec<String>, this_program: Vec<String>) -> u8 {
    let os = |words: Vec<String>| words.into_iter().map(Into::into).collect();
    onceward_cli::main(os(args), os(this_program))
}

#[napi]
pub fn price(model: String, provider: Option<String>, tokens: Vec<i64>) -> Result<String> {
    let [input, output, cache_read, cache_write] = [0, 1, 2, 3].map(|at| tokens.get(at).map_or(0, |it| *it as u64));
    let tokens = onceward::Tokens::new(input, output).cached(cache_read, cache_write);
    Ok(onceward::price(&model, provider.as_deref(), tokens).map_err(raise)?.usd.unwrap_or_default().to_string())
}

#[napi]
pub fn set_price(model: String, price: String) -> Result<()> {
    onceward::operation::wire::parse(&price).and_then(|price| onceward::set_price(&model, price)).map_err(raise)
}

#[napi]
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
