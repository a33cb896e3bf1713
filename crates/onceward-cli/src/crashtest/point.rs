//! The places at which a command can be killed, and choosing among too many.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::str::FromStr;

use onceward::Seq;
use serde::{Deserialize, Serialize, Serializer};

use super::trial::Trial;

/// Just before a commit, or just after it. Commits count from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    pub(super) commit: usize,
    pub(super) after: bool,
}

/// A line of `ONCEWARD_CRASH_LOG`: the main entry of a commit that was about to be made.
#[derive(Deserialize)]
pub(super) struct Commit {
    pub(super) journal: String,
    pub(super) seq: Seq,
    pub(super) kind: String,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", if self.after { "after" } else { "before" }, self.commit)
    }
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for Point {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').map(|(side, commit)| (side, commit.parse())) {
            Some((side @ ("before" | "after"), Ok(commit @ 1..))) => Ok(Self { commit, after: side == "after" }),
            _ => Err("write it as before:N or after:N, from 1"),
        }
    }
}

/// Up to `most` points. The first of each kind of commit for each call goes in, effects first, and the rest are spread
/// evenly.
pub(super) fn sample(baseline: &Trial, most: usize) -> Vec<Point> {
    let sides = |commit| [false, true].map(|after| Point { commit, after });
    let mut seen = HashSet::new();
    let mut firsts: Vec<_> =
        (1..).zip(&baseline.commits).filter(|(_, it)| seen.insert(baseline.describe(it))).collect();
    firsts.sort_by_key(|(_, commit)| !commit.kind.starts_with("effect."));
    let mut chosen: BTreeSet<_> = firsts.into_iter().flat_map(|(commit, _)| sides(commit)).take(most).collect();
    let rest: Vec<_> = (1..=baseline.commits.len()).flat_map(sides).filter(|point| !chosen.contains(point)).collect();
    let room = rest.len().min(most - chosen.len());
    chosen.extend((1..=room).map(|nth| rest[nth * rest.len() / room - 1]));
    chosen.into_iter().collect()
}
