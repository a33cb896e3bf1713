//! Comparing two runs, or two moments of one, leaving aside ids, times and positions.
//!
//! Each call is filed under its turn, item or branch, and there under its name. So one more call does not shift all the
//! others, and a path such as `/calls/monthly/0/turns/3/calls/pay/0/args/cents` says where a difference arose.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use onceward_core::run::CallKind;
use onceward_core::{Digest, Json, Result, RunId, Seq, Value, count_parts};
use onceward_protocol::{Describe, Diff, Difference, Fields, Moment, find_differences};
use serde_json::json;

use super::history::{History, Node, ROOT, Sample};
use crate::Engine;
use crate::blocking;

/// Something of the first run and of the second, either of which may lack it.
type Pair<T> = [Option<T>; 2];

impl Engine {
    pub(crate) async fn diff(&self, Diff { run, at, other, to }: Diff) -> Result<Vec<Difference>> {
        let ((before, first), (after, second)) = (self.side(run, at).await?, self.side(other, to).await?);
        let mut parts_left = self.inspection_limits().parts;
        let compare = move || {
            let mut found = Vec::new();
            find_differences("", Some(&before), Some(&after), &mut found);
            compare([&first, &second], &mut parts_left, &mut found).map(|()| found)
        };
        tokio::task::spawn_blocking(compare).await.map_err(blocking::unfinished)?
    }

    /// How a run stood, and what it had done.
    async fn side(&self, run: RunId, at: Option<Moment>) -> Result<(Json, History)> {
        // A view has files only if it has calls.
        let view = self.describe(Describe { run, at, calls: 1 }).await?;
        let (mut history, last) = (self.history(&view.id, Seq(view.entries)).await?, Seq(view.entries - 1));
        history.put(ROOT, "/input", last, &view.input);
        view.state.iter().for_each(|state| history.put(ROOT, "/state", last, state));
        history.put_outcome(ROOT, last, view.outcome.as_ref())?;
        Ok((view.standing(), history))
    }
}

/// Walks two histories together. It keeps a stack of its own, as maps and loops can be nested to any depth.
fn compare(sides: [&History; 2], parts_left: &mut usize, found: &mut Vec<Difference>) -> Result<()> {
    let mut left = vec![(String::new(), [Some(ROOT); 2])];
    while let Some((path, ids)) = left.pop() {
        let nodes: Pair<&Node> = [0, 1].map(|side| Some(&sides[side].nodes[ids[side]?]));
        if let [Some(first), Some(second)] = nodes
            && first.kind != second.kind
        {
            find_differences(&format!("{path}/kind"), Some(&json!(first.kind)), Some(&json!(second.kind)), found);
        }
        for (field, ids) in by_key(nodes.map(|node| Some(&node?.values))) {
            let samples = [0, 1].map(|side| Some(&sides[side].samples[*ids[side]?]));
            compare_samples(&format!("{path}{field}"), samples, parts_left, found)?;
        }

        let mut inner = Vec::new();
        for (list, ids) in by_key(nodes.map(|node| Some(&node?.lists))) {
            let pairs = pair_up(sides, ids.map(|ids| ids.map_or(&[][..], Vec::as_slice)));
            inner.extend(pairs.into_iter().enumerate().map(|(at, pair)| (format!("{path}{list}/{at}"), pair)));
        }
        let frames = match nodes.into_iter().flatten().find_map(|node| node.kind) {
            Some(CallKind::Loop) => "turns",
            Some(CallKind::First) => "branches",
            _ => "items",
        };
        for (index, ids) in by_key(nodes.map(|node| Some(&node?.frames))) {
            inner.push((format!("{path}/{frames}/{index}"), ids.map(Option::<&usize>::copied)));
        }
        left.extend(inner.into_iter().rev());
    }
    Ok(())
}

/// Each key that either map has, with what each has under it.
fn by_key<K: Ord, V>(maps: Pair<&BTreeMap<K, V>>) -> impl Iterator<Item = (&K, Pair<&V>)> {
    let keys: BTreeSet<_> = maps.into_iter().flatten().flat_map(BTreeMap::keys).collect();
    keys.into_iter().map(move |key| (key, maps.map(|map| map?.get(key))))
}

/// Pairs the calls of one name in their order. If that means nothing, those with the same arguments are paired first.
fn pair_up(sides: [&History; 2], lists: [&[usize]; 2]) -> Vec<Pair<usize>> {
    let is_unordered = (0..2).any(|side| lists[side].iter().any(|id| sides[side].nodes[*id].is_unordered));
    let args = |side: usize, id: usize| {
        let sample = sides[side].nodes[id].values.get("/args").filter(|_| is_unordered)?;
        Some(sides[side].samples[*sample].hash)
    };
    let mut by_args = HashMap::<_, VecDeque<usize>>::new();
    lists[1].iter().for_each(|id| by_args.entry(args(1, *id)).or_default().push_back(*id));
    let twins: Vec<_> = lists[0].iter().map(|id| by_args.get_mut(&args(0, *id))?.pop_front()).collect();
    let mut rest: BTreeSet<_> = by_args.into_values().flatten().collect();
    let pairs = lists[0].iter().zip(twins).map(|(id, twin)| [Some(*id), twin.or_else(|| rest.pop_first())]);
    let pairs: Vec<_> = pairs.collect();
    pairs.into_iter().chain(rest.into_iter().map(|id| [None, Some(id)])).collect()
}

/// What is found takes from `parts_left`, and a value that has more parts than are left is not looked inside.
fn compare_samples(
    path: &str,
    samples: Pair<&Sample>,
    parts_left: &mut usize,
    found: &mut Vec<Difference>,
) -> Result<()> {
    let [first, second] = samples;
    if first.map(|it| it.hash) == second.map(|it| it.hash) {
        return Ok(());
    }
    let noted = |[before, after]: Pair<Json>, note: &str| {
        Fields::<Difference> { path: path.to_owned(), before, after, note: Some(note.to_owned()) }.build()
    };
    if samples.into_iter().flatten().any(|it| it.value.as_ref().is_none_or(|value| value.has_more_parts(*parts_left))) {
        let outlines = samples.map(|it| it.map(|it| json!(format!("{} bytes, in entry {}", it.bytes, it.seq))));
        found.push(noted(outlines, "too large to show here; `onceward log --json` has the whole entries"));
        return Ok(());
    }
    let values = samples.map(|it| it?.value.as_ref());
    let ([before, after], known) = (values.map(|it| it.map(Value::plain).transpose()), found.len());
    let (before, after) = (before?, after?);
    find_differences(path, before.as_ref(), after.as_ref(), found);
    if let [Some(first), Some(second)] = values
        && found.len() == known
        && digest_with_defaults(first)? != digest_with_defaults(second)?
    {
        found.push(noted([before, after], "they differ in a secret or in a type, which is not shown"));
    }
    let parts = |it: &Difference| count_parts(&onceward_core::json::write(it).unwrap_or_default());
    *parts_left = parts_left.saturating_sub(found[known..].iter().map(parts).sum());
    Ok(())
}

/// A value's digest leaves out the arguments that took their defaults, and one of those may be a secret.
fn digest_with_defaults(value: &Value) -> Result<Digest> {
    value.hashes().map(|(digest, fingerprint)| fingerprint.unwrap_or(digest))
}
