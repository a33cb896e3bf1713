//! An open call.

use std::sync::Arc;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, Answer, LoopStart, Reconciling, Reply, Request};
use onceward::operation::wire;
use onceward::{Finding, Limits, Usage};
use onceward_core::Millis;
use onceward_core::run::Attempt;

use crate::conversation::Message;
use crate::driver::{Place, Terms};
use crate::history::{Items, Named, outline_of, outlined};
use crate::memory::Compute;
use crate::op::{Op, begin, spawn, tasks};
use crate::values::{Ending, Failure, Outcome, raise, text, value};

/// What to do next. `native.ts` describes the fields.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct Next {
    pub outcome: Option<Outcome>,
    pub by_hand: Option<bool>,
    pub key: Option<String>,
    pub lookup: Option<String>,
    pub compute: Option<Compute>,
    pub warning: Option<String>,
    pub yields: Option<bool>,
    pub turn: Option<Turn>,
    pub item: Option<Item>,
    pub results: Option<Vec<String>>,
    pub winner: Option<i64>,
    pub raised: Option<Vec<i64>>,
}

#[napi(object, object_from_js = false)]
pub struct Turn {
    pub place: Place,
    pub state: String,
    pub histories: Vec<Items>,
    pub version: u32,
    pub by_hand: bool,
    pub reconciles: bool,
    pub message: Option<Message>,
}

impl From<Reply> for Next {
    fn from(reply: Reply) -> Self {
        let turn = |driver::Turn { place, state, version, by_hand, message }, reconciles| {
            let (state, histories) = outline_of(&state);
            let message = message.map(|it: Box<driver::Message>| Message::from(*it));
            Some(Turn { place: Place(place), state, histories, version, by_hand, reconciles, message })
        };
        let mut next = Self::default();
        match reply {
            Reply::Execute(key) => next.key = key,
            Reply::Lookup(key) => next.lookup = Some(key),
            Reply::Warn(warning) => next.warning = Some(warning),
            Reply::Yield => next.yields = Some(true),
            Reply::Deliver(delivery) => (next.by_hand, next.outcome) = (Some(delivery.by_hand), Some(delivery.into())),
            Reply::Turn(it) => next.turn = turn(it, false),
            Reply::Reconcile(it) => next.turn = turn(it, true),
            Reply::Item(index, place) => next.item = Some(Item { index: index as i64, place: Place(place) }),
            Reply::Results(results) => next.results = Some(results.iter().map(text).collect()),
            Reply::Winner(index, result) => {
                (next.winner, next.results) = (Some(index as i64), Some(vec![text(&result)]))
            }
            Reply::Raise(raised) => next.raised = Some(raised.into_iter().map(|index| index as i64).collect()),
            Reply::Compute(held) => next.compute = Some(Compute(held)),
            Reply::Answer(_) | Reply::Stalled(_) | Reply::Done => {}
        }
        next
    }
}

#[napi(object, object_from_js = false)]
pub struct Item {
    pub index: i64,
    pub place: Place,
}

#[napi(object, object_from_js = false)]
pub struct Tick {
    pub slice: f64,
    pub warning: Option<String>,
}

#[napi(object)]
pub struct Loop {
    pub version: u32,
    pub schema: String,
    pub can_upgrade: bool,
    pub reconciles: bool,
    pub pauses: bool,
    pub max_age: Option<i64>,
    pub is_conversation: Option<bool>,
}

#[napi]
pub struct Execution(driver::Execution);

#[napi]
impl Execution {
    #[napi]
    pub fn emit(&self, chunk: String) -> Result<()> {
        let _inside = tasks()?.enter();
        self.0.emit(value(chunk)?).map_err(raise)
    }

    #[napi]
    pub fn spend(&self, usd: Option<String>, tokens: Option<i64>) -> Result<()> {
        let usd = usd.as_deref().map(str::parse).transpose().map_err(raise)?;
        self.0.spend(Usage::new(usd, tokens.map(|it| it as u64)));
        Ok(())
    }

    #[napi]
    pub fn answered(&self, answer: String, is_stored: bool) -> Result<String> {
        Ok(serde_json::json!(self.0.answered(&wire::parse(&answer).map_err(raise)?, is_stored)).to_string())
    }

    #[napi]
    pub fn enter<'e>(
        &self,
        env: &'e Env,
        name: String,
        terms: &Terms,
        args: Option<String>,
    ) -> Result<Op<'e, Execution>> {
        let (outer, options, args) =
            (self.0.clone(), terms.2.clone(), args.map(value).transpose()?.unwrap_or_default());
        begin(env, async move { outer.enter(&name, options, args).await.map(Self) })
    }

    #[napi]
    pub fn note_model(&self, model: String, provider: Option<String>, input: i64, output: i64) {
        self.0.note_model(&model, provider.as_deref(), input as u64, output as u64);
    }

    #[napi]
    pub fn leave(&self) {
        self.0.leave();
    }
}

#[napi]
pub struct Call(Arc<driver::Call>);

impl From<driver::Call> for Call {
    fn from(call: driver::Call) -> Self {
        Self(Arc::new(call))
    }
}

impl Call {
    fn ask<'e>(&self, env: &'e Env, request: Request) -> Result<Op<'e, Next>> {
        match self.0.request(request) {
            Answer::Now(reply) => reply.map(|reply| Op::A(reply.into())).map_err(raise),
            Answer::Later(reply) => spawn(env, async move { reply.await.map(Next::from) }),
        }
    }

    fn attempted<'e>(&self, env: &'e Env, attempt: Attempt) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Attempted(attempt))
    }
}

#[napi]
impl Call {
    #[napi]
    pub fn start<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Next)
    }

    #[napi]
    pub fn is_too_late_to_send(&self) -> bool {
        self.0.is_too_late_to_send()
    }

    #[napi]
    pub fn start_countdown(&self, timeout: f64) -> f64 {
        Millis::from(self.0.start_countdown(Millis(timeout as u64).into())).0 as f64
    }

    #[napi]
    pub fn tick(&self) -> Tick {
        let (slice, warning) = self.0.tick();
        Tick { slice: Millis::from(slice).0 as f64, warning }
    }

    #[napi]
    pub fn has_outcome<'e>(&self, env: &'e Env) -> Result<Op<'e, bool>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { Ok(matches!(call.ask(Request::HasOutcome).await?, Reply::Answer(true))) })
    }

    #[napi]
    pub fn post<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Post)
    }

    #[napi]
    pub fn execution(&self) -> Result<Execution> {
        self.0.execution().map(Execution).map_err(raise)
    }

    #[napi]
    pub fn returned<'e>(&self, env: &'e Env, result: String, named: Named<'_>) -> Result<Op<'e, Next>> {
        self.attempted(env, Attempt::Returned(outlined(result, named, &Limits::CEILING)?))
    }

    #[napi]
    pub fn unrecordable<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        self.attempted(env, Attempt::Unrecordable(why))
    }

    #[napi]
    pub fn raised<'e>(&self, env: &'e Env, error: Failure, declared: bool) -> Result<Op<'e, Next>> {
        self.attempted(env, if declared { Attempt::Failed(error.read()?) } else { Attempt::Raised(error.read()?) })
    }

    #[napi]
    pub fn retry<'e>(&self, env: &'e Env, error: Failure, after: Option<i64>) -> Result<Op<'e, Next>> {
        self.attempted(env, Attempt::Retry(error.read()?, after.map(|ms| Millis(ms as u64))))
    }

    /// With no `result`, the effect has not happened if the lookup `is_sure`.
    #[napi]
    pub fn looked_up<'e>(&self, env: &'e Env, is_sure: bool, result: Option<String>) -> Result<Op<'e, Next>> {
        let otherwise = if is_sure { Finding::NotHappened } else { Finding::Unknown };
        self.ask(env, Request::LookedUp(result.map(value).transpose()?.map_or(otherwise, Finding::Happened)))
    }

    #[napi]
    pub fn reject<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Reject(why))
    }

    #[napi]
    pub fn end_item(&self, index: u32, result: Option<String>) -> Result<()> {
        result.map(value).transpose().map(|result| self.0.end_item(index.into(), result))
    }

    #[napi]
    pub fn raising<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        self.ask(env, Request::TurnRaised)
    }

    #[napi]
    pub fn open_loop<'e>(&self, env: &'e Env, it: Loop) -> Result<Op<'e, Next>> {
        let Loop { version, schema, can_upgrade, reconciles, pauses, max_age, is_conversation } = it;
        let reconciling = Reconciling { reconciles, pauses, max_age: max_age.map(|ms| Millis(ms as u64).into()) };
        let is_conversation = is_conversation == Some(true);
        let start = LoopStart { version, schema: value(schema)?, can_upgrade, reconciling, is_conversation };
        self.ask(env, Request::StartLoop(start))
    }

    #[napi]
    pub fn replied<'e>(
        &self,
        env: &'e Env,
        reply: String,
        state: String,
        it: Loop,
        named: Named<'_>,
    ) -> Result<Op<'e, Next>> {
        let (reply, state) = (value(reply)?, outlined(state, named, &Limits::CEILING)?);
        self.ask(env, Request::Replied { reply, state, version: it.version, schema: value(it.schema)? })
    }

    #[napi]
    pub fn turn_failed<'e>(&self, env: &'e Env, error: Failure) -> Result<Op<'e, Next>> {
        self.ask(env, Request::TurnFailed(error.read()?))
    }

    #[napi]
    pub fn computed<'e>(&self, env: &'e Env, ending: Ending) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Computed(ending.read()?))
    }

    #[napi]
    pub fn observed<'e>(&self, env: &'e Env, believed: String, observed: String, it: Loop) -> Result<Op<'e, Next>> {
        let (believed, observed, schema) = (value(believed)?, value(observed)?, value(it.schema)?);
        self.ask(env, Request::Observed { believed, observed, version: it.version, schema })
    }

    #[napi]
    pub fn unobserved<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Unobserved(why))
    }

    #[napi]
    pub fn checkpoint<'e>(&self, env: &'e Env, state: String, it: Loop, named: Named<'_>) -> Result<Op<'e, Next>> {
        let state = outlined(state, named, &Limits::CEILING)?;
        self.ask(env, Request::Checkpoint { state, version: it.version, schema: value(it.schema)? })
    }

    #[napi]
    pub fn finish_loop<'e>(&self, env: &'e Env, result: String) -> Result<Op<'e, Next>> {
        self.ask(env, Request::FinishLoop(value(result)?))
    }

    #[napi]
    pub fn diverge<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        self.ask(env, Request::Diverge(why))
    }

    #[napi]
    pub fn cancel(&self) {
        self.0.cancel();
    }

    #[napi]
    pub fn close(&self) {
        self.0.close();
    }
}
