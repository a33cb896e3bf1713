//! Webhooks, as Standard Webhooks describes them.
//!
//! Each has a mark, which says how far it has come through the events. A server moves the mark's time on before it
//! sends, which keeps other servers away, and moves its cursor afterwards. So events go in order, and at least once.
//!
//! Many receivers take a URL's path for a password, and the ledger is for ever and goes to auditors. So the URL is kept
//! in a mark of its own. The journal has its origin, and a keyed hash that stops anybody from changing the mark.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use onceward_core::webhook::Webhook;
use onceward_core::{Digest, Error, JournalId, Json, Millis, Result, Seq, Timestamp, check_slug};
use onceward_protocol::{AddWebhook, EventView, Events, ListWebhooks, RemoveWebhook, WebhookView};
use reqwest::{StatusCode, Url, redirect};
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::journal::Journal;
use crate::random;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_PAUSE: Millis = Millis(3_600_000);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
const MAX_URL_BYTES: usize = 2_048;
/// An event that is refused for what it is, this many times, is passed over. That takes about an hour, as a
/// receiver that has yet to be given its secret may answer in the same way.
const MAX_REFUSALS: u32 = 13;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Mark {
    cursor: u64,
    /// Nothing is to be sent before this.
    due: Timestamp,
    failures: u32,
    /// How many of those were refusals of the event itself.
    refusals: u32,
    error: Option<String>,
    /// The latest event that was passed over.
    lost: Option<String>,
    /// Whether the receiver has answered 410 Gone, after which nothing more is sent to it.
    #[serde(default)]
    gone: bool,
    token: u64,
}

impl Mark {
    fn past(&self, cursor: u64) -> Self {
        Self { cursor, lost: self.lost.clone(), ..Self::default() }
    }
}

fn url_mark(whole: Digest) -> String {
    format!("url/{whole}")
}

fn web_address(text: &str) -> Option<Url> {
    let is_sound =
        |it: &Url| ["http", "https"].contains(&it.scheme()) && it.username().is_empty() && it.password().is_none();
    Url::parse(text).ok().filter(|it| is_sound(it) && text.len() <= MAX_URL_BYTES)
}

/// The address at which people reach a server, without a slash at its end.
fn base_of_links(text: &str) -> Result<String> {
    let url = web_address(text).filter(|it| it.query().is_none() && it.fragment().is_none());
    let why = "it must be the address at which people reach the server, such as https://onceward.example, with no \
               query or password";
    Ok(url.ok_or_else(|| Error::field("/links", why))?.as_str().trim_end_matches('/').to_owned())
}

impl Engine {
    pub(crate) async fn add_webhook(&self, AddWebhook { name, url, types, links }: AddWebhook) -> Result<WebhookView> {
        check_slug("/name", &name)?;
        let links = links.as_deref().map(base_of_links).transpose()?;
        let url = web_address(&url).ok_or_else(|| {
            Error::field("/url", "it must be an http or https URL of up to 2048 bytes, with no password")
        })?;
        loop {
            let mut journal = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?;
            let (origin, whole) =
                (url.origin().ascii_serialization(), self.url_hash(&name, journal.tip.next, url.as_str()));
            let types = types.as_deref().unwrap_or_default();
            let added = journal.state.add(&name, &format!("{origin}/***"), Some(whole), types, links.as_deref())?;
            // Dying after this leaves a mark that no entry names.
            self.store.set_mark(&url_mark(whole), None, url.as_str()).await?;
            let (was, cursor) = (self.mark(&name).await?.0, self.store.notices(0, 0).await?.1);
            if self.move_mark(&name, was.as_deref(), Mark { cursor, ..Mark::default() }).await?.is_none() {
                continue;
            }
            let (writes, view) =
                (journal.write(self, [added.into()])?, self.webhook_view(&name, &journal.state).await?);
            // The secret is not stored with the reply.
            if self.append(writes, self.idempotency_record_of(JournalId::webhook(&name), &view)?).await? {
                let secret = format!("whsec_{}", STANDARD.encode(self.secret(&name, &journal.state)));
                return Ok(WebhookView { secret: Some(secret), ..view });
            }
        }
    }

    pub(crate) async fn remove_webhook(&self, RemoveWebhook { name }: RemoveWebhook) -> Result<()> {
        loop {
            let mut journal = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?;
            let writes = journal.write(self, [journal.state.remove(&name)?.into()])?;
            if self.append(writes, self.idempotency_record_of(JournalId::webhook(&name), &())?).await? {
                let Some(mark) = journal.state.whole.map(url_mark) else { return Ok(()) };
                return self.store.set_mark(&mark, self.store.mark(&mark).await?.as_deref(), "").await.map(drop);
            }
        }
    }

    fn url_hash(&self, name: &str, added: Seq, url: &str) -> Digest {
        self.key.hash_key("webhook url", &[name, &added.to_string(), url])
    }

    /// The URL to send to, unless the store has lost or changed it. An older entry has the URL itself.
    async fn whole_url(&self, name: &str, webhook: &Webhook) -> Result<Option<String>> {
        let Some(whole) = webhook.whole else { return Ok(webhook.url.clone()) };
        Ok(self.store.mark(&url_mark(whole)).await?.filter(|url| self.url_hash(name, webhook.added, url) == whole))
    }

    /// Gives a copy of the store the URLs of the webhooks, which its journals do not bring.
    pub(crate) async fn copy_webhook_urls(&self, copy: &Self) -> Result<()> {
        for WebhookView { name, .. } in self.list_webhooks(ListWebhooks {}).await? {
            let webhook = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?.state;
            if let Some((whole, url)) = webhook.whole.zip(self.whole_url(&name, &webhook).await?) {
                copy.store.set_mark(&url_mark(whole), None, &url).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn list_webhooks(&self, ListWebhooks {}: ListWebhooks) -> Result<Vec<WebhookView>> {
        let (mut views, mut after) = (Vec::new(), Some(String::new()));
        while let Some(cursor) = after {
            let names;
            (names, after) = self.names(JournalId::webhook(&cursor)).await?;
            for name in names {
                let webhook = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?.state;
                if webhook.url.is_some() {
                    views.push(self.webhook_view(&name, &webhook).await?);
                }
            }
        }
        Ok(views)
    }

    async fn webhook_view(&self, name: &str, webhook: &Webhook) -> Result<WebhookView> {
        let (Mark { cursor, error, lost, gone, .. }, last) =
            (self.mark(name).await?.1, self.store.notices(0, 0).await?.1);
        let error = match self.whole_url(name, webhook).await? {
            Some(_) => error,
            None => Some("its URL has been lost or changed in the store; remove it, and add it again".to_owned()),
        };
        let (name, url, types) = (name.to_owned(), webhook.url.clone().unwrap_or_default(), webhook.types.clone());
        let (behind, error) = (last.saturating_sub(cursor), error.or(lost));
        Ok(WebhookView { name, url, types, links: webhook.links.clone(), behind, gone, error, secret: None })
    }

    fn secret(&self, name: &str, webhook: &Webhook) -> [u8; 32] {
        self.key.hash_key("webhook", &[name, &webhook.added.to_string()]).0
    }

    async fn mark(&self, name: &str) -> Result<(Option<String>, Mark)> {
        let text = self.store.mark(&JournalId::webhook(name).0).await?;
        let mark = text.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Ok((text, mark))
    }

    /// Returns its new text, unless somebody else has moved it.
    async fn move_mark(&self, name: &str, was: Option<&str>, to: Mark) -> Result<Option<String>> {
        let text = serde_json::json!(Mark { token: u64::from_le_bytes(random::bytes()?), ..to }).to_string();
        Ok(self.store.set_mark(&JournalId::webhook(name).0, was, &text).await?.then_some(text))
    }

    /// Sends the webhook `name` the events that it is owed, until one fails or none is left.
    pub(crate) async fn deliver(&self, name: &str) -> Result<()> {
        let mut http = None;
        loop {
            let (text, mark) = self.mark(name).await?;
            let webhook = Journal::<Webhook>::load(self, JournalId::webhook(name)).await?.state;
            if webhook.url.is_none() || mark.gone || mark.due > self.clock.now() {
                return Ok(());
            }
            let Some(url) = self.whole_url(name, &webhook).await? else { return Ok(()) };
            let page = match self.events(Events { cursor: Some(mark.cursor), wait: Millis(0) }).await {
                Err(Error::NotFound(_)) => {
                    let lost =
                        Some(format!("some events after {} grew too old to be kept, and were not sent", mark.cursor));
                    self.move_mark(name, text.as_deref(), Mark { lost, ..mark.past(0) }).await?;
                    continue;
                }
                page => page?,
            };
            let Some(event) = page.events.iter().find(|event| webhook.wants(&event.notice)) else {
                match page.cursor == mark.cursor {
                    true => return Ok(()),
                    false => self.move_mark(name, text.as_deref(), mark.past(page.cursor)).await?,
                };
                continue;
            };
            let links = self.links(name, &webhook, &event.notice).await?;
            let taken = Mark { due: self.clock.now() + (TIMEOUT + TIMEOUT / 3).into(), ..mark.clone() };
            let Some(text) = self.move_mark(name, text.as_deref(), taken).await? else { return Ok(()) };
            let (failures, done) = (mark.failures + 1, mark.past(event.cursor));
            let reply = self.post(&mut http, &url, &self.secret(name, &webhook), event, links).await;
            let asked = reply.as_ref().ok().and_then(|it| crate::http::retry_after(it.headers(), MAX_RETRY_AFTER));
            let reply = reply.map(|reply| reply.status());
            let refusals =
                mark.refusals + u32::from(reply.as_ref().is_ok_and(|it| [400, 413, 422].contains(&it.as_u16())));
            let next = match reply {
                Ok(status) if status.is_success() => done,
                Ok(StatusCode::GONE) => {
                    let error = format!(
                        "it answered 410 Gone, so nothing more is sent to it; remove it, and add it again if it is \
                         still wanted. `onceward events --cursor {}` prints what it has missed",
                        mark.cursor
                    );
                    Mark { gone: true, error: Some(error), ..mark }
                }
                Ok(status) if refusals >= MAX_REFUSALS => Mark {
                    lost: Some(format!("event {} was refused with {status}, and passed over", event.cursor)),
                    ..done
                },
                failed => {
                    let pause = Millis(500 << failures.min(16)).min(MAX_PAUSE).max(asked.unwrap_or_default().into());
                    let error = failed
                        .map_or_else(|error| crate::http::cause(&error.without_url()), |status| status.to_string());
                    let error = match asked {
                        Some(asked) => format!("{error}, and it asked for a pause of {} s", asked.as_secs()),
                        None => error,
                    };
                    Mark { due: self.clock.now() + pause, failures, refusals, error: Some(error), ..mark }
                }
            };
            self.move_mark(name, Some(&text), next).await?;
        }
    }

    async fn post(
        &self,
        http: &mut Option<reqwest::Client>,
        url: &str,
        secret: &[u8; 32],
        event: &EventView,
        links: Option<Vec<Json>>,
    ) -> reqwest::Result<reqwest::Response> {
        let http = match http {
            Some(http) => http,
            None => {
                let builder = reqwest::Client::builder().redirect(redirect::Policy::none()).timeout(TIMEOUT);
                http.insert(Url::parse(url).iter().fold(builder, crate::http::suited).build()?)
            }
        };
        let mut body = serde_json::json!(event.notice);
        // The number alone would come round again in a store that has been copied. Links are left out of the id, as
        // each attempt has new ones.
        let id = format!("evt_{}_{:.16}", event.cursor, self.key.hash_key("event", &[&body.to_string()]).to_string());
        if let Some(links) = links {
            body["data"]["links"] = links.into();
        }
        let body = body.to_string();
        let time = (self.clock.now().0 / 1_000).to_string();
        let signature = Hmac::<sha2::Sha256>::new_from_slice(secret)
            .map(|mac| mac.chain_update(format!("{id}.{time}.{body}")).finalize());
        let signature = signature.map(|it| STANDARD.encode(it.into_bytes())).unwrap_or_default();
        let request = http.post(url).header("content-type", "application/json").header("webhook-id", id);
        let request = request.header("webhook-timestamp", time).header("webhook-signature", format!("v1,{signature}"));
        request.body(body).send().await
    }
}
