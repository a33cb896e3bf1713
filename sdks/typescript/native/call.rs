//! An open call.

use std::sync::Arc;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, Action, LoopAt};
use onceward::operation::wire;
use onceward::{Finding, Usage};
use onceward_core::Millis;
use onceward_core::run::Attempt;

use crate::driver::{Place, Terms};
use crate::op::{Op, begin, tasks};
use crate::values::{Failure, Outcome, raise, text, value};

/// What to do next: deliver the `outcome`, take the `turn`, ask the lookup about the key `lookup`, log a
/// `warning` and advance, or else execute.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct Next {
    pub outcome: Option<Outcome>,
    pub turn: Option<Turn>,
    pub lookup: Option<String>,
    pub warning: Option<String>,
    pub key: Option<String>,
    /// Whether a person gave the outcome.
    pub by_hand: Option<bool>,
}

#[napi(object, object_from_js = false)]
pub struct Turn {
    pub place: Place,
    pub state: String,
    pub version: u32,
    pub by_hand: bool,
    pub reconciles: bool,
}

impl From<Action> for Next {
    fn from(action: Action) -> Self {
        match action {
            Action::Execute(key) => Self { key, ..Self::default() },
            Action::Lookup(key) => Self { lookup: Some(key), ..Self::default() },
            Action::Warn(warning) => Self { warning: Some(warning), ..Self::default() },
            Action::Deliver(delivery) => {
                Self { by_hand: Some(delivery.by_hand), outcome: Some(delivery.into()), ..Self::default() }
            }
        }
    }
}

impl From<LoopAt> for Next {
    fn from(at: LoopAt) -> Self {
        let (driver::Turn { place, state, version, by_hand, .. }, reconciles) = match at {
            LoopAt::Turn(turn) => (turn, false),
            LoopAt::Reconcile(turn) => (turn, true),
            LoopAt::Done(delivery) => return Action::Deliver(delivery).into(),
        };
        let turn = Turn { place: Place(place), state: text(&state), version, by_hand, reconciles };
        Self { turn: Some(turn), ..Self::default() }
    }
}

#[napi(object, object_from_js = false)]
pub struct Item {
    pub index: i64,
    pub place: Option<Place>,
    pub result: Option<String>,
}

fn finished((index, result): (u64, onceward::Value)) -> Item {
    Item { index: index as i64, place: None, result: Some(text(&result)) }
}

#[napi(object)]
pub struct Loop {
    pub version: u32,
    pub schema: String,
    pub can_upgrade: bool,
    pub reconciles: bool,
    pub pauses: bool,
    pub max_age: Option<i64>,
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
        let (outer, tolls, args) = (self.0.clone(), terms.2.clone(), args.map(value).transpose()?.unwrap_or_default());
        begin(env, async move { outer.enter(&name, tolls, &args).await.map(Self) })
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
    fn attempted<'e>(&self, env: &'e Env, attempt: Attempt) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.attempted(attempt).await.map(Next::from) })
    }
}

#[napi]
impl Call {
    #[napi]
    pub fn start<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.start().await.map(Next::from) })
    }

    #[napi]
    pub fn advance<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.advance().await.map(Next::from) })
    }

    #[napi]
    pub fn has_outcome<'e>(&self, env: &'e Env) -> Result<Op<'e, bool>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.has_outcome().await })
    }

    #[napi]
    pub fn post<'e>(&self, env: &'e Env) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { Ok(Next { outcome: call.post().await?.map(Outcome::from), ..Next::default() }) })
    }

    #[napi]
    pub fn execution(&self) -> Result<Execution> {
        self.0.execution().map(Execution).map_err(raise)
    }

    #[napi]
    pub fn returned<'e>(&self, env: &'e Env, result: String) -> Result<Op<'e, Next>> {
        self.attempted(env, Attempt::Returned(value(result)?))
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
        let (call, finding) =
            (Arc::clone(&self.0), result.map(value).transpose()?.map_or(otherwise, Finding::Happened));
        begin(env, async move { call.looked_up(finding).await.map(Next::from) })
    }

    #[napi]
    pub fn reject<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.reject(&why).await.map(Next::from) })
    }

    #[napi]
    pub fn open_map<'e>(&self, env: &'e Env, length: u32, limit: u32) -> Result<Op<'e, Vec<Item>>> {
        let (call, limit) = (Arc::clone(&self.0), limit as usize);
        begin(env, async move { Ok(call.open_map(length.into(), limit).await?.into_iter().map(finished).collect()) })
    }

    #[napi]
    pub fn open_first<'e>(&self, env: &'e Env, length: u32) -> Result<Op<'e, Vec<Item>>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { Ok(call.open_first(length.into()).await?.into_iter().map(finished).collect()) })
    }

    /// The next item, unless there are no more.
    #[napi]
    pub fn next_item<'e>(&self, env: &'e Env) -> Result<Op<'e, Option<Item>>> {
        let call = Arc::clone(&self.0);
        let item = |(index, place)| Item { index: index as i64, place: Some(Place(place)), result: None };
        begin(env, async move { Ok(call.next_item().await?.map(item)) })
    }

    #[napi]
    pub fn win<'e>(&self, env: &'e Env, index: u32) -> Result<Op<'e, bool>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.win(index.into()).await })
    }

    #[napi]
    pub fn end_item<'e>(&self, env: &'e Env, index: u32, result: Option<String>) -> Result<Op<'e, ()>> {
        let (call, result) = (Arc::clone(&self.0), result.map(value).transpose()?);
        begin(env, async move { call.end_item(index.into(), result).await })
    }

    #[napi]
    pub fn finish_map<'e>(&self, env: &'e Env) -> Result<Op<'e, ()>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.finish_map().await })
    }

    #[napi]
    pub fn raising<'e>(&self, env: &'e Env) -> Result<Op<'e, ()>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.raising().await })
    }

    #[napi]
    pub fn open_loop<'e>(&self, env: &'e Env, it: Loop) -> Result<Op<'e, Next>> {
        let (call, schema, mut realism) = (Arc::clone(&self.0), value(it.schema)?, driver::Realism::default());
        (realism.reconciles, realism.pauses) = (it.reconciles, it.pauses);
        realism.max_age = it.max_age.map(|ms| Millis(ms as u64).into());
        begin(env, async move { call.open_loop(it.version, schema, it.can_upgrade, realism).await.map(Next::from) })
    }

    #[napi]
    pub fn observed<'e>(&self, env: &'e Env, believed: String, observed: String, it: Loop) -> Result<Op<'e, Next>> {
        let (call, states, schema) = (Arc::clone(&self.0), [value(believed)?, value(observed)?], value(it.schema)?);
        begin(env, async move { call.observed(states, it.version, schema).await.map(Next::from) })
    }

    #[napi]
    pub fn unobserved<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, Next>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { call.unobserved(&why).await.map(Next::from) })
    }

    #[napi]
    pub fn checkpoint<'e>(&self, env: &'e Env, state: String, it: Loop) -> Result<Op<'e, Next>> {
        let (call, state, schema) = (Arc::clone(&self.0), value(state)?, value(it.schema)?);
        begin(env, async move { call.checkpoint(state, it.version, schema).await.map(Next::from) })
    }

    #[napi]
    pub fn finish_loop<'e>(&self, env: &'e Env, result: String) -> Result<Op<'e, Next>> {
        let (call, result) = (Arc::clone(&self.0), value(result)?);
        begin(env, async move { call.finish_loop(result).await.map(Next::from) })
    }

    #[napi]
    pub fn diverge<'e>(&self, env: &'e Env, why: String) -> Result<Op<'e, ()>> {
        let call = Arc::clone(&self.0);
        begin(env, async move { Err(call.diverge(&why).await) })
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
