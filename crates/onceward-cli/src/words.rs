//! Reading values, paths, moments and spans from the command line.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use jiff::SpanRelativeTo;
use jiff::civil::DateTime;
use onceward::records::Data;
use onceward::{Client, Json, Millis, Moment, Seq, Value};
use onceward_core::{Time, Timestamp};
use serde::de::DeserializeOwned;

use crate::output::Problem;

/// The text of a file that a person wrote.
pub(crate) fn file(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => format!("{} is not UTF-8; if it is UTF-16, save it again as UTF-8", path.display()),
        _ => format!("{} cannot be read: {error}", path.display()),
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let advice = "text needs its quotes, as in '\"paid\"', and a file is given as @FILE";
    let Some(name) = text.strip_prefix('@') else {
        return serde_json::from_str(text).map_err(|error| format!("it is not JSON ({error}); {advice}"));
    };
    let text = file(&onceward::host::expand_home(name)).map_err(|why| format!("{why}; {advice}"))?;
    serde_json::from_str(&text).map_err(|error| format!("{name} is not JSON: {error}"))
}

/// JSON, or `@FILE` for JSON in a file.
pub(crate) fn json(text: &str) -> Result<Json, String> {
    let data = data(text)?;
    data.check_whole_numbers().map_err(|why| why.to_string())?;
    read(data.text())
}

/// The same, kept as it is written.
pub(crate) fn data(text: &str) -> Result<Data, String> {
    read(text)
}

/// JSON, `@FILE`, or else bare text. What opens like JSON must be JSON, so that a slip is not taken for a sentence.
pub(crate) fn json_or_text(text: &str) -> Result<Json, String> {
    match text.trim_start().starts_with(['{', '[', '"', '@']) || serde_json::from_str::<Json>(text).is_ok() {
        true => json(text),
        false => Ok(text.into()),
    }
}

/// An entry's number, or a time.
pub(crate) fn moment(text: &str) -> Result<Moment, String> {
    text.trim().parse().map(|seq| Moment::Seq(Seq(seq))).or_else(|_| time(text).map(|time| Moment::Time(time.0)))
}

/// A date, a time of today, both, or a span from now. One with no offset is local.
pub(crate) fn time(text: &str) -> Result<Time, String> {
    let (text, now) = (text.trim(), jiff::ZonedDateTime::now());
    let text = text.strip_suffix("UTC").map_or(text.to_owned(), |time| format!("{}Z", time.trim_end()));
    let local = |time: DateTime| now.time_zone().to_timestamp(time);
    let today = || text.contains(':').then(|| local(now.date().to_datetime(text.parse().ok()?)).ok())?;
    let relative = || {
        let span = text.strip_prefix("in ").or(text.ends_with(" ago").then_some(&text))?;
        Some(now.checked_add(span.parse::<jiff::Span>().ok()?).ok()?.timestamp())
    };
    let time = text.parse().ok().or_else(|| local(text.parse().ok()?).ok()).or_else(today).or_else(relative);
    let advice = "write a time like 2026-03-01T09:30:00Z, '2026-03-01 09:30', 09:30, '10m ago' or 'in 2d'";
    Ok(Time(Timestamp(time.ok_or(advice)?.as_millisecond().try_into().unwrap_or(0))))
}

/// A path. A shell leaves `~` as it is in `--out=~/file` and in `@~/file`.
pub(crate) fn path(text: &str) -> Result<PathBuf, Infallible> {
    Ok(onceward::host::expand_home(text))
}

/// A span with its units, such as `90d` or `1h 30m`. A day is 24 hours.
pub(crate) fn age(text: &str) -> Result<Millis, String> {
    let days = SpanRelativeTo::days_are_24_hours();
    let span = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days)).ok();
    let millis = span.and_then(|span| span.as_millis().try_into().ok()).map(Millis);
    millis.ok_or_else(|| "it is not a number of weeks, days, hours, minutes or seconds, such as 90d or 12h".to_owned())
}

pub(crate) fn value(client: &Client, json: Json) -> Result<Value, Problem> {
    Ok(Value::from_plain(json, &client.options().limits)?)
}
