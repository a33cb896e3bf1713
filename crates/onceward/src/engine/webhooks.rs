//! Webhooks, as Standard Webhooks describes them.
//!
//! Each has a mark, which says how far it has come through the events. A server moves the mark's time on before it
//! sends, which keeps other servers away, and moves its cursor afterwards. So events go in order, and at least once.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use onceward_core::webhook::Webhook;
use onceward_core::{Error, JournalId, Millis, Result, Timestamp, check_slug};
use reqwest::{Url, redirect};
use serde::{Deserialize, Serialize};

use super::Engine;
use super::journal::Journal;
use crate::operation::{AddWebhook, EventView, Events, ListWebhooks, RemoveWebhook, WebhookView};
use crate::random;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_PAUSE: Millis = Millis(3_600_000);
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
    token: u64,
}

impl Mark {
    fn past(&self, cursor: u64) -> Self {
        Self { cursor, lost: self.lost.clone(), ..Self::default() }
    }
}

impl Engine {
    pub(super) async fn add_webhook(&self, AddWebhook { name, url, types }: AddWebhook) -> Result<WebhookView> {
        check_slug("/name", &name)?;
        let is_sound =
            |it: &Url| ["http", "https"].contains(&it.scheme()) && it.username().is_empty() && it.password().is_none();
        let url = Url::parse(&url).ok().filter(|it| is_sound(it) && url.len() <= MAX_URL_BYTES);
        let url = url.ok_or_else(|| {
            Error::field("/url", "it must be an http or https URL of up to 2048 bytes, with no password")
        })?;
        loop {
            let mut journal = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?;
            let added = journal.state.add(&name, url.as_str(), types.as_deref().unwrap_or_default())?;
            let (was, cursor) = (self.mark(&name).await?.0, self.store.notices(0, 0).await?.1);
            if self.move_mark(&name, was.as_deref(), Mark { cursor, ..Mark::default() }).await?.is_none() {
                continue;
            }
            let (writes, view) =
                (journal.write(self, [added.into()])?, self.webhook_view(&name, &journal.state).await?);
            // The secret is not stored with the reply.
            if self.append(writes, self.memo_of(JournalId::webhook(&name), &view)?).await? {
                let secret = format!("whsec_{}", STANDARD.encode(self.secret(&name, &journal.state)));
                return Ok(WebhookView { secret: Some(secret), ..view });
            }
        }
    }

    pub(super) async fn remove_webhook(&self, RemoveWebhook { name }: RemoveWebhook) -> Result<()> {
        loop {
            let mut journal = Journal::<Webhook>::load(self, JournalId::webhook(&name)).await?;
            let writes = journal.write(self, [journal.state.remove(&name)?.into()])?;
            if self.append(writes, self.memo_of(JournalId::webhook(&name), &())?).await? {
                return Ok(());
            }
        }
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

    async fn webhook_view(&self, name: &str, Webhook { url, types, .. }: &Webhook) -> Result<WebhookView> {
        let (Mark { cursor, error, lost, .. }, last) = (self.mark(name).await?.1, self.store.notices(0, 0).await?.1);
        let (name, url, types) = (name.to_owned(), url.clone().unwrap_or_default(), types.clone());
        Ok(WebhookView { name, url, types, behind: last.saturating_sub(cursor), error: error.or(lost), secret: None })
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
            let Some(url) = webhook.url.as_deref().filter(|_| mark.due <= self.clock.now()) else { return Ok(()) };
            let page = self.events(Events { cursor: Some(mark.cursor), wait: Millis(0) }).await?;
            let Some(event) = page.events.iter().find(|event| webhook.wants(&event.notice)) else {
                match page.cursor == mark.cursor {
                    true => return Ok(()),
                    false => self.move_mark(name, text.as_deref(), mark.past(page.cursor)).await?,
                };
                continue;
            };
            let taken = Mark { due: self.clock.now() + (TIMEOUT + TIMEOUT / 3).into(), ..mark.clone() };
            let Some(text) = self.move_mark(name, text.as_deref(), taken).await? else { return Ok(()) };
            let (failures, done) = (mark.failures + 1, mark.past(event.cursor));
            let reply = self.post(&mut http, url, &self.secret(name, &webhook), event).await;
            let refusals =
                mark.refusals + u32::from(reply.as_ref().is_ok_and(|it| [400, 413, 422].contains(&it.as_u16())));
            let next = match reply {
                Ok(status) if status.is_success() => done,
                Ok(status) if refusals >= MAX_REFUSALS => Mark {
                    lost: Some(format!("event {} was refused with {status}, and passed over", event.cursor)),
                    ..done
                },
                failed => {
                    let pause = Millis(500 << failures.min(16)).min(MAX_PAUSE);
                    let error = failed
                        .map_or_else(|error| crate::http::cause(&error.without_url()), |status| status.to_string());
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
    ) -> reqwest::Result<reqwest::StatusCode> {
        let http = match http {
            Some(http) => http,
            None => {
                let builder = reqwest::Client::builder().redirect(redirect::Policy::none()).timeout(TIMEOUT);
                http.insert(Url::parse(url).iter().fold(builder, crate::http::suited).build()?)
            }
        };
        let body = serde_json::json!(event.notice).to_string();
        // The number alone would come round again in a store that has been copied.
        let id = format!("evt_{}_{:.16}", event.cursor, self.key.hash_key("event", &[&body]).to_string());
        let time = (self.clock.now().0 / 1_000).to_string();
        let signature = Hmac::<sha2::Sha256>::new_from_slice(secret)
            .map(|mac| mac.chain_update(format!("{id}.{time}.{body}")).finalize());
        let signature = signature.map(|it| STANDARD.encode(it.into_bytes())).unwrap_or_default();
        let request = http.post(url).header("content-type", "application/json").header("webhook-id", id);
        let request = request.header("webhook-timestamp", time).header("webhook-signature", format!("v1,{signature}"));
        Ok(request.body(body).send().await?.status())
    }
}
