//! The starts and ends of servers and workers, in the journal `system`.
//!
//! A process that dies signs nothing. So each says now and then that it is there, and whoever next starts, stops or asks
//! for the stability record signs the loss of any that no longer is.

use std::time::Duration;

use onceward_core::stability::Processes;
use onceward_core::{Draft, Event, JournalId, Millis, Result, Seq};

use crate::Engine;
use crate::journal::Journal;

/// How long a server counts as there after it has said so, unless its store can tell sooner.
const SERVER_TTL: Duration = Duration::from_secs(15);
/// How long a process that has signed its start may take to say that it is there.
const ARRIVAL: Millis = Millis(10_000);

impl Engine {
    /// Returns the entry.
    pub(crate) async fn server_started(&self, address: &str) -> Result<Seq> {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let started = self.note_start(Event::ServerStarted { address: address.to_owned(), version }).await?;
        self.server_lives(started).await.map(|()| started)
    }

    pub(crate) async fn server_lives(&self, started: Seq) -> Result<()> {
        self.store.attend(started, None, SERVER_TTL, false).await
    }

    pub(crate) async fn server_stopped(&self, started: Seq) -> Result<()> {
        self.note_stop(started, Event::ServerStopped {}).await.map(drop)
    }

    pub(crate) async fn note_start(&self, event: Event) -> Result<Seq> {
        self.note(Some(event.into())).await
    }

    pub(crate) async fn note_stop(&self, started: Seq, event: Event) -> Result<Seq> {
        let stopped = self.note(Some(Draft { epoch: None, settles: Some(started), event })).await?;
        self.store.dismiss(started).await.map(|()| stopped)
    }

    pub(crate) async fn note_losses(&self) -> Result<()> {
        self.note(None).await.map(drop)
    }

    /// Signs any losses, and then `own`, whose position it returns.
    async fn note(&self, own: Option<Draft>) -> Result<Seq> {
        loop {
            // In this order: a process that stops in between has made the journal longer, and the append fails.
            let mut system = Journal::<Processes>::load(self, JournalId::system()).await?;
            let (attendance, now) = (self.store.attendance(false).await?, system.now(self));
            let last_seen = |started: Seq, since| match attendance.iter().find(|it| it.started == started) {
                Some(row) => (!row.is_alive).then_some(row.seen.max(since)),
                None => (since + ARRIVAL < now).then_some(since),
            };
            let loss = |(started, since): (&Seq, &_)| {
                Some(Draft {
                    epoch: None,
                    settles: Some(*started),
                    event: Event::ProcessLost { seen: last_seen(*started, *since)? },
                })
            };
            let is_another = |(started, _): &(&Seq, _)| own.as_ref().is_none_or(|own| own.settles != Some(**started));
            let losses: Vec<_> = system.state.open.iter().filter(is_another).filter_map(loss).collect();
            let seq = Seq(system.tip.next.0 + losses.len() as u64);
            let idempotency =
                own.as_ref().map(|_| self.idempotency_record_of(JournalId::system(), &seq)).transpose()?.flatten();
            if self.append(system.write(self, losses.into_iter().chain(own.clone()))?, idempotency).await? {
                for row in attendance.iter().filter(|row| !row.is_alive && row.started < seq) {
                    self.store.dismiss(row.started).await?;
                }
                return Ok(seq);
            }
        }
    }
}
