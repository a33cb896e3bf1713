//! What Prometheus scrapes, and the line that each request is logged with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use onceward::operation::{LatestSeal, ListWebhooks, ListWorkers, Tally};
use onceward::{Error, Status, WaitKind};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::problem::Problem;
use crate::request::{Labels, Shared, refusal};

/// It names the route, and never the path or the query, which are users' text and may hold a sign-in link.
pub(crate) async fn observe(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let (method, began) = (request.method().clone(), Instant::now());
    let response = next.run(request).await;
    let (status, seconds) = (response.status().as_u16(), began.elapsed().as_secs_f64());
    tracing::info!(method = format!("{:.16}", method.as_str()), route, status, seconds, "request");
    shared.timings.0.get_or_create(&vec![("route", route), ("status", status.to_string())]).observe(seconds);
    response
}

pub(crate) async fn answer(shared: &Shared, headers: &HeaderMap) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    match scrape(shared, headers).await {
        Ok(text) => shared.stamp(([(CONTENT_TYPE, kind)], text).into_response()),
        Err(problem) => shared.stamp(problem.guided(None).into_response()),
    }
}

async fn scrape(shared: &Shared, headers: &HeaderMap) -> Result<String, Box<Problem>> {
    let session = shared.admit(headers).await?;
    let tally = session.ask(Tally { since: None, period: None }).await.map_err(refusal)?;
    let workers = session.ask(ListWorkers {}).await.map_err(refusal)?.len();
    let leaves = session.ask(LatestSeal {}).await.map_err(refusal)?.size;
    // Each is there even at zero, so that an alert can tell none from no news.
    let mut runs: BTreeMap<_, _> = Status::ALL.iter().map(|status| (status.to_string(), 0.0)).collect();
    let mut waits: BTreeMap<_, _> = WaitKind::FOR_PEOPLE.iter().map(|kind| (kind.to_string(), 0.0)).collect();
    for row in &tally {
        *runs.entry(row.status.to_string()).or_default() += row.runs as f64;
        row.waits.iter().for_each(|kind| *waits.entry(kind.to_string()).or_default() += row.runs as f64);
    }
    // Only an operator may list the webhooks, but whoever has come this far may count them.
    let mut webhooks: BTreeMap<_, _> = ["ok", "failing", "gone"].map(|state| (state.to_owned(), 0.0)).into();
    for webhook in shared.host.owner().ask(ListWebhooks {}).await.map_err(refusal)? {
        let is_failing = webhook.error.is_some() && webhook.behind > 0;
        let state = if webhook.gone {
            "gone"
        } else if is_failing {
            "failing"
        } else {
            "ok"
        };
        *webhooks.entry(state.to_owned()).or_default() += 1.0;
    }
    let oldest_call = tally.iter().filter_map(|row| row.executing_since).min();
    let oldest_call_ms = oldest_call.map_or(0, |since| since.until(shared.host.now()).0);
    let mut registry = Registry::with_prefix("onceward");
    for (name, help, label, values) in [
        ("runs", "Runs, by status", "status", runs),
        ("waiting_runs", "Runs that have a wait, by its kind", "kind", waits),
        ("webhooks", "Webhooks, by how sending to them goes", "state", webhooks),
    ] {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (word, value) in values {
            family.get_or_create(&vec![(label, word)]).set(value);
        }
        registry.register(name, help, family);
    }
    for (name, help, value) in [
        ("run_entries", "Entries in runs", tally.iter().map(|row| row.entries as f64).sum()),
        ("spent_usd", "What runs have spent", tally.iter().map(|row| row.usd).sum()),
        ("spent_tokens", "The tokens that runs have used", tally.iter().map(|row| row.tokens as f64).sum()),
        ("oldest_call_seconds", "How long the oldest call has been executing", oldest_call_ms as f64 / 1000.0),
        ("workers", "Workers that are present", workers as f64),
        ("sealed_leaves", "The size of the latest seal", leaves as f64),
    ] {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value + 0.0);
        registry.register(name, help, gauge);
    }
    registry.register("http_request_duration_seconds", "This server's requests", shared.timings.0.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(|error| refusal(Error::internal(error)))?;
    Ok(text)
}
