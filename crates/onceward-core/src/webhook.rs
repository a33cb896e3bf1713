//! Webhooks. Each name has a journal. Its signing secret is derived, and is not in it. Nor is its URL's path, which is
//! often a token.

use crate::notice::Notice;
use crate::{Digest, Entry, Error, Event, Fold, Result, Seq};

/// What the journal of one name adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Webhook {
    /// Where events go, as people are shown that, unless it has been removed.
    pub url: Option<String>,
    /// The keyed hash of the whole URL, if part of it is masked.
    pub whole: Option<Digest>,
    /// The types that it wants, or none for all.
    pub types: Vec<String>,
    /// The entry that added it. Its secret follows from this.
    pub added: Seq,
}

impl Webhook {
    /// The entry that adds it.
    pub fn add(&self, name: &str, url: &str, whole: Option<Digest>, types: &[String]) -> Result<Event> {
        if let Some(unknown) = types.iter().find(|kind| !Notice::KINDS.contains(&kind.as_str())) {
            return Err(Error::field("/types", format!("{unknown:.64} is not one of {}", Notice::KINDS.join(", "))));
        }
        match self.url {
            Some(_) => {
                Err(Error::Conflict(format!("there is already a webhook {name}; remove it, or choose another name")))
            }
            None => Ok(Event::WebhookAdded { url: url.to_owned(), types: types.to_vec(), whole }),
        }
    }

    /// The entry that removes it.
    pub fn remove(&self, name: &str) -> Result<Event> {
        let missing = || Error::NotFound(format!("there is no webhook {name:.64}; `onceward webhooks` lists them"));
        self.url.as_ref().map(|_| Event::WebhookRemoved {}).ok_or_else(missing)
    }

    /// Whether it is to be sent `notice`.
    pub fn wants(&self, notice: &Notice) -> bool {
        self.types.is_empty() || self.types.contains(&notice.kind)
    }
}

impl Fold for Webhook {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match &entry.event {
            Event::WebhookAdded { url, types, whole } => {
                *self = Self { url: Some(url.clone()), whole: *whole, types: types.clone(), added: entry.seq }
            }
            Event::WebhookRemoved {} => self.url = None,
            _ => return Err("it cannot happen to a webhook"),
        }
        Ok(())
    }
}
