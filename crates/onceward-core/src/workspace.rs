//! Snapshots of the folder in which a run works.
//!
//! A file's content is cut into pieces, and each piece that is new is an entry of the run. A *manifest* lists the folder,
//! and names the entries of its pieces. So snapshots are signed, shared with forks and erased like all else in a run, and
//! the fold has only to remember where the latest manifest is.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Result, Seq};

/// The most bytes in one piece.
pub const PIECE_BYTES: usize = 256 << 10;

/// Part of a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    /// UTF-8, which is kept as it is so that it can be read and compressed.
    Text(String),
    /// Anything else.
    Base64(String),
}

/// What is at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/format.md describes the fields")]
pub enum Node {
    Folder { mode: u32 },
    File { mode: u32, size: u64, pieces: Vec<(Digest, Seq)> },
    Link { target: String },
}

/// What is in a folder, by relative path.
pub type Listing = BTreeMap<String, Node>;

/// The folder that a snapshot was taken of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Home {
    /// Its absolute path.
    pub path: String,
    /// Tells it from other folders that have had that path, on any machine.
    pub identity: Digest,
}

/// A snapshot. It has no `home` if the run is not to work in the folder that it was taken of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "their types describe them")]
pub struct Manifest {
    pub home: Option<Home>,
    pub files: Listing,
}

/// What a run's journal says of its workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    /// The entry of the latest manifest.
    pub latest: Option<Seq>,
    /// Whether an edit or a fork has come since, so that its folder holds the work of another timeline.
    pub rewound: bool,
}

impl Piece {
    /// The piece that holds `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|binary| Self::Base64(STANDARD.encode(binary.as_bytes())), Self::Text)
    }

    /// Its bytes, unless it is malformed.
    pub fn into_bytes(self) -> Option<Vec<u8>> {
        match self {
            Self::Text(text) => Some(text.into_bytes()),
            Self::Base64(text) => STANDARD.decode(text).ok(),
        }
    }
}

impl Node {
    /// It in a line, which is equal only for equal nodes, wherever their pieces are stored.
    pub fn outline(&self) -> String {
        match self {
            Self::Folder { mode } => format!("folder, mode {mode:o}"),
            Self::Link { target } => format!("link to {target}"),
            Self::File { mode, size, pieces } => {
                let content = Digest::of(&pieces.iter().flat_map(|(digest, _)| digest.0).collect::<Vec<_>>());
                format!("{size} bytes, mode {mode:o}, content {}", &content.to_string()[..32])
            }
        }
    }
}

impl Manifest {
    /// Refuses one that would reach outside the folder into which it is restored: each path must be a plain name in
    /// that folder, or in one that the manifest itself makes, and so never behind a link.
    pub fn check(&self) -> Result<()> {
        let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('\0');
        let is_inside = |path: &str| match path.rsplit_once('/') {
            Some((folder, name)) => is_name(name) && matches!(self.files.get(folder), Some(Node::Folder { .. })),
            None => is_name(path),
        };
        match self.files.keys().find(|path| !is_inside(path)) {
            Some(path) => Err(Error::Invalid(format!("the snapshot's path {path:.200?} is not inside its folder"))),
            None => Ok(()),
        }
    }
}
