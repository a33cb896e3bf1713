//! Making and ending API keys, and telling who bears one.

use std::collections::HashMap;

use onceward_core::access::Role;
use onceward_core::api_key::{self, ApiKey};
use onceward_core::{Draft, Error, JournalId, Result, Seq, Time, check_slug};
use onceward_protocol::{CreateKey, KeyPage, KeyView, ListKeys, ReplaceKey, RevokeKey};
use parking_lot::Mutex;

use super::tokens::TOKEN;
use crate::Engine;
use crate::journal::Journal;
use crate::random;

const PAGE: usize = 100;
/// A key has at most a few hundred bytes, so this bounds the cache of them to some megabytes.
const MAX_KNOWN: usize = 20_000;

/// The keys that have been loaded, each with the length that its journal had then.
pub(crate) type Known = Mutex<HashMap<String, (Seq, ApiKey)>>;

fn refusal() -> Error {
    Error::Unauthorized("the API key is unknown, or has been replaced or revoked".to_owned())
}

fn view(name: &str, key: &ApiKey) -> KeyView {
    let (role, owner) = key.grant.clone().unwrap_or_default();
    KeyView { name: name.to_owned(), role, owner, issued: Time(key.issued), revoked: !key.is_live(), key: None }
}

impl Engine {
    /// The engine as the bearer of `token` has it. That is an API key, or a token for one run.
    pub(crate) async fn authenticate(&self, token: &str) -> Result<Self> {
        if token.starts_with(TOKEN.prefix) {
            return self.admit_token(token).await;
        }
        let (len, key) = self.api_key_and_len(api_key::name_in(token).unwrap_or_default()).await?;
        self.admit(token, len, &key).ok_or_else(refusal)
    }

    /// The same without asking the store, if the key was good when it was last loaded. That will do only for the
    /// operations of readers, as they [check it](Self::check_key_is_unchanged) before they tell anything.
    pub(crate) fn recognize(&self, token: &str) -> Option<Self> {
        let (len, key) = self.known_keys.lock().get(api_key::name_in(token)?).cloned()?;
        self.admit(token, len, &key)
    }

    fn admit(&self, token: &str, len: Seq, key: &ApiKey) -> Option<Self> {
        Some(Self { caller: key.admit(token)?, is_remote: true, bearer: Some(len), ..self.clone() })
    }

    /// Refuses the caller if the journal of its key now has another length, since any later entry ends a key.
    pub(crate) fn check_key_is_unchanged(&self, len: Option<u64>) -> Result<()> {
        if self.bearer == len.map(Seq) {
            return Ok(());
        }
        self.known_keys.lock().remove(&self.caller.name);
        Err(refusal())
    }

    pub(crate) async fn api_key(&self, name: &str) -> Result<ApiKey> {
        self.api_key_and_len(name).await.map(|(_, key)| key)
    }

    /// The store is asked every time, so that a revocation holds at once in every process.
    pub(super) async fn api_key_and_len(&self, name: &str) -> Result<(Seq, ApiKey)> {
        let id = JournalId::api_key(name);
        let Some(head) = self.store.head(&id).await? else { return Ok(Default::default()) };
        if let Some(known) = self.known_keys.lock().get(name).filter(|(len, _)| *len == head.len) {
            return Ok(known.clone());
        }
        let Journal { state, tip, .. } = Journal::<ApiKey>::load(self, id).await?;
        let mut known = self.known_keys.lock();
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.insert(name.to_owned(), (tip.next, state.clone()));
        Ok((tip.next, state))
    }

    pub(crate) async fn create_key(&self, CreateKey { name, role, owner }: CreateKey) -> Result<KeyView> {
        check_slug("/name", &name)?;
        // In a store's own process every caller's owner is "local", which names nobody.
        let owner =
            owner.unwrap_or_else(|| if self.is_remote { &self.caller.owner } else { &self.caller.name }.clone());
        self.limits.check_name("owner", &owner).map_err(|why| Error::field("/owner", why))?;
        let (token, role) = (api_key::token(&name, random::bytes()?), role.unwrap_or(Role::Agent));
        if !self.is_remote && name == self.caller.name && role != Role::Operator {
            let why = format!(
                "{name} is your own name in this store, so the key would have your runs and records; choose another"
            );
            return Err(Error::field("/name", why));
        }
        let made = self.change_key(&name, |key| key.create(&name, role, &owner, &token).map(Some)).await?;
        Ok(KeyView { key: Some(token), ..made })
    }

    pub(crate) async fn replace_key(&self, ReplaceKey { name }: ReplaceKey) -> Result<KeyView> {
        let token = api_key::token(&name, random::bytes()?);
        let replaced = self.change_key(&name, |key| key.replace(&name, &token).map(Some)).await?;
        Ok(KeyView { key: Some(token), ..replaced })
    }

    pub(crate) async fn revoke_key(&self, RevokeKey { name }: RevokeKey) -> Result<KeyView> {
        self.change_key(&name, |key| key.revoke(&name)).await
    }

    /// The view has no key in it, as it may be stored.
    async fn change_key(
        &self,
        name: &str,
        decide: impl Fn(&ApiKey) -> Result<Option<Draft>> + Sync,
    ) -> Result<KeyView> {
        loop {
            let mut journal = Journal::<ApiKey>::load(self, JournalId::api_key(name)).await?;
            let writes = journal.write(self, decide(&journal.state)?)?;
            let view = view(name, &journal.state);
            if self.append(writes, self.idempotency_record_of(JournalId::api_key(name), &view)?).await? {
                return Ok(view);
            }
        }
    }

    pub(crate) async fn list_keys(&self, ListKeys { cursor }: ListKeys) -> Result<KeyPage> {
        let (names, next_cursor) = self.names(JournalId::api_key(&cursor.unwrap_or_default())).await?;
        let mut items = Vec::with_capacity(names.len());
        for name in names {
            items.push(view(&name, &self.api_key(&name).await?));
        }
        Ok(KeyPage { items, next_cursor })
    }

    /// A page of the names of the journals that follow `after` and are of its kind, and where the next page begins.
    pub(crate) async fn names(&self, after: JournalId) -> Result<(Vec<String>, Option<String>)> {
        let journals = self.store.journals(Some(&after), PAGE + 1).await?;
        let alike = journals.iter().map(JournalId::parts).take_while(|(kind, _)| *kind == after.parts().0);
        let mut names: Vec<_> = alike.map(|(_, name)| name.to_owned()).collect();
        let more = names.len() > PAGE;
        names.truncate(PAGE);
        let cursor = names.last().filter(|_| more).cloned();
        Ok((names, cursor))
    }
}
