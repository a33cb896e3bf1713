//! The engine's views as plain JSON, which is how the command line and other languages show them.

use onceward_core::{Entry, Json, Outcome, Result, SHOWN_PARTS, Value};
use serde_json::json;

use crate::{
    CallView, Cancellation, Chunk, Difference, EffectView, Fields, Reply, Rewound, RunView, differences,
    find_differences, wire,
};

/// Adds `result` or `error`.
fn with_outcome(mut object: Json, outcome: Option<&Outcome>) -> Result<Json> {
    match outcome {
        Some(Outcome::Result(result)) => object["result"] = result.plain()?,
        Some(Outcome::Error(error)) => object["error"] = json!({"class": error.class, "message": error.message}),
        None => {}
    }
    Ok(object)
}

fn effects(effects: &[EffectView]) -> Result<Json> {
    let plain = |EffectView { completed, name, args, outcome, undoable, undo, .. }: &EffectView| {
        let (run, seq) = (&completed.run, completed.seq);
        let effect =
            json!({"run": run, "seq": seq, "name": name, "args": args.plain()?, "undoable": undoable, "undo": undo});
        with_outcome(effect, Some(outcome))
    };
    effects.iter().map(plain).collect()
}

impl Reply {
    /// Its JSON, in which a view that has a plain form takes that.
    pub fn plain(&self) -> Result<String> {
        let plain = match self {
            Self::Describe(view) => view.plain(),
            Self::Cancel(view) => view.plain(),
            Self::Edit(view) | Self::Fork(view) | Self::Retry(view) => view.plain(),
            Self::Entries(entries) => entries.iter().map(Entry::plain).collect(),
            other => return wire::body(other),
        };
        Ok(plain?.to_string())
    }
}

impl RunView {
    /// The view as plain JSON.
    pub fn plain(&self) -> Result<Json> {
        let call = |CallView { seq, kind, name, args, outcome }: &CallView| {
            with_outcome(json!({"seq": seq, "kind": kind, "name": name, "args": args.plain()?}), outcome.as_ref())
        };
        let run = json!({
            "id": self.id, "agent": self.agent, "queue": self.queue, "status": self.status,
            "unattended": self.unattended, "forked_from": self.forked_from, "parent": self.parent,
            "spent": self.spent, "budgets": self.budgets,
            "started": self.started, "updated": self.updated, "entries": self.entries, "input": self.input.plain()?,
            "state": self.state.as_ref().map(Value::plain).transpose()?, "waits": self.waits,
            "unread_signals": self.unread_signals, "executing": self.executing,
            "calls": self.calls.iter().map(call).collect::<Result<Json>>()?, "files": self.files,
        });
        with_outcome(run, self.outcome.as_ref())
    }

    /// What can be compared of how it stands, apart from its values.
    #[doc(hidden)]
    pub fn standing(&self) -> Json {
        let waits: Json = self.waits.iter().map(|wait| format!("{} {}", wait.kind, wait.name)).collect();
        json!({"agent": self.agent, "queue": self.queue, "status": self.status, "waits": waits, "files": self.files})
    }

    /// What has changed by a `later` view, apart from the calls. `Run::diff` compares those too.
    #[doc(hidden)]
    pub fn changes_by(&self, later: &Self) -> Result<Vec<Difference>> {
        let mut found = differences(self.standing(), &later.standing());
        let values = |view: &Self| {
            let result = if let Some(Outcome::Result(result)) = &view.outcome { Some(result.clone()) } else { None };
            [Some(view.input.clone()), Some(view.state.clone().unwrap_or_default()), result]
        };
        let pairs = values(self).into_iter().zip(values(later));
        for (path, (before, after)) in
            ["/input", "/state", "/result"].into_iter().zip(pairs).filter(|(_, it)| it.0 != it.1)
        {
            let is_large = [&before, &after].into_iter().flatten().any(|it| it.has_more_parts(SHOWN_PARTS));
            let [before, after] = [before, after].map(|it| it.as_ref().map(Value::shown).transpose());
            match is_large {
                true => {
                    let note = Some("too large to compare here".to_owned());
                    found.push(
                        Fields::<Difference> { path: path.to_owned(), before: before?, after: after?, note }.build(),
                    );
                }
                false => find_differences(path, before?.as_ref(), after?.as_ref(), &mut found),
            }
        }
        let error =
            |view: &Self| with_outcome(json!({}), view.outcome.as_ref().filter(|it| matches!(it, Outcome::Error(_))));
        found.extend(differences(error(self)?, &error(later)?));
        Ok(found)
    }
}

impl Chunk {
    /// The view as plain JSON.
    pub fn plain(&self) -> Result<Json> {
        let Self { cursor, call, name, value, superseded, .. } = self;
        Ok(json!({"cursor": cursor, "call": call, "name": name, "value": value.plain()?, "superseded": superseded}))
    }

    /// The same as one line of text. Its value is not parsed, which takes many times its size.
    pub fn plain_line(&self) -> Result<String> {
        let Self { cursor, call, name, value, superseded, .. } = self;
        let text = value.plain_text()?;
        let (call, name) = (json!(call), json!(name));
        Ok(format!(r#"{{"cursor":{cursor},"call":{call},"name":{name},"value":{text},"superseded":{superseded}}}"#))
    }
}

impl Rewound {
    /// The view as plain JSON.
    pub fn plain(&self) -> Result<Json> {
        Ok(json!({"at": self.at, "left_behind": effects(&self.left_behind)?}))
    }
}

impl Cancellation {
    /// The view as plain JSON.
    pub fn plain(&self) -> Result<Json> {
        let Self { happened, in_doubt, in_flight, descendants } = self;
        Ok(
            json!({"happened": effects(happened)?, "in_doubt": in_doubt, "in_flight": in_flight, "descendants": descendants}),
        )
    }
}
