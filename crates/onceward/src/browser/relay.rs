//! Carrying out one request, and reading its reply until that ends or the reader must answer something.

use futures_util::future::BoxFuture;
use onceward_core::{Error, Failure, Limits, Millis, Outcome, Result, RunId, Seq, Value, Wait, WaitKind};
use onceward_protocol::{
    Answer, Entries, Opening, Operation, ReadReply, Reply, ReplyStanding, Request, SendMessage, ShowConversation,
};

use super::own_route::OwnRoute;
use super::request::{Answerer, Answering, Asked};
use super::transcript::Transcript;
use super::{Encoder, Ending, Events, Protocol, status_of};
use crate::Client;

/// A chunk wakes a reader and a tool call does not, so this is how late a tool call may be shown.
const LOOK_FOR_CALLS: Millis = Millis(500);
/// The same while the reply waits for somebody else, which may take days.
const LOOK_WHILE_WAITING: Millis = Millis(5_000);
const PAGE_ENTRIES: usize = 200;
const MAX_ANSWERS: usize = 100;

/// Where operations are carried out.
pub trait Source: Send + Sync {
    /// Carries out one. The journal is asked for only after its reply has been read, and only the parts get out.
    fn execute(&self, operation: Operation) -> BoxFuture<'_, Result<Reply>>;
}

/// A conversation, as one reader has it.
pub struct Chat {
    /// Its store.
    pub source: Box<dyn Source>,
    /// That store's limits.
    pub limits: Limits,
    /// Its id.
    pub run: RunId,
    /// How to start it, if the caller has its code.
    pub opening: Option<Opening>,
    /// With none, a question is left to somebody else, and the response stays open meanwhile.
    pub answerer: Option<Answerer>,
}

impl Chat {
    /// For a user's own route, which has signed in the person that answers are given `by`.
    pub fn of(client: &Client, run: RunId, opening: Opening, by: Option<String>) -> Self {
        let answerer = by.map(|name| Answerer { name, is_represented: true, only: None });
        Self {
            source: Box::new(OwnRoute(client.clone())),
            limits: client.options().limits,
            run,
            opening: Some(opening),
            answerer,
        }
    }

    async fn ask<R: Request>(&self, request: R) -> Result<R::Reply> {
        let reply = self.source.execute(request.into()).await?;
        R::reply(reply).ok_or_else(|| Error::internal("the engine replied to another operation"))
    }

    /// Does what is `asked`, and returns the message whose reply is to be read.
    async fn carry_out(&self, Asked { answers, message, reply }: Asked) -> Result<Option<Seq>> {
        // One answer that comes too late must not lose the others.
        let mut answered = Ok(());
        if answers.len() > MAX_ANSWERS {
            return Err(Error::Invalid(format!("a request may have at most {MAX_ANSWERS} answers")));
        }
        for answering in answers {
            answered = answered.and(self.answer(answering).await);
        }
        answered?;
        let run = self.run.clone();
        if let Some(message) = message {
            let (key, message) = (Some(message.key), Value::from_plain(message.text.into(), &self.limits)?);
            let sent = self.ask(SendMessage { run, opening: self.opening.clone(), message, key, busy: None }).await?;
            return Ok(reply.or(Some(sent.seq)));
        }
        if reply.is_some() {
            return Ok(reply);
        }
        match self.ask(ShowConversation { run }).await {
            // The last reply may have ended while the client was away.
            Ok(view) => Ok(view.open.first().copied().or(view.last_ended)),
            Err(Error::NotFound(_)) if self.opening.is_some() => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn answer(&self, Answering { wait, answer, reason, is_dismissal }: Answering) -> Result<()> {
        let Some(Answerer { name, is_represented, .. }) = &self.answerer else {
            let remedy = if self.opening.is_some() {
                "its route must say who answers, with `by`"
            } else {
                "that needs a token or a key that can answer"
            };
            return Err(Error::Forbidden(format!("this reader may not answer questions; {remedy}")));
        };
        let (answer, by) = (Value::from_plain(answer, &self.limits)?, is_represented.then(|| name.clone()));
        // A key or a token has limits of its own. A user's own route has none but these.
        let from_chat = is_represented.then_some(true);
        match self.ask(Answer { run: self.run.clone(), wait, answer, by, reason, from_chat }).await {
            Err(Error::Conflict(_)) if is_dismissal => Ok(()),
            answered => answered,
        }
    }

    fn may_answer(&self, wait: &Wait) -> bool {
        let approvers: Vec<String> = serde_json::from_value(wait.detail["approvers"].clone()).unwrap_or_default();
        let is_for_staff = wait.detail["for_staff"] == true;
        // A token is told the details only of the questions that it can answer.
        let is_question = wait.kind == WaitKind::Question && wait.detail.get("schema").is_some();
        is_question && self.answerer.as_ref().is_some_and(|it| it.is_asked(&wait.id, &approvers, is_for_staff))
    }
}

/// The body of one response.
pub struct Relay {
    chat: Chat,
    message: Seq,
    encoder: Box<dyn Encoder>,
    transcript: Transcript,
    /// How far the stream and the journal have been read.
    cursor: u64,
    next_entry: Seq,
    /// The entries in which the turn began and ended, as far as it has.
    began: Option<Seq>,
    ended: Option<Seq>,
    /// The kinds of wait that the client was last told of.
    waiting: Vec<String>,
    unsent: Events,
    is_unattended: bool,
    is_over: bool,
}

impl Relay {
    /// Carries out a request, whose `body` is absent if it only resumes. Returns nothing if there is no reply to read.
    pub async fn open(chat: Chat, protocol: Protocol, body: Option<&str>) -> Result<Option<Self>> {
        let (asked, encoder) = protocol.decode(body, &chat.limits)?;
        let found = chat.carry_out(asked).await?;
        if found.is_none() && protocol == Protocol::AiSdk && body.is_none() {
            return Ok(None);
        }
        let message = found.unwrap_or_default();
        let transcript = Transcript::new(message, chat.answerer.clone());
        let (cursor, next_entry, began, ended, waiting, unsent, is_unattended, is_over) = Default::default();
        let mut relay = Self {
            chat,
            message,
            encoder,
            transcript,
            cursor,
            next_entry,
            began,
            ended,
            waiting,
            unsent,
            is_unattended,
            is_over,
        };
        relay.encoder.start(found, &mut relay.unsent);
        match found {
            Some(_) => relay.read(Millis(0), false).await?,
            None => relay.end(Ending::Replied),
        }
        Ok(Some(relay))
    }

    /// The message that is being replied to.
    pub fn message(&self) -> Seq {
        self.message
    }

    /// After a call of [`next`](Self::next) that `drives`: whether the reply needs a driver, and no worker would be that.
    pub fn is_unattended(&self) -> bool {
        self.is_unattended
    }

    /// The next piece of the body, or nothing at its end. After an error, cut the connection, so that the client comes
    /// back.
    pub async fn next(&mut self, drives: bool) -> Result<Option<String>> {
        self.is_unattended = false;
        if self.unsent.0.is_empty() {
            if self.is_over {
                return Ok(None);
            }
            let wait = if self.waiting.is_empty() { LOOK_FOR_CALLS } else { LOOK_WHILE_WAITING };
            if let Err(error) = self.read(wait, drives).await {
                if status_of(&error).is_none() {
                    return Err(error);
                }
                self.end(Ending::Failed { code: error.code().to_owned(), message: error.to_string() });
            }
        }
        // A comment keeps the connection alive, and finds out if the client has left.
        let text = std::mem::take(&mut self.unsent.0);
        Ok(Some(if text.is_empty() { ":\n\n".to_owned() } else { text }))
    }

    /// Waits for news, and encodes it. With no `wait` it catches up first, so that void chunks are never sent.
    async fn read(&mut self, wait: Millis, drives: bool) -> Result<()> {
        let mut may_have_calls = false;
        let standing = loop {
            let (run, message, cursor) = (self.chat.run.clone(), self.message, Some(self.cursor));
            let (follow, drives) = (Some(!self.waiting.is_empty()), Some(drives));
            let page = self.chat.ask(ReadReply { run, message, cursor, wait, follow, drives }).await?;
            let is_quiet = page.chunks.is_empty();
            (self.cursor, self.ended) = (page.cursor, page.ended);
            // An edit may have put the message back in the queue.
            if std::mem::replace(&mut self.began, page.began) != page.began {
                self.transcript = Transcript::new(message, self.chat.answerer.clone());
                self.next_entry = page.began.unwrap_or_default();
            }
            self.is_unattended = page.is_unattended && page.standing == ReplyStanding::Pending;
            for chunk in page.chunks {
                may_have_calls |= self.transcript.add(chunk)?;
            }
            may_have_calls |= is_quiet;
            if is_quiet || wait != Millis(0) {
                break page.standing;
            }
        };
        if may_have_calls {
            self.read_journal().await?;
        }
        self.encode(standing)
    }

    async fn read_journal(&mut self) -> Result<()> {
        while self.began.is_some() && self.ended.is_none_or(|last| self.next_entry <= last) {
            let request = Entries { run: self.chat.run.clone(), from: self.next_entry, limit: PAGE_ENTRIES };
            let entries = self.chat.ask(request).await?;
            let Some(last) = entries.last() else { break };
            self.next_entry = last.seq.next();
            entries.iter().try_for_each(|entry| self.transcript.see(entry))?;
        }
        Ok(())
    }

    fn encode(&mut self, standing: ReplyStanding) -> Result<()> {
        let (waits, outcome) = match standing {
            ReplyStanding::Pending => (Vec::new(), None),
            ReplyStanding::Waiting(waits) => (waits, None),
            ReplyStanding::Ended(outcome) => (Vec::new(), Some(outcome)),
        };
        let is_for_reader = |wait: &&Wait| self.chat.may_answer(wait) && !self.transcript.tools.has_closed(wait);
        let questions: Vec<_> = waits.iter().filter(is_for_reader).cloned().collect();
        if self.transcript.is_queued() && !questions.is_empty() {
            let message = "The message is queued behind a reply that waits for your answer. Give that answer first.";
            self.end(Ending::Failed { code: "queued".to_owned(), message: message.to_owned() });
            return Ok(());
        }
        self.encoder.show(self.transcript.parts(&questions, outcome.as_ref())?, &mut self.unsent);

        let mut kinds: Vec<_> = waits.iter().filter(|_| questions.is_empty()).map(|it| it.kind.to_string()).collect();
        kinds.sort();
        kinds.dedup();
        if kinds != self.waiting {
            self.encoder.waiting(&kinds, &mut self.unsent);
            self.waiting = kinds;
        }
        match outcome {
            Some(Outcome::Result(_)) => self.end(Ending::Replied),
            Some(Outcome::Error(error)) if error.class == Failure::CANCELLED => self.end(Ending::Interrupted),
            // The error's own text may quote a prompt or a secret.
            Some(Outcome::Error(_)) => {
                self.end(Ending::Failed { code: "failed".to_owned(), message: "The reply failed.".to_owned() });
            }
            None if !questions.is_empty() => self.end(Ending::Asking),
            None => {}
        }
        Ok(())
    }

    fn end(&mut self, ending: Ending) {
        self.encoder.end(ending, &mut self.unsent);
        self.is_over = true;
    }
}
