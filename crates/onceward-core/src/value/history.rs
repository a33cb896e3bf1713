//! Histories: sequences that only grow, such as the messages of a conversation.
//!
//! A history is its last item and the history before that, so every version and every branch shares what it has in
//! common with the others. Each item is scanned and hashed once, as it is appended, and the totals are carried forward.

use std::sync::Arc;

use super::digest::{self, Hashes, NO_ITEMS};
use super::{Nesting, Value};
use crate::{Digest, Error, Result};

/// A sequence of values that never changes. Appending makes a longer one, and cloning is cheap.
#[derive(Clone, Default)]
pub struct History(Option<Arc<Node>>);

struct Node {
    item: Value,
    before: History,
    /// An earlier version, chosen so that any version is a logarithmic number of steps away.
    shortcut: History,
    len: usize,
    /// The length of the items' texts, each with a comma.
    bytes: usize,
    nesting: Nesting,
    id: Digest,
    hashes: Hashes,
    may_have_tags: bool,
    /// The same items with their secrets masked, if they have any.
    masked: Option<History>,
}

impl History {
    /// The most items that the histories in one value may have. However small an item is, it takes memory to hold.
    pub const MAX_ITEMS: usize = 200_000;

    pub(super) fn check_count(items: usize) -> Result<()> {
        match items > Self::MAX_ITEMS {
            true => Err(Error::Invalid(format!(
                "the histories in one value may have at most {} items; begin a new one with a summary",
                Self::MAX_ITEMS
            ))),
            false => Ok(()),
        }
    }

    /// How many items it has.
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |node| node.len)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// A hash of the exact texts of its items.
    pub fn id(&self) -> Digest {
        self.0.as_ref().map_or(NO_ITEMS, |node| node.id)
    }

    /// Whether any of its items may have tags.
    pub fn may_have_tags(&self) -> bool {
        self.0.as_ref().is_some_and(|node| node.may_have_tags)
    }

    /// This history with one more item.
    pub fn appended(&self, item: &Value) -> Result<Self> {
        Self::check_count(self.len() + 1)?;
        let item = item.flattened()?;
        let (masked, masked_before) = (item.masked()?, self.masked());
        let has_secrets = masked != item || masked_before.id() != self.id();
        let masked = has_secrets.then(|| masked_before.linked(masked, None)).transpose()?;
        self.linked(item, masked)
    }

    fn linked(&self, item: Value, masked: Option<Self>) -> Result<Self> {
        let (own, before) = (item.hashes()?, self.hashes());
        let fingerprint = || digest::link(before.1.unwrap_or(before.0), own.1.unwrap_or(own.0));
        let (near, far) = (self.shortcut(), self.shortcut().shortcut());
        let shortcut = if self.len() - near.len() == near.len() - far.len() { far } else { self };
        Ok(Self(Some(Arc::new(Node {
            before: self.clone(),
            shortcut: shortcut.clone(),
            len: self.len() + 1,
            bytes: self.bytes() + item.size() + 1,
            nesting: self.nesting().or(Nesting::of(item.text())),
            id: digest::link(self.id(), Digest::of(item.text().as_bytes())),
            hashes: (digest::link(before.0, own.0), before.1.or(own.1).map(|_| fingerprint())),
            may_have_tags: self.may_have_tags() || item.may_have_tags(),
            masked,
            item,
        }))))
    }

    /// Its first `len` items, or all if it has no more.
    pub fn truncated(&self, len: usize) -> &Self {
        let mut version = self;
        while let Some(node) = version.0.as_ref().filter(|node| node.len > len) {
            version = if node.shortcut.len() >= len { &node.shortcut } else { &node.before };
        }
        version
    }

    /// Its items from number `from` on.
    pub fn items(&self, from: usize) -> Vec<&Value> {
        let nodes = self.versions().take(self.len().saturating_sub(from)).filter_map(|version| version.0.as_ref());
        let mut items: Vec<_> = nodes.map(|node| &node.item).collect();
        items.reverse();
        items
    }

    /// The same, as the text of an array.
    pub fn text_from(&self, from: usize) -> String {
        format!("[{}]", self.items(from).into_iter().map(Value::text).collect::<Vec<_>>().join(","))
    }

    /// How an [outline](Value::outline) names it.
    pub fn outline(&self) -> String {
        let mut text = String::new();
        super::outline::write(&mut text, self, false, Some(self), None);
        text
    }

    /// Itself and then each shorter version, down to the one that has a single item.
    pub fn versions(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |version| Some(&version.0.as_ref()?.before)).take(self.len())
    }

    fn shortcut(&self) -> &Self {
        self.0.as_ref().map_or(self, |node| &node.shortcut)
    }

    pub(super) fn masked(&self) -> &Self {
        self.0.as_ref().and_then(|node| node.masked.as_ref()).unwrap_or(self)
    }

    pub(super) fn hashes(&self) -> Hashes {
        self.0.as_ref().map_or((NO_ITEMS, None), |node| node.hashes)
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |node| node.bytes)
    }

    pub(super) fn nesting(&self) -> Nesting {
        self.0.as_ref().map_or_else(Nesting::default, |node| node.nesting)
    }
}

impl Drop for Node {
    /// Left to itself, each node would drop the one before it, and a long history would overflow the stack.
    fn drop(&mut self) {
        self.shortcut.0 = None;
        let mut next = self.before.0.take();
        while let Some(mut node) = next.and_then(Arc::into_inner) {
            next = node.before.0.take();
        }
    }
}

impl std::fmt::Debug for History {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.items(0)).finish()
    }
}
