//! A ledger in memory that takes any entry. The notary exports it as it finds it, as it would a store that somebody
//! has been at: so it is never the bundle's own signature that gives a change away.

use std::collections::BTreeMap;

use onceward_core::{Digest, Draft, Epoch, Error, Event, JournalId, Limits, Result, Seq, Timestamp};
use onceward_ledger::bundle::{Entry, Frame, Journal, Leaf, Manifest, Trust, Verified, Verifier, Writer};
use onceward_ledger::tree::{self, Frontier, Query};
use onceward_ledger::{Chain, LedgerId, NotaryKey, Packer, Seal, Secret, SignedSeal, Tip};

pub(crate) fn key(seed: u8) -> NotaryKey {
    NotaryKey::new([seed; 32], [2; 32])
}

pub(crate) fn id(name: &str) -> JournalId {
    JournalId(name.to_owned())
}

/// The journal and entry that an error names.
pub(crate) fn blamed<T: std::fmt::Debug>(result: Result<T>) -> (String, u64) {
    match result {
        Err(Error::Tampered { journal, seq, .. } | Error::Violation { journal, seq, .. }) => (journal.0, seq.0),
        other => panic!("no entry is named in {other:?}"),
    }
}

pub(crate) fn verify(bundle: &[u8], trust: Trust) -> Result<Verified> {
    let mut verifier = Verifier::new(trust, &Limits::default());
    bundle.chunks(777).try_for_each(|bytes| verifier.feed(bytes))?;
    verifier.finish()
}

pub(crate) fn kept(note: &str) -> Trust {
    let mut trust = Trust::default();
    trust.seal = SignedSeal::parse(note);
    assert!(trust.seal.is_some());
    trust
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) head: Journal,
    pub(crate) entries: Vec<Entry>,
    tip: Tip,
}

#[derive(Clone)]
pub(crate) struct Forge {
    pub(crate) key: NotaryKey,
    /// Oldest first.
    pub(crate) journals: Vec<Stored>,
    pub(crate) leaves: Vec<(Leaf, Vec<u8>)>,
    pub(crate) note: String,
    tree: Frontier,
    retirements: Vec<u64>,
}

impl Forge {
    pub(crate) const LEDGER: LedgerId = LedgerId([3; 16]);

    pub(crate) fn new() -> Self {
        let (journals, leaves, note, tree, retirements) = Default::default();
        let mut forge = Self { key: key(1), journals, leaves, note, tree, retirements };
        let (public_key, secret_check) = (forge.key.public().to_string(), forge.key.secret_check());
        forge.write("ledger", Event::LedgerCreated { public_key, secret_check }.into());
        forge.seal();
        forge
    }

    pub(crate) fn journal(&mut self, name: &str) -> &mut Stored {
        let at = self.journals.iter().position(|it| it.head.name.0 == name).unwrap_or(self.journals.len());
        if at == self.journals.len() {
            let head = Journal {
                name: id(name),
                secret: Digest::of(name.as_bytes()).0,
                parent: None,
                first: Seq(0),
                len: Seq(0),
            };
            self.journals.push(Stored { head, entries: Vec::new(), tip: Tip::default() });
        }
        &mut self.journals[at]
    }

    pub(crate) fn write(&mut self, name: &str, draft: Draft) {
        let key = self.key.clone();
        let Stored { head, entries, tip } = self.journal(name);
        let chain = Chain { ledger: Self::LEDGER, journal: id(name), secret: Secret(head.secret) };
        let entry = draft.stamp(tip.next, Timestamp(1), "actor", "principal");
        let signed = chain.extend(tip, &entry, &mut Packer::default(), &key).unwrap();
        entries.push(Entry { envelope: signed.envelope, payload: Some(signed.payload), leaf: None, proof: None });
        head.len = tip.next;
    }

    /// Writes an entry that is given as in the format's documentation.
    pub(crate) fn say(&mut self, name: &str, (kind, epoch, settles, payload): (&str, Option<u64>, Option<u64>, &str)) {
        let event = Event::parse(kind, payload).unwrap();
        self.write(name, Draft { epoch: epoch.map(Epoch), settles: settles.map(Seq), event });
    }

    /// Writes entries that are allowed anywhere.
    pub(crate) fn fill(&mut self, name: &str, count: usize, text: &str) {
        (0..count).for_each(|_| self.write(name, Event::RunPaused { reason: Some(text.to_owned()) }.into()));
    }

    /// Forks `parent` as it is now.
    pub(crate) fn fork(&mut self, parent: &str, name: &str) {
        let tip = self.journal(parent).tip;
        let fork = self.journal(name);
        (fork.tip, fork.head.first, fork.head.parent) = (tip, tip.next, Some(id(parent)));
        self.say(name, ("run.forked", Some(0), None, r#"{"rewind":{"at":0,"spans":[]}}"#));
    }

    pub(crate) fn erase(&mut self, name: &str) {
        let journal = self.journal(name);
        journal.head.secret = [9; 32];
        journal.entries.iter_mut().for_each(|entry| entry.payload = None);
        self.write(name, Event::Erased { reason: "asked".to_owned(), parties: Vec::new() }.into());
    }

    pub(crate) fn rotate(&mut self, to: NotaryKey) {
        self.write("ledger", Event::LedgerRotated { public_key: to.public().to_string() }.into());
        self.key = to;
        self.seal();
        self.retirements.push(self.tree.size());
        self.write("ledger", Event::KeyRetired { leaves: self.tree.size(), root: self.tree.root() }.into());
        self.seal();
    }

    pub(crate) fn seal(&mut self) -> String {
        for Stored { head, entries, .. } in &mut self.journals {
            let Some(last) = entries.last_mut().filter(|last| last.leaf.is_none()) else { continue };
            let hash = tree::leaf_hash(&last.envelope);
            last.leaf = Some(self.tree.size());
            let leaf = Leaf { journal: head.name.clone(), seq: Seq(head.len.0 - 1), hash: hash.0 };
            self.leaves.push((leaf, tree::pack(&self.tree.push(hash))));
        }
        self.note = Seal { ledger: Self::LEDGER, size: self.tree.size(), root: self.tree.root() }.sign(&self.key);
        self.note.clone()
    }

    /// Takes the last leaf out of the tree.
    pub(crate) fn unseal_last(&mut self) {
        self.leaves.pop();
        self.tree = Frontier::default();
        self.leaves.iter().for_each(|(leaf, _)| drop(self.tree.push(Digest(leaf.hash))));
    }

    fn proof(&self, query: Query) -> Vec<u8> {
        let stored: BTreeMap<_, _> = query.leaves().into_iter().map(|at| (at, &self.leaves[at as usize].1)).collect();
        tree::pack(&query.answer(|leaf| stored.get(&leaf).map(|it| it.as_slice())).unwrap())
    }

    /// A bundle of everything, or of `only` some journals.
    pub(crate) fn export(&self, only: Option<&[&str]>, since: Option<u64>) -> Vec<u8> {
        let (whole, size) = (only.is_none(), self.tree.size());
        let proof = since.map(|from| self.proof(Query::Consistency { from, size }));
        let retirements = self.retirements.iter().filter(|from| !whole && **from <= size);
        let retirements = retirements.map(|&from| self.proof(Query::Consistency { from, size }).into()).collect();
        let mut frames = vec![Frame::Manifest(Manifest { seal: self.note.clone(), whole, since, proof, retirements })];
        let others =
            self.journals.iter().skip(1).rev().filter(|it| only.is_none_or(|only| only.contains(&&*it.head.name.0)));
        for Stored { head, entries, .. } in self.journals.iter().take(1).chain(others) {
            let proof =
                |entry: &Entry| entry.leaf.filter(|_| !whole).map(|leaf| self.proof(Query::Inclusion { leaf, size }));
            frames.push(Frame::Journal(head.clone()));
            frames.extend(entries.iter().map(|entry| Frame::Entry(Entry { proof: proof(entry), ..entry.clone() })));
        }
        frames.extend(self.leaves.iter().filter(|_| whole).map(|(leaf, _)| Frame::Leaf(leaf.clone())));
        let mut out = Vec::new();
        let mut writer = Writer::begin(&mut out);
        frames.iter().for_each(|frame| writer.write(&mut out, frame));
        writer.end(&mut out, &self.key);
        out
    }

    pub(crate) fn verify(&self) -> Result<Verified> {
        verify(&self.export(None, None), Trust::default())
    }
}
