//! Which of a turn's calls a browser sees as tool calls.
//!
//! A turn's calls have prompts and whatever else its code handles, so a call is hidden unless one of these holds:
//!
//! - A model asked for it. Only the arguments that the model named are shown.
//! - It asked a question or needed approval, and the reader may answer those. All its arguments are shown.

use onceward_core::exchange::{Exchange, ToolCall};
use onceward_core::run::{Call, CallKind};
use onceward_core::{Entry, Event, Failure, Json, Outcome, Result, Seq, Wait, WaitKind};
use serde_json::json;

use super::Answerer;

/// A tool call, as it is shown.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tool {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) input: Json,
    /// What the reader is asked about it now.
    pub(super) question: Option<Wait>,
    /// The id of its approval, and whether that was given.
    pub(super) decided: Option<(String, bool)>,
    pub(super) end: Option<End>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum End {
    Output(Json),
    Denied,
    /// An error's own text may quote anything, so this is ours.
    Failed(&'static str),
}

/// Whether the answer to a question is a yes or a no.
pub(super) fn is_approval(question: &Wait) -> bool {
    question.detail["schema"]["type"] == "boolean"
}

impl Tool {
    fn new(id: String, name: &str, input: Json) -> Self {
        Self { id, name: name.to_owned(), input, question: None, decided: None, end: None }
    }

    /// What is approved must be exactly what is shown.
    fn asking(self, question: &Wait, is_adapted: bool) -> Self {
        let input = match question.detail.get("args") {
            Some(args) => input_of(CallKind::Effect, args, is_adapted),
            None => input_of(CallKind::Question, &question.detail["question"], is_adapted),
        };
        Self { input, question: Some(question.clone()), ..self }
    }
}

/// All that a call was given. An adapter puts a tool's arguments in a field of their own, which is taken off.
fn input_of(kind: CallKind, args: &Json, is_adapted: bool) -> Json {
    let is_question = kind == CallKind::Question;
    // In TypeScript arguments are a list, and a tool has one object.
    let args = match args.as_array().map(Vec::as_slice) {
        Some([only]) if only.is_object() && !is_question => only,
        _ => args,
    };
    let is_wrapping = |name: &String| name == "arguments" || (is_question && name == "reason");
    match args.get("arguments") {
        Some(inner) if is_adapted && args.as_object().is_some_and(|it| it.keys().all(is_wrapping)) => inner.clone(),
        _ if is_question => json!({"question": args}),
        _ => args.clone(),
    }
}

/// Why a question is asked. An adapter may pass on the reason that the user's own rule gave.
pub(super) fn reason_for(question: &Wait) -> &str {
    question.detail["question"]["reason"].as_str().unwrap_or(question.reason())
}

struct Tracked {
    tool: Tool,
    /// The entry that opened it, which is its place among the parts.
    began: Seq,
    /// The entry that opened its latest call. An adapter may ask a question first, and then make the call itself.
    call: Seq,
    kind: CallKind,
    is_requested: bool,
    /// The model's id for it, if an adapter made it. What is on record is then the framework's own wrapping of its
    /// result, so what the model was `told` is shown in its place.
    adapted: Option<String>,
    told: Option<Json>,
    /// Whether it has asked for a yes or a no.
    needs_approval: bool,
    /// Whether it was the reader that it asked.
    is_theirs: bool,
}

/// The tool calls of one turn.
#[derive(Default)]
pub(super) struct Tools {
    answerer: Option<Answerer>,
    /// What models have asked for, and no call has matched yet.
    requested: Vec<ToolCall>,
    all: Vec<Tracked>,
}

/// The fields that a model gave. Its JSON may be broken, or too long to have been kept whole.
fn arguments_of(request: &ToolCall) -> serde_json::Map<String, Json> {
    serde_json::from_str(&request.arguments).unwrap_or_default()
}

/// Whether what a model has `given` is somewhere in what was `passed`. Code often turns `"7"` into `7`.
fn has(passed: &Json, given: &Json) -> bool {
    let text = |json: &Json| json.as_str().map_or_else(|| json.to_string(), str::to_owned);
    let is_inside = match passed {
        Json::Array(items) => items.iter().any(|it| has(it, given)),
        Json::Object(fields) => fields.values().any(|it| has(it, given)),
        _ => text(given) == text(passed) || given.as_f64().is_some_and(|it| passed.as_f64() == Some(it)),
    };
    is_inside || given == passed
}

fn wait_id(call: Seq) -> String {
    Wait::new(WaitKind::Question, "", call, Json::Null).id
}

impl Tools {
    pub(super) fn new(answerer: Option<Answerer>) -> Self {
        Self { answerer, ..Self::default() }
    }

    /// Takes in the turn's next entry.
    pub(super) fn see(&mut self, entry: &Entry) -> Result<()> {
        if let Event::ModelAnswered { exchange, .. } = &entry.event {
            self.hear(exchange);
        }
        if let Some(rewind) = entry.event.rewind() {
            self.all.retain(|it| it.began <= rewind.at);
        }
        if let Some(call) = entry.event.call().filter(|_| entry.settles.is_none()) {
            self.open(entry, call)?;
        }
        let call = entry.settles.unwrap_or(entry.seq);
        let is_theirs = self.asks_reader(entry);
        self.all.iter_mut().rfind(|it| it.call == call).map_or(Ok(()), |it| it.see(&entry.event, is_theirs))
    }

    /// Whether `entry` asks a question that the reader may answer.
    fn asks_reader(&self, entry: &Entry) -> bool {
        let (Event::QuestionAsked { approvers, for_staff, .. }, Some(reader)) = (&entry.event, &self.answerer) else {
            return false;
        };
        reader.is_asked(&wait_id(entry.settles.unwrap_or(entry.seq)), approvers, *for_staff)
    }

    fn hear(&mut self, exchange: &Exchange) {
        // Only those at the end are new, and an earlier turn may have used the same ids.
        for result in exchange.messages.iter().rev().take_while(|it| it.role != "assistant") {
            let is_its_call = |it: &&mut Tracked| it.adapted.is_some() && it.adapted == result.tool_call_id;
            if let Some(tracked) = self.all.iter_mut().rfind(is_its_call) {
                tracked.told = Some(serde_json::from_str(&result.text).unwrap_or_else(|_| result.text.as_str().into()));
            }
        }
        self.requested.extend(exchange.reply.iter().flat_map(|reply| reply.tool_calls.iter().cloned()));
    }

    fn open(&mut self, entry: &Entry, call: &Call) -> Result<()> {
        let (site, kind, seq) = (&call.key.site, call.key.kind, entry.seq);
        let asks = self.asks_reader(entry);
        if !matches!(kind, CallKind::Step | CallKind::Effect | CallKind::Question) || site.undoes.is_some() {
            return Ok(());
        }
        // Every adapter makes a tool's calls in a scope that is named so.
        let scoped = site.scope.last().and_then(|scope| scope.strip_prefix("call "));
        let is_adapted = |request: &ToolCall| scoped.is_some_and(|id| format!("{:.100}", request.id) == id);
        let is_awaited = self.requested.iter().any(|it| it.name == site.name);
        let goes_on =
            |it: &&mut Tracked| it.tool.name == site.name && scoped.is_some() && it.adapted.as_deref() == scoped;
        if let Some(tracked) = self.all.iter_mut().rfind(goes_on).filter(|it| it.kind == CallKind::Question) {
            (tracked.call, tracked.kind, tracked.tool.end) = (seq, kind, None);
            return Ok(());
        }
        if !is_awaited && !asks {
            return Ok(());
        }
        let args = call.args.shown()?;
        // The turn's own code may call the same function, about something that the reader is not to see.
        let fits = |request: &ToolCall| {
            let is_passed = |(name, given): (&String, &Json)| has(args.get(name).unwrap_or(&args), given);
            arguments_of(request).iter().all(is_passed)
        };
        let find =
            |test: &dyn Fn(&ToolCall) -> bool| self.requested.iter().position(|it| it.name == site.name && test(it));
        let found = find(&is_adapted).or_else(|| find(&fits));
        let request = found.map(|at| self.requested.remove(at));
        let args = input_of(kind, &args, request.as_ref().is_some_and(is_adapted));
        let input = match &request {
            _ if asks => args,
            Some(request) => {
                // The call's own value has its secrets hidden.
                let shown = |(name, given): (String, Json)| (name.clone(), args.get(&name).cloned().unwrap_or(given));
                Json::Object(arguments_of(request).into_iter().map(shown).collect())
            }
            None => return Ok(()),
        };
        let id = if kind == CallKind::Question { wait_id(seq) } else { format!("call-{seq}") };
        self.all.push(Tracked {
            tool: Tool::new(id, &site.name, input),
            began: seq,
            call: seq,
            kind,
            is_requested: request.is_some(),
            adapted: request.filter(is_adapted).map(|it| it.id),
            told: None,
            needs_approval: false,
            is_theirs: false,
        });
        Ok(())
    }

    /// Whether the question `wait` has been answered, or has ended, since it was listed.
    pub(super) fn has_closed(&self, wait: &Wait) -> bool {
        let is_its_call = |it: &&Tracked| wait_id(it.call) == wait.id;
        let is_decided = |it: &Tracked| it.tool.decided.as_ref().is_some_and(|(id, _)| *id == wait.id);
        self.all.iter().find(is_its_call).is_some_and(|it| it.tool.end.is_some() || is_decided(it))
    }

    /// Each with its place. The reader is asked `questions`. If the turn `has_ended`, so must every call.
    pub(super) fn shown(&self, questions: &[Wait], has_ended: bool) -> Vec<(Seq, Tool)> {
        let (mut shown, is_last) = (Vec::new(), has_ended || !questions.is_empty());
        let mut questions: Vec<_> = questions.iter().collect();
        for tracked in &self.all {
            let mut tool = tracked.tool.clone();
            if let Some(at) = questions.iter().position(|wait| wait.id == wait_id(tracked.call)) {
                tool = tool.asking(questions.remove(at), tracked.adapted.is_some());
            } else if !tracked.is_requested && tool.decided.is_none() && tool.end.is_none() {
                continue;
            }
            if tracked.adapted.is_some() && matches!(tool.end, Some(End::Output(_))) {
                tool.end = tracked.told.clone().or(is_last.then_some(Json::Null)).map(End::Output);
            }
            if has_ended {
                tool.end.get_or_insert(End::Failed("The reply ended before this call had a result."));
            }
            shown.push((tracked.began, tool));
        }
        // These are a child run's, whose journal is its own.
        let of_child =
            |wait: &Wait| (Seq(u64::MAX), Tool::new(wait.id.clone(), &wait.name, Json::Null).asking(wait, false));
        shown.extend(questions.into_iter().map(of_child));
        shown
    }
}

impl Tracked {
    fn see(&mut self, event: &Event, asks_reader: bool) -> Result<()> {
        let failed = |error: &Failure| match error.class.as_str() {
            Failure::DENIED => End::Denied,
            _ => End::Failed("The call failed."),
        };
        self.tool.end = match event {
            Event::QuestionAsked { schema, .. } => {
                self.needs_approval = schema.plain()?["type"] == "boolean";
                self.is_theirs = asks_reader;
                None
            }
            Event::QuestionAnswered { answer, .. } if self.needs_approval => {
                let is_approved = answer.text() == "true";
                self.tool.decided = self.is_theirs.then(|| (wait_id(self.call), is_approved));
                match is_approved {
                    true => (self.kind == CallKind::Question).then_some(End::Output(true.into())),
                    false => Some(End::Denied),
                }
            }
            Event::WaitReopened { .. } => {
                self.tool.decided = None;
                None
            }
            Event::QuestionAnswered { answer: result, .. }
            | Event::StepCompleted { result, .. }
            | Event::StepEdited { result }
            | Event::EffectCorrected { result }
            | Event::EffectCompleted { outcome: Outcome::Result(result), .. }
            | Event::EffectSkipped { outcome: Outcome::Result(result), .. } => {
                // Being asked to approve an effect gives no right to its result.
                let is_hidden = self.kind == CallKind::Effect && !self.is_requested;
                Some(End::Output(if is_hidden { Json::Null } else { result.shown()? }))
            }
            Event::StepFailed { error, .. }
            | Event::EffectFailed { error }
            | Event::EffectCompleted { outcome: Outcome::Error(error), .. }
            | Event::EffectSkipped { outcome: Outcome::Error(error), .. } => Some(failed(error)),
            Event::WaitExpired {} => Some(End::Failed("Nobody answered in time.")),
            Event::CallCancelled { .. } | Event::EffectStale { .. } => Some(End::Failed("The call was given up.")),
            _ => return Ok(()),
        };
        Ok(())
    }
}
