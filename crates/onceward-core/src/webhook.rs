//! Webhooks. Each name has a journal. Its signing secret is derived, and is not in it. Nor is its URL's path, which is
//! often a token.

use crate::notice::Notice;
use crate::{Digest, Entry, Error, Event, Fold, Result, Seq};

/// The types of event that can carry links.
const LINKED: [&str; 2] = ["run.question", "run.reminder"];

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
    /// Who is accountable for that entry, and so for what is answered by its links.
    pub owner: String,
    /// The address at which people reach a server, if it asks for links.
    pub links: Option<String>,
}

impl Webhook {
    /// The entry that adds it.
    pub fn add(
        &self,
        name: &str,
        url: &str,
        whole: Option<Digest>,
        types: &[String],
        links: Option<&str>,
    ) -> Result<Event> {
        if let Some(unknown) = types.iter().find(|kind| !Notice::KINDS.contains(&kind.as_str())) {
            return Err(Error::field("/types", format!("{unknown:.64} is not one of {}", Notice::KINDS.join(", "))));
        }
        if links.is_some() && !types.is_empty() && !types.iter().any(|kind| LINKED.contains(&kind.as_str())) {
            let why = format!("only {} have links, and the webhook wants neither", LINKED.join(" and "));
            return Err(Error::field("/links", why));
        }
        let links = links.map(str::to_owned);
        match self.url {
            Some(_) => {
                Err(Error::Conflict(format!("there is already a webhook {name}; remove it, or choose another name")))
            }
            None => Ok(Event::WebhookAdded { url: url.to_owned(), types: types.to_vec(), whole, links }),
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

    /// The address that the links in `notice` lead to, if it is to have any.
    pub fn links_for(&self, notice: &Notice) -> Option<&str> {
        self.links.as_deref().filter(|_| LINKED.contains(&notice.kind.as_str()))
    }
}

impl Fold for Webhook {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match &entry.event {
            Event::WebhookAdded { url, types, whole, links } => {
                *self = Self {
                    url: Some(url.clone()),
                    whole: *whole,
                    types: types.clone(),
                    added: entry.seq,
                    owner: entry.principal.clone(),
                    links: links.clone(),
                }
            }
            Event::WebhookRemoved {} => self.url = None,
            _ => return Err("it cannot happen to a webhook"),
        }
        Ok(())
    }
}
