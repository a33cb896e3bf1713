//! What the function of a step or an effect can ask and tell while it executes.

use std::sync::Arc;

use onceward_core::exchange::Exchange;
use onceward_core::{Result, Timestamp, Usage, Value, nonce};
use onceward_driver::{AttemptId, AttemptStatus, CallOptions, Input, Ticket};

use super::link::{Link, Writer};
use crate::model::{Answer, Reading};
use crate::operation::{NonceView, UseNonce};

/// One attempt, as its function has it, or a call inside one. Once it has ended, only what it spends is still heard.
#[derive(Clone)]
pub struct Execution(Arc<Watched>);

/// Has the driver remember an attempt, or a call inside one, until this is dropped.
struct Watched {
    link: Arc<Link>,
    attempt: AttemptId,
    /// For a call inside the attempt, the ticket under which it was entered.
    within: Option<Ticket>,
    _outer: Option<Execution>,
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.link.tell(Input::Forget { attempt: self.attempt, within: self.within });
    }
}

impl Execution {
    pub(super) fn new(link: &Arc<Link>, attempt: AttemptId) -> Self {
        Self(Arc::new(Watched { link: Arc::clone(link), attempt, within: None, _outer: None }))
    }

    /// Acts on the nonces of `account` for the effect with the key `intent`. See [`UseNonce`].
    pub async fn nonce(&self, account: &str, intent: &str, act: nonce::Act, ahead: Option<u64>) -> Result<NonceView> {
        let (Link { client, run, epoch, .. }, account, intent) = (&*self.0.link, account.to_owned(), intent.to_owned());
        client.persist(UseNonce { run: run.clone(), epoch: *epoch, account, intent, act, ahead }).await
    }

    fn status(&self) -> AttemptStatus {
        self.0.link.with(|machine, now| machine.attempt_status(self.0.attempt, self.0.within, now))
    }

    /// See [`AttemptStatus::is_stopping`].
    pub fn is_stopping(&self) -> bool {
        self.status().is_stopping
    }

    /// See [`AttemptStatus::follows_a_doubt`].
    pub fn follows_a_doubt(&self) -> bool {
        self.status().follows_a_doubt
    }

    /// See [`AttemptStatus::is_overdue`].
    pub fn is_overdue(&self) -> bool {
        self.status().is_overdue
    }

    /// The time by the run's clock.
    pub fn now(&self) -> Timestamp {
        self.0.link.client.now()
    }

    /// Adds a chunk to the run's stream. It does not wait for that to be synced.
    pub fn emit(&self, value: Value) -> Result<()> {
        self.0.link.with(|machine, now| machine.emit(self.0.attempt, value, now))
    }

    /// Adds to what the attempt has used. If it has timed out or been given up meanwhile, this is charged by itself.
    pub fn spend(&self, usage: Usage) {
        self.0.link.tell(Input::Spend { attempt: self.0.attempt, within: self.0.within, usage });
    }

    /// Charges a model's reply, has it recorded with the attempt's outcome, and says how it ended.
    ///
    /// What was said is kept only if `is_stored`, and never from inside another call, whose arguments may be secret.
    pub fn answered(&self, answer: &Answer, is_stored: bool) -> Reading {
        let ((reading, exchange, usage), keeps_dollars) = (answer.read(), self.status().keeps_dollars);
        let usage = usage.map(|usage| Usage::new(usage.usd.filter(|_| !keeps_dollars), usage.tokens));
        self.note(if is_stored { exchange } else { exchange.without_messages() }, usage);
        Reading { usage, ..reading }
    }

    /// Records that the attempt has asked `model` by itself, with no adapter, and how many tokens that took.
    pub fn note_model(&self, model: &str, provider: Option<&str>, input_tokens: u64, output_tokens: u64) {
        let (model, provider) = (Some(model.to_owned()), provider.map(str::to_owned));
        let (input_tokens, output_tokens) = (Some(input_tokens), Some(output_tokens));
        self.note(Exchange { model, provider, input_tokens, output_tokens, ..Exchange::default() }, None);
    }

    fn note(&self, exchange: Exchange, usage: Option<Usage>) {
        let Watched { link, attempt, within, .. } = &*self.0;
        link.tell(Input::ModelAnswered { attempt: *attempt, within: *within, exchange: Box::new(exchange), usage });
    }

    /// Begins a call inside the attempt, once its ceiling has been reserved. It ends when it is dropped or
    /// [left](Self::leave).
    pub async fn enter(&self, name: &str, options: CallOptions, args: Value) -> Result<Self> {
        let (link, attempt, within) = (Arc::clone(&self.0.link), self.0.attempt, self.0.within);
        // This is made first, so that a caller which stops waiting gives the call up.
        let mut inner = Watched { link, attempt, within: Some(self.0.link.ticket()), _outer: Some(self.clone()) };
        let enter = |ticket| {
            inner.within = Some(ticket);
            Input::Enter { ticket, attempt, within, name: name.to_owned(), options: Box::new(options), args }
        };
        self.0.link.ask(enter, Writer::Background).await?;
        Ok(Self(Arc::new(inner)))
    }

    /// Ends a call that was [entered](Self::enter).
    pub fn leave(&self) {
        self.0.within.into_iter().for_each(|ticket| self.0.link.tell(Input::Leave(ticket)));
    }
}
