//! Links with which a person answers one question. A webhook's are made as its event is sent, and are never stored.
//!
//! A link is a token for a question that was open when the run's journal had a certain length. It works only while no
//! later entry has ended that question, so it is used once, even if the question is opened again.

use std::sync::Arc;

use onceward_core::access::Caller;
use onceward_core::access::token::{Ability, Claims, LINK_LIFE, Maker, Spent};
use onceward_core::notice::Notice;
use onceward_core::webhook::Webhook;
use onceward_core::{Entry, Error, JournalId, Json, Result, RunId, Seq, Time, Wait, WaitKind};
use serde_json::json;

use super::tokens::LINK;
use crate::journal::Journal;
use crate::runs::change::Change;
use crate::{Engine, random};

impl Engine {
    /// The links that the webhook `name` is sent with `notice`: one for each named approver, or else one for anybody.
    /// A question that is no longer open gets none.
    pub(crate) async fn links(&self, name: &str, webhook: &Webhook, notice: &Notice) -> Result<Option<Vec<Json>>> {
        let Some(base) = webhook.links_for(notice) else { return Ok(None) };
        let about = json!([notice.data["run"], notice.data["wait"]["id"]]);
        let Ok((run, wait)) = serde_json::from_value::<(RunId, String)>(about) else { return Ok(Some(Vec::new())) };
        let (since, people) = match self.who_may_answer(&run, &wait).await {
            Ok(found) => found,
            Err(error) if error.is_outage() => return Err(error),
            // A run that is erased or damaged must not hold up the events of the others.
            Err(_) => Default::default(),
        };
        let link = |by: Option<String>| -> Result<Json> {
            let claims = Claims {
                id: u64::from_le_bytes(random::bytes()?),
                maker: Maker::Webhook(name.to_owned(), webhook.added),
                run: run.clone(),
                can: vec![Ability::Answer],
                expires: self.clock.now() + LINK_LIFE,
                wait: Some(wait.clone()),
                by,
                since: Some(since),
            };
            let url = format!("{base}/answer?link={}", self.sign_claims(LINK, &claims)?);
            Ok(json!({"url": url, "by": claims.by, "expires": Time(claims.expires)}))
        };
        people.into_iter().map(link).collect::<Result<_>>().map(Some)
    }

    /// The length of the run's journal, and the people who can answer `wait` as of then. `None` stands for anybody.
    async fn who_may_answer(&self, run: &RunId, wait: &str) -> Result<(Seq, Vec<Option<String>>)> {
        let change = self.as_of_now(run).await?;
        let state = &change.run.state;
        let question = Wait::seq_in(wait, WaitKind::Question).filter(|_| state.is_asking(wait));
        let Some(pending) = question.and_then(|seq| state.call(seq)?.open_wait()) else {
            return Ok(Default::default());
        };
        let mut people = if pending.approvers.is_empty() { vec![None] } else { Vec::new() };
        for approver in &pending.approvers {
            if !self.api_key(approver).await?.is_revoked() {
                people.push(Some(approver.clone()));
            }
        }
        Ok((change.run.stored(), people))
    }

    /// A run with the deadlines that have passed. Nothing is written.
    async fn as_of_now(&self, run: &RunId) -> Result<Change<'_>> {
        let mut change = self.existing(run).await?;
        change.follow_up().await.map(|_| change)
    }

    /// The engine as whoever has opened `link` has it. It was an operator who added the webhook, so `by` counts.
    pub(crate) async fn admit_link(&self, link: &str) -> Result<Self> {
        let claims = self.read_claims(LINK, link)?;
        let Maker::Webhook(name, added) = &claims.maker else { return Err(Error::internal("a link has no webhook")) };
        let refuse = |why: String| Err(Error::Unauthorized(why));
        if claims.check_time(self.clock.now()).is_err() {
            return refuse(format!("the link expired at {}; a link lasts for seven days", Time(claims.expires)));
        }
        let webhook = Journal::<Webhook>::load(self, JournalId::webhook(name)).await?.state;
        if webhook.url.is_none() || webhook.added != *added {
            return refuse("the link no longer works, as the webhook that sent it has been removed".to_owned());
        }
        if let Some(by) = &claims.by
            && self.api_key(by).await?.is_revoked()
        {
            return refuse(format!("the link no longer works, as the key of {by} has been revoked"));
        }
        let mut caller = Caller::local(&format!("webhook:{name}"));
        caller.owner = webhook.owner;
        Ok(Self { caller, bearer: None, is_remote: true, token: Some(Arc::new(claims)), ..self.clone() })
    }

    /// The agent of a link's run, and its question, unless the link is spent.
    pub(crate) async fn linked_question(&self, claims: &Claims) -> Result<(String, Wait)> {
        let change = self.as_of_now(&claims.run).await.map_err(|error| match error {
            Error::NotFound(_) | Error::Erased(_) => Spent::Withdrawn.into(),
            other => other,
        })?;
        self.check_link_is_unspent(&change).await?;
        let state = &change.run.state;
        let wait = state.waits(true).into_iter().find(|wait| Some(&wait.id) == claims.wait.as_ref());
        Ok((state.agent.clone(), wait.ok_or(Spent::Withdrawn)?))
    }

    /// If the caller has come by a link, refuses it unless its question has been open ever since it was made.
    pub(crate) async fn check_link_is_unspent(&self, change: &Change<'_>) -> Result<()> {
        let Some(Claims { since: Some(since), wait: Some(wait), .. }) = self.token.as_deref() else { return Ok(()) };
        let (mut reader, state, stored) = (self.reader(&change.id).await?, &change.run.state, change.run.stored());
        reader.only = Some(Spent::KINDS);
        let mut spent = None;
        let see = |entry: Entry, _: &_| {
            spent = Spent::by(&entry, wait);
            Ok(spent.is_none())
        };
        reader.scan(stored.min(*since)..stored, see).await?;
        // A deadline goes on record only with the next write.
        let has_expired = || {
            let ended = Wait::seq_in(wait, WaitKind::Question).and_then(|seq| state.call(seq)?.ended.as_ref());
            ended.is_some_and(|ended| ended.seq >= stored)
        };
        match spent {
            Some(spent) => Err(spent.into()),
            // A journal that is shorter than it was has been restored from a backup.
            None if state.is_asking(wait) && stored >= *since => Ok(()),
            None if has_expired() => Err(Spent::Late.into()),
            None => Err(Spent::Withdrawn.into()),
        }
    }
}
