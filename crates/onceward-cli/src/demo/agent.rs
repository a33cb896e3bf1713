//! The refund agent, written twice: on Onceward, and as a plain program.

use std::io;
use std::net::SocketAddr;

use onceward::{Context, Finding, Flow, Result};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::service::{self, Payment, Request};
use super::tickets::Ticket;

/// Stands in for a language model.
pub(super) fn deserves_refund(text: &str) -> bool {
    let text = text.to_lowercase();
    ["refund", "twice", "broken", "damaged", "wrong", "never arrived", "missing"].iter().any(|word| text.contains(word))
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(super) struct Progress {
    handled: usize,
    refunds: usize,
    cents: u64,
}

pub(super) async fn durable(cx: Context, tickets: Vec<Ticket>, payments: SocketAddr) -> Result<Progress> {
    let tickets = &tickets;
    let turn = |cx: Context, mut progress: Progress| async move {
        let Some(ticket) = tickets.get(progress.handled) else { return Ok(Flow::Done(progress)) };
        if cx.step("decide", &ticket.text).run(|text| async { Ok(deserves_refund(text)) }).await? {
            let _receipt: String = cx
                .effect("refund", ticket.clone())
                .lookup(move |key, _| async move {
                    let receipt: Option<String> = ask(payments, Request::Find(key)).await?;
                    Ok(receipt.map_or(Finding::NotHappened, Finding::Happened))
                })
                .run(move |key, ticket| async move { Ok(ask(payments, pay(key, ticket)).await?) })
                .await?;
            progress.refunds += 1;
            progress.cents += u64::from(ticket.cents);
        }
        progress.handled += 1;
        Ok(Flow::Continue(progress))
    };
    cx.loop_("tickets", Progress::default()).run(turn).await
}

pub(super) async fn plain(tickets: Vec<Ticket>, payments: SocketAddr) -> io::Result<()> {
    for ticket in tickets.into_iter().filter(|ticket| deserves_refund(&ticket.text)) {
        let _receipt: String = ask(payments, pay(String::new(), ticket)).await?;
    }
    Ok(())
}

fn pay(reference: String, ticket: Ticket) -> Request {
    Request::Pay(Payment { reference, ticket: ticket.id, order: ticket.order, cents: ticket.cents })
}

async fn ask<T: DeserializeOwned + Send + 'static>(payments: SocketAddr, request: Request) -> io::Result<T> {
    tokio::task::spawn_blocking(move || service::ask(payments, &request)).await?
}
