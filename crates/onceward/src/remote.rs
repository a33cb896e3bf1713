//! The operation table, served by a server.
//!
//! A request whose reply is lost is sent again, until the server is back or our patience ends. That is safe because
//! each write either is harmless to repeat or carries an idempotency key.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use onceward_core::run::{Ending, Fact};
use onceward_core::{Digest, Error, Millis, Result, RunId, StoreFault, Timestamp, Value};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url, redirect};
use serde::Deserialize;
use tokio::time::Instant;

use crate::http::{cause, suited};
use crate::operation::{Backend, End, Hello, Operation, Reply, ReportCalls, SharedHistories, wire};
use crate::recent::Recent;
use crate::{Clock, Options, random};

/// How long to try for when a wrong address is likelier than a restart, or when the process is leaving.
const BRIEFLY: Duration = Duration::from_secs(3);
/// A server gives up on a busy database after a minute.
const SILENCE: Duration = Duration::from_secs(90);

pub(crate) struct Remote {
    http: reqwest::Client,
    /// With no slash at its end.
    address: String,
    patience: Duration,
    clock: Clock,
    /// The histories that runs have lately recorded, and that the server is therefore likely to have at hand.
    recorded: Recent<(RunId, Digest)>,
}

/// The part of an RFC 9457 problem that is meant for us.
#[derive(Deserialize)]
struct Problem {
    detail: String,
    error: Option<Error>,
}

enum Trouble {
    /// It may go away.
    Passing(String),
    Final(Error),
}

impl Remote {
    /// Checks the address and the key, and takes the server's limits and time into `options`.
    pub(crate) async fn connect(options: &mut Options) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(format!("the server's address {why}"));
        let url = Url::parse(&options.store).map_err(|error| invalid(&format!("cannot be read: {error}")))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(invalid("may have no user, password or query; put the key in ONCEWARD_API_KEY"));
        }
        let missing = || Error::Unauthorized("a server needs an API key; put one in ONCEWARD_API_KEY".to_owned());
        let mut bearer =
            HeaderValue::from_str(&format!("Bearer {}", options.api_key.as_ref().ok_or_else(missing)?.reveal().trim()))
                .map_err(|_| Error::Unauthorized("the API key has characters that no key has".to_owned()))?;
        bearer.set_sensitive(true);

        let http = reqwest::Client::builder()
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, bearer)]))
            .redirect(redirect::Policy::none())
            .connect_timeout(BRIEFLY)
            .pool_idle_timeout(Duration::from_secs(15));
        let http =
            suited(http, &url).build().map_err(|error| invalid(&format!("cannot be used: {}", cause(&error))))?;
        let address = url.as_str().trim_end_matches('/').to_owned();
        let (patience, clock) = (options.patience(), Clock::following());
        let remote = Self { http, address, patience, clock, recorded: Recent::default() };
        if let Reply::Hello(welcome) = remote.execute(Hello {}.into()).await? {
            (options.limits, options.actor, options.clock) =
                (welcome.limits, welcome.caller.name, remote.clock.clone());
        }
        Ok(remote)
    }

    async fn attempt(
        &self,
        name: &str,
        body: &Bytes,
        key: Option<&str>,
        timeout: Option<Duration>,
    ) -> Result<Reply, Trouble> {
        let mut request = self.http.post(format!("{}/v1/operations/{name}", self.address));
        request = request.header(CONTENT_TYPE, "application/json").body(body.clone());
        if let Some(key) = key {
            request = request.header("idempotency-key", key);
        }
        if let Some(timeout) = timeout {
            request = request.timeout(timeout);
        }
        let (sent, lost) = (Instant::now(), |error| Trouble::Passing(cause(&error)));
        let response = request.send().await.map_err(lost)?;
        let time = response.headers().get(wire::TIME_HEADER).and_then(|time| time.to_str().ok()?.parse().ok());
        time.inspect(|time| self.clock.follow(Timestamp(*time), sent.elapsed()));
        let (status, text) = (response.status(), response.text().await.map_err(lost)?);
        let problem = || wire::parse::<Problem>(&text).ok();
        match status {
            StatusCode::OK if time.is_some() => wire::named(name, &text)
                .map_err(|why| Trouble::Final(Error::newer_format(format_args!("the server's reply has {why}")))),
            StatusCode::REQUEST_TIMEOUT
            | StatusCode::TOO_MANY_REQUESTS
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT
                if problem().and_then(|it| it.error).is_none_or(|error| error.is_outage()) =>
            {
                Err(Trouble::Passing(problem().map_or(status.to_string(), |it| it.detail)))
            }
            _ => Err(Trouble::Final(match problem() {
                Some(Problem { detail, error }) => {
                    error.unwrap_or_else(|| Error::Invalid(format!("{} answered {status}: {detail}", self.address)))
                }
                None => Error::Store {
                    fault: StoreFault::NotAStore,
                    message: format!("{} answered {status}, and not as an Onceward server does", self.address),
                },
            })),
        }
    }

    async fn send(&self, operation: Operation, patience: Duration) -> Result<Reply> {
        let Operation::ReportCalls(mut request) = operation else { return self.send_as_is(operation, patience).await };
        match request.has_histories() {
            true => Box::pin(self.send_abridged(request, patience)).await,
            false => self.send_as_is(request.into(), patience).await,
        }
    }

    /// Sends reports without the histories that the server has, or with them if it turns out not to.
    async fn send_abridged(&self, mut request: ReportCalls, patience: Duration) -> Result<Reply> {
        // The server will find the histories in a value that an SDK wrote whole, so they must be found here too.
        request.restore(|_| None)?;
        let (run, shared, mut abridged) =
            (request.run.clone(), SharedHistories::of(&mut request.reports), request.clone());
        abridged.abridge(|id| self.recorded.has(&(run.clone(), id)))?;
        let mut reply = match self.send_as_is(abridged.into(), patience).await {
            Err(Error::InvalidField { field, .. }) if field == Value::UNKNOWN_HISTORY => {
                self.send_as_is(request.clone().into(), patience).await?
            }
            reply => reply?,
        };
        if let Reply::ReportCalls(reported) = &mut reply {
            reported.restore(&shared)?;
        }
        request.reports.retain(|it| !matches!(it.fact, Fact::Stepping | Fact::Billed | Fact::Reserving));
        SharedHistories::of(&mut request.reports).ids().for_each(|id| self.recorded.add((run.clone(), id)));
        Ok(reply)
    }

    /// Sends `operation` until the server answers, or has been away for `patience`. All tries have one idempotency key.
    async fn send_as_is(&self, operation: Operation, patience: Duration) -> Result<Reply> {
        let (row, body) = (operation.row(), Bytes::from(wire::body(&operation)?));
        let key = (!operation.is_safe_to_repeat()).then(random::uuid).transpose()?.map(|key| key.to_string());
        let wait = Duration::from(operation.wait());
        let (patience, timeout) = match operation {
            Operation::Hello(_) | Operation::End(End { ending: Ending::Release, .. }) => (BRIEFLY, Some(3 * BRIEFLY)),
            Operation::Verify(_) | Operation::VerifyIndex(_) | Operation::Diff(_) => (patience, None),
            Operation::Erase(_) | Operation::Prune(_) | Operation::Release(_) => (patience, None),
            _ => (patience, Some(patience.clamp(BRIEFLY, SILENCE) + wait)),
        };
        let (mut began, mut failures) = (Instant::now(), 0);
        loop {
            let sent = Instant::now();
            let attempt = self.attempt(row.name, &body, key.as_deref(), timeout).await;
            if failures == 0 {
                // The time for which a reader asked to wait was no outage.
                began += sent.elapsed().min(wait);
            }
            match attempt {
                Ok(reply) => return Ok(reply),
                Err(Trouble::Final(error)) => return Err(error),
                Err(Trouble::Passing(why)) if began.elapsed() >= patience => {
                    let message = format!("the server at {} cannot be reached: {why}", self.address);
                    return Err(Error::Store { fault: StoreFault::Unavailable, message });
                }
                Err(Trouble::Passing(_)) => failures += 1,
            }
            tokio::time::sleep(Millis(20).backoff(failures).min(Millis(500)).into()).await;
        }
    }
}

#[async_trait]
impl Backend for Remote {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        self.send(operation, self.patience).await
    }

    async fn insist(&self, operation: Operation) -> Result<Reply> {
        self.send(operation, Duration::MAX).await
    }
}
