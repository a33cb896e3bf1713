//! API keys. Each name has a journal, which holds the hash of its key and never the key.

use crate::access::{Caller, Role};
use crate::{Digest, Draft, Entry, Error, Event, Fold, Result, Timestamp};

const PREFIX: &str = "owk_";

/// What the journal of one name adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiKey {
    /// Its role and its owner, once it has been created.
    pub grant: Option<(Role, String)>,
    /// When its latest key was made.
    pub issued: Timestamp,
    /// The hash of its key, unless that has been revoked.
    hash: Option<Digest>,
}

/// The key for `name` that these random bytes make. It holds the name so that it can be found without an index.
pub fn token(name: &str, random: [u8; 32]) -> String {
    format!("{PREFIX}{name}_{}", hex::encode(random))
}

/// The name that `token` claims.
pub fn name_in(token: &str) -> Option<&str> {
    token.strip_prefix(PREFIX)?.rsplit_once('_').map(|(name, _)| name)
}

impl ApiKey {
    /// Whether some key works for this name.
    pub fn is_live(&self) -> bool {
        self.hash.is_some()
    }

    /// Whether this name has had a key, and has none now.
    pub fn is_revoked(&self) -> bool {
        self.grant.is_some() && !self.is_live()
    }

    /// The caller that has the key of this `name`, if one works.
    pub fn caller(&self, name: &str) -> Option<Caller> {
        let (role, owner) = self.grant.clone().filter(|_| self.is_live())?;
        Some(Caller { name: name.to_owned(), owner, role })
    }

    /// The caller that `token` shows its bearer to be.
    pub fn admit(&self, token: &str) -> Option<Caller> {
        self.caller(name_in(token)?).filter(|_| self.hash == Some(Digest::of(token.as_bytes())))
    }

    /// The entry that creates the key. A name is never given to another role or owner.
    pub fn create(&self, name: &str, role: Role, owner: &str, token: &str) -> Result<Draft> {
        if self.grant.is_some() {
            return Err(Error::Conflict(format!("there is already a key {name}; replace it, or choose another name")));
        }
        Ok(Event::KeyCreated { role, owner: owner.to_owned(), hash: Digest::of(token.as_bytes()) }.into())
    }

    /// The entry that makes `token` the only key that works for this name, even if it had been revoked.
    pub fn replace(&self, name: &str, token: &str) -> Result<Draft> {
        self.check_exists(name).map(|()| Event::KeyReplaced { hash: Digest::of(token.as_bytes()) }.into())
    }

    /// The entry that revokes the key, unless it is revoked.
    pub fn revoke(&self, name: &str) -> Result<Option<Draft>> {
        self.check_exists(name).map(|()| self.is_live().then(|| Event::KeyRevoked {}.into()))
    }

    fn check_exists(&self, name: &str) -> Result<()> {
        let missing = || Error::NotFound(format!("there is no key {name:?}; `onceward keys ls` lists them"));
        self.grant.as_ref().map(drop).ok_or_else(missing)
    }
}

impl Fold for ApiKey {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match (&entry.event, &self.grant) {
            (Event::KeyCreated { role, owner, hash }, None) => {
                *self = Self { grant: Some((*role, owner.clone())), issued: entry.time, hash: Some(*hash) };
            }
            (Event::KeyReplaced { hash }, Some(_)) => (self.hash, self.issued) = (Some(*hash), entry.time),
            (Event::KeyRevoked {}, Some(_)) => self.hash = None,
            _ => return Err("it cannot happen to an API key"),
        }
        Ok(())
    }
}
