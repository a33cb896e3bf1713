//! Those who wait for streams, events and results. Each holds a connection open, so their number is bounded.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use onceward::host::{Reader, Requester};
use onceward::operation::{Operation, Reply};
use onceward::{Error, Millis};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::problem::Problem;
use crate::request::{FIXED_LIMIT, Shared, api_key, refusal, success};
use crate::routes::Route;

/// How many requests one token may have open, so that its bearer cannot take every place or all the room for bodies.
const OPEN_FOR_A_TOKEN: u32 = 32;

pub(crate) struct Readers {
    places: Arc<Semaphore>,
    most: u32,
    by_token: Mutex<HashMap<u64, Arc<Semaphore>>>,
}

impl Readers {
    pub(crate) fn new(most: u32) -> Self {
        Self { places: Arc::new(Semaphore::new(most as usize)), most, by_token: Mutex::default() }
    }

    /// For a token, one of its own places, until that is dropped.
    pub(crate) fn enter_as(&self, requester: &Requester) -> Result<Option<OwnedSemaphorePermit>, Box<Problem>> {
        let Requester::Token(token) = requester else { return Ok(None) };
        let most = (self.most / 2).clamp(2, OPEN_FOR_A_TOKEN);
        let new = || Arc::new(Semaphore::new(most as usize));
        let places = Arc::clone(self.by_token.lock().entry(*token).or_insert_with(new));
        places.try_acquire_owned().map(Some).map_err(|_| {
            let detail = format!("this token has {most} requests open, which is its limit; close one, and try again");
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", detail).into()
        })
    }

    pub(crate) fn forget_idle_tokens(&self) {
        self.by_token.lock().retain(|_, places| Arc::strong_count(places) > 1);
    }

    /// A place, until it is dropped. Readers stay for hours, so one too many is refused, and not made to wait.
    pub(crate) fn enter(&self) -> Result<OwnedSemaphorePermit, Box<Problem>> {
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            let error = Error::Invalid(format!(
                "the server is at its limit of {} waiting readers; raise --readers and its limit on open files, or \
                 add a server",
                self.most
            ));
            Problem::from(error).recast(StatusCode::SERVICE_UNAVAILABLE, "too_many_readers").into()
        })
    }
}

impl Shared {
    pub(crate) async fn admit_reader(&self, headers: &HeaderMap) -> Result<Reader, Box<Problem>> {
        let reader = self.host.reader(api_key(headers)?).await.map_err(refusal)?;
        let requester = reader.requester();
        self.count_request(&requester)?;
        Ok(match self.readers.enter_as(&requester)? {
            Some(place) => reader.keeping(place),
            None => reader,
        })
    }

    pub(crate) async fn answer_reader(
        &self,
        route: &Route,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Response, Box<Problem>> {
        let reader = self.admit_reader(headers).await?;
        let asked = async {
            reader.check(route.row).map_err(refusal)?;
            let (input, _) = self.bodies.read(headers, body, FIXED_LIMIT).await?;
            (route.parse)(String::new(), &input).map_err(refusal)
        };
        let operation = self.unless_revoked(headers, asked.await).await?;
        let _place = (operation.wait() > Millis(0)).then(|| self.readers.enter()).transpose()?;
        success(route, &self.unless_revoked(headers, self.wait(&reader, operation).await).await?)
    }

    /// A reader's key may not have been checked yet. If it has ended, that is the only refusal that its bearer hears.
    pub(crate) async fn unless_revoked<T>(
        &self,
        headers: &HeaderMap,
        outcome: Result<T, Box<Problem>>,
    ) -> Result<T, Box<Problem>> {
        if outcome.as_ref().is_err_and(|problem| problem.status().is_client_error()) {
            self.host.authenticate(api_key(headers)?).await.map_err(refusal)?;
        }
        outcome
    }

    /// Carries out a reader's operation, unless the server is asked to stop first.
    pub(crate) async fn wait(&self, reader: &Reader, operation: Operation) -> Result<Reply, Box<Problem>> {
        let mut stopping = self.stopping.subscribe();
        tokio::select! {
            reply = reader.execute(operation) => reply.map_err(refusal),
            _ = stopping.wait_for(|is_stopping| *is_stopping) => {
                Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "stopping", "the server is stopping").into())
            }
        }
    }
}
