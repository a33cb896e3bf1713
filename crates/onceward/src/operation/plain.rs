//! The engine's views as plain JSON, which is how the command line and other languages show them.

use onceward_core::{Entry, Json, Outcome, Result, Value};
use serde::Serialize;
use serde_json::json;

use super::{CallView, Cancellation, Chunk, EffectView, Reply, Rewound, RunView, wire};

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
            Self::Edit(view) | Self::Fork(view) => view.plain(),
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
            "unread_signals": self.unread_signals,
            "calls": self.calls.iter().map(call).collect::<Result<Json>>()?, "files": self.files,
        });
        with_outcome(run, self.outcome.as_ref())
    }

    /// What differs between this view and `other`, leaving aside ids, times and positions.
    pub fn diff(&self, other: &Self) -> Result<Vec<Difference>> {
        Ok(differences(self.comparable()?, &other.comparable()?))
    }

    /// Calls are filed under their names, so that one more call of one name does not shift all the others.
    fn comparable(&self) -> Result<Json> {
        let mut plain = self.plain()?;
        let mut calls = serde_json::Map::new();
        for (view, call) in self.calls.iter().zip(plain["calls"].as_array_mut().into_iter().flatten()) {
            call.as_object_mut().into_iter().for_each(|call| call.retain(|field, _| field != "seq" && field != "name"));
            calls
                .entry(&view.name)
                .or_insert(json!([]))
                .as_array_mut()
                .into_iter()
                .for_each(|named| named.push(call.take()));
        }
        plain["calls"] = calls.into();
        plain["waits"] = self.waits.iter().map(|wait| format!("{} {}", wait.kind, wait.name)).collect();
        let incidental =
            ["id", "unattended", "parent", "spent", "budgets", "forked_from", "started", "updated", "entries"];
        plain
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|field, _| !incidental.contains(&field.as_str())));
        Ok(plain)
    }
}

/// The places where two values differ.
pub fn differences(mut before: Json, after: &Json) -> Vec<Difference> {
    let mut differences = Vec::new();
    for operation in json_patch::diff(&before, after).0 {
        let path = operation.path().to_string();
        let (old, added) = (before.pointer(&path).cloned(), matches!(operation, json_patch::PatchOperation::Add(_)));
        let removed = matches!(operation, json_patch::PatchOperation::Remove(_));
        // Each path is into the document as the operations before it leave it.
        json_patch::patch(&mut before, &[operation]).ok();
        let new = before.pointer(&path).cloned().filter(|_| !removed);
        differences.push(Difference { path, before: old.filter(|_| !added), after: new });
    }
    differences
}

/// One place where two views of runs differ.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// A JSON Pointer, such as `/state/city`.
    pub path: String,
    /// What the first has there, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Json>,
    /// What the second has there, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Json>,
}

impl Chunk {
    /// The view as plain JSON.
    pub fn plain(&self) -> Result<Json> {
        let Self { cursor, call, name, value, superseded } = self;
        Ok(json!({"cursor": cursor, "call": call, "name": name, "value": value.plain()?, "superseded": superseded}))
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
