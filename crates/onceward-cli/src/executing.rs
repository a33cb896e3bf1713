//! Showing the calls that a run is executing.

use onceward::Json;
use onceward::views::Executing;
use onceward_core::Timestamp;
use serde_json::json;

use crate::output::time;

/// Such as `step search for 2m 5s`.
pub(crate) fn words(call: &Executing, now: Timestamp) -> String {
    let age = jiff::SignedDuration::from_secs(seconds(call, now).try_into().unwrap_or(i64::MAX));
    format!("{} {} for {age:#}", call.kind, call.name)
}

pub(crate) fn plain(calls: &[Executing], now: Timestamp) -> Json {
    let plain = |it: &Executing| json!({"kind": it.kind, "name": it.name, "since": time(it.since), "seconds": seconds(it, now)});
    calls.iter().map(plain).collect()
}

fn seconds(call: &Executing, now: Timestamp) -> u64 {
    call.since.until(now).0 / 1000
}
