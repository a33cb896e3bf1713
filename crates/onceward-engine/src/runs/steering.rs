//! The operations by which people steer a run. None needs its lease.

use onceward_core::access::Right;
use onceward_core::access::token::Claims;
use onceward_core::erasure::check_reason;
use onceward_core::run::{Aftermath, Answering, MESSAGE, Run, late_answer};
use onceward_core::{Draft, Entry, Error, Event, Result, RunId, Seq, Value, Wait, WaitKind};
use onceward_protocol::{Answer, Cancel, Cancellation, Fields, Pause, Resume, Settle, Signal, Signalled};

use super::change::Change;
use crate::Engine;
use crate::schema::validate;

impl Engine {
    pub(crate) async fn answer(&self, request: Answer) -> Result<()> {
        let Answer { run: named, wait, answer, by, reason, from_chat } = request;
        let (run, wait) = Wait::locate(named.clone(), &wait);
        let is_from_chat = from_chat == Some(true) || self.token.as_deref().is_some_and(Claims::is_for_a_chat);
        if is_from_chat && run != named {
            self.check_descends(&run, &named).await?;
        }
        let by = self.token.as_ref().map_or(by, |claims| claims.by.clone());
        by.as_deref().map(|by| self.limits.check_name("answerer's name", by)).transpose()?;
        reason.as_deref().filter(|it| !it.trim().is_empty()).map(check_reason).transpose()?;
        let answering =
            Answering { answer: &answer, caller: &self.caller, by: by.as_deref(), reason: reason.as_deref() };
        loop {
            let mut change = self.existing_in_cache(&run).await?;
            let was_open = change.run.state.is_asking(&wait);
            change.follow_up().await?;
            // The commit fails if the journal has grown since this check, so two uses of a link cannot both pass.
            self.check_link_is_unspent(&change).await?;
            let state = &change.run.state;
            if is_from_chat {
                state.check_is_for_users(&wait)?;
            }
            let open = state.check_unfinished(&run).is_ok();
            match open.then(|| state.answer(&wait, answering, validate)).transpose()?.flatten() {
                Some(answered) => change.push([answered]).await?,
                // Its deadline has only now been noticed. Once that is on record, the answer is late like any other.
                None if was_open => {
                    change.commit_aside().await?;
                    continue;
                }
                None => {
                    let Some(last) = self.last_word_on(&change, &wait).await? else {
                        return state.check_unfinished(&run).and(Err(no_such_question(&change, &wait)));
                    };
                    let was_answered = matches!(last.event, Event::QuestionAnswered { .. });
                    if !was_answered {
                        state.check_unfinished(&run)?;
                    }
                    match late_answer(&run, &wait, &answer, &last) {
                        // The refusal quotes the answer, which is in the journal and so is not for a token's bearer.
                        Err(_) if was_answered && self.token.is_some() => {
                            return Err(Error::Conflict(format!("{wait} of run {run} was already answered")));
                        }
                        ruling => ruling?,
                    }
                }
            }
            if change.commit(&()).await? {
                return Ok(());
            }
        }
    }

    /// The refusal is the same whether or not there is such a run.
    async fn check_descends(&self, run: &RunId, from: &RunId) -> Result<()> {
        match self.runs.read(self, run.journal(), |state: &Run| state.ancestors.contains(from)).await? {
            true => Ok(()),
            false => Err(Error::Forbidden(format!("that is no question of run {from}, or of a run that it started"))),
        }
    }

    /// The last entry about the question `wait`, which may be in a turn that has ended.
    async fn last_word_on(&self, change: &Change<'_>, wait: &str) -> Result<Option<Entry>> {
        let Some(asked) = Wait::seq_in(wait, WaitKind::Question) else { return Ok(None) };
        let mut reader = self.reader(&change.id).await?;
        reader.only = Some(&["question.asked", "question.answered", "wait.expired", "wait.reopened", "run.edited"]);
        let (mut last, mut is_question) = (None::<Entry>, false);
        let note = |entry: Entry, _: &_| {
            if entry.settles.unwrap_or(entry.seq) == asked {
                is_question |= matches!(entry.event, Event::QuestionAsked { .. });
                last = Some(entry);
            } else if last.as_ref().zip(entry.event.rewind()).is_some_and(|(last, rewind)| rewind.at < last.seq) {
                last = Some(entry);
            }
            Ok(true)
        };
        reader.scan(asked..change.run.stored(), note).await?;
        Ok(last.filter(|_| is_question))
    }

    pub(crate) async fn signal(&self, Signal { run, name, value, key }: Signal) -> Result<Signalled> {
        self.limits.check_name("signal's name", &name)?;
        loop {
            let mut change = self.existing_in_cache(&run).await?;
            let send = |state: &Run, cursor| Ok(vec![state.signal(&run, &name, &value, cursor, validate)?]);
            let sent = change.send_once(&name, &value, key.as_deref(), send).await?;
            if change.commit(&sent).await? {
                return Ok(sent);
            }
        }
    }

    pub(crate) async fn settle(&self, Settle { run, wait, finding }: Settle) -> Result<()> {
        let (run, wait) = Wait::locate(run, &wait);
        self.steer(&run, |state, driven| state.settle(&run, &wait, &finding, driven, validate)).await
    }

    pub(crate) async fn pause(&self, Pause { run, reason }: Pause) -> Result<()> {
        self.limits.check_size(reason.as_ref().map_or(0, String::len))?;
        self.steer(&run, |state, _| Ok(state.pause(&run, reason.as_deref())?.into_iter().collect())).await
    }

    pub(crate) async fn resume(&self, Resume { run, keep_recorded }: Resume) -> Result<()> {
        self.steer(&run, |state, _| state.resume(&run, keep_recorded)).await
    }

    pub(crate) async fn cancel(&self, Cancel { run, reason }: Cancel) -> Result<Cancellation> {
        self.limits.check_size(reason.as_ref().map_or(0, String::len))?;
        loop {
            let mut change = self.existing(&run).await?;
            change.check_may_interrupt()?;
            let driven = change.is_driven().await?;
            // A run that has ended cannot be cancelled, but the children that it has left running can.
            let drafts = change.run.state.cancel(&run, reason.as_deref(), driven);
            let refusal = drafts.as_ref().err().cloned();
            change.push(drafts.unwrap_or_default()).await?;
            change.follow_up().await?;
            let (_, happened) = self.aftermath(&change, Aftermath::since(&Run::default()), Seq(0)).await?;
            let (in_doubt, in_flight) = change.unsettled(driven);
            let mut cancellation = Fields::<Cancellation> {
                happened: self.effect_views(&happened).await?,
                in_doubt,
                in_flight,
                descendants: 0,
            }
            .build();
            let children: Vec<_> = change.children().await?.into_iter().map(|(_, child)| child).collect();
            if let Some(refusal) = refusal {
                drop(change);
                self.cancel_descendants(&run, children, &mut cancellation).await?;
                return if cancellation.descendants > 0 { Ok(cancellation) } else { Err(refusal) };
            }
            if children.is_empty() {
                match change.commit(&cancellation).await? {
                    true => return Ok(cancellation),
                    false => continue,
                }
            }
            change.mark_cancelled().await?;
            if change.commit_aside().await? {
                self.cancel_descendants(&run, children, &mut cancellation).await?;
                let idempotency =
                    self.idempotency_record_of(run.journal(), &without_descendants_details(cancellation.clone()))?;
                return self.append(Vec::new(), idempotency).await.map(|_| cancellation);
            }
        }
    }

    /// Appends whatever `decide` makes of a run, given whether a live process drives it.
    async fn steer(&self, id: &RunId, decide: impl Fn(&Run, bool) -> Result<Vec<Draft>> + Sync) -> Result<()> {
        loop {
            let mut change = self.existing(id).await?;
            let driven = change.is_driven().await?;
            change.push(decide(&change.run.state, driven)?).await?;
            change.follow_up().await?;
            if change.commit(&()).await? {
                return Ok(());
            }
        }
    }
}

impl Change<'_> {
    pub(super) fn check_may_interrupt(&self) -> Result<()> {
        let (id, starter) = (&self.id, &self.run.state.starter);
        match self.engine.caller.reaches(Right::Interrupt, starter) {
            true => Ok(()),
            false => Err(Error::Forbidden(format!("only {starter} or an operator may signal or cancel run {id}"))),
        }
    }

    /// Adds the entries that `send` makes from the stream's cursor, unless `key` has already sent this signal.
    pub(super) async fn send_once(
        &mut self,
        name: &str,
        value: &Value,
        key: Option<&str>,
        send: impl Fn(&Run, u64) -> Result<Vec<Draft>> + Send,
    ) -> Result<Signalled> {
        self.check_may_interrupt()?;
        let (engine, id) = (self.engine, self.id.clone());
        let hash = |run: &RunId| key.map(|key| engine.key.hash_key("signal", &[run.as_str(), name, key]));
        self.follow_up().await?;
        // A fork shares the signals that its ancestors had been sent.
        let may_have_sent = key.is_some() && self.run.stored() > Seq(0);
        for (owner, shared_until) in if may_have_sent { engine.reader(&id).await?.lineage.runs() } else { Vec::new() } {
            let Some(key) = hash(&owner) else { break };
            let Some(first) = self.once(key).await?.state.holder.clone().filter(|it| it.effect < shared_until) else {
                continue;
            };
            return match engine.entry(&owner, first.effect).await?.event {
                Event::SignalSent { value: sent, cursor, .. } if sent.digest()? == value.digest()? => {
                    // A fork has a stream of its own.
                    Ok(Fields::<Signalled> { seq: first.effect, cursor: if owner == id { cursor } else { 0 } }.build())
                }
                _ => {
                    let what = if name == MESSAGE { "message" } else { name };
                    Err(Error::Conflict(format!(
                        "that key already sent run {id} another {what}, in entry {}",
                        first.effect
                    )))
                }
            };
        }
        let sent = Fields::<Signalled> { seq: self.run.tip.next, cursor: engine.stream_cursor(&id).await? }.build();
        self.push(send(&self.run.state, sent.cursor)?).await?;
        if let Some(key) = hash(&id) {
            self.push_once(key, Event::OnceClaimed { run: id, effect: sent.seq }).await?;
        }
        self.follow_up().await.map(|_| sent)
    }
}

/// A stored reply is erased with its own run only, so it must hold nothing that a descendant was given.
fn without_descendants_details(mut report: Cancellation) -> Cancellation {
    for wait in report.in_doubt.iter_mut().chain(&mut report.in_flight).filter(|wait| wait.id.contains('@')) {
        wait.detail =
            serde_json::json!({"reason": format!("{} may have happened; its own run says more", wait.name)}).into();
    }
    report
}

fn no_such_question(change: &Change<'_>, wait: &str) -> Error {
    let waits = change.run.state.waits(true);
    let open: Vec<_> =
        waits.iter().filter(|it| it.kind == WaitKind::Question).map(|it| format!("{} ({})", it.id, it.name)).collect();
    let hint =
        if open.is_empty() { "it has none open".to_owned() } else { format!("did you mean {}?", open.join(" or ")) };
    Error::NotFound(format!("run {} has no question {wait:?}; {hint}", change.id))
}
