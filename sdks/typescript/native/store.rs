//! An open store.

use std::time::Duration;

use napi::{Env, Result};
use napi_derive::napi;
use onceward::driver::{self, WorkerSpec};
use onceward::operation::{Diff, Start, wire};
use onceward::{Client, Error, Options, Value};
use onceward_core::RunId;
use serde_json::json;

use crate::conversation::Conversation;
use crate::driver::Driver;
use crate::history::{Named, outlined};
use crate::memory::Memory;
use crate::op::{Abort, Op, spawn};
use crate::values::{Outcome, Task, raise, text, value};
use crate::worker::{Runner, Worker, assignment};

#[napi(object)]
pub struct Settings {
    pub store: Option<String>,
    pub lease: Option<i64>,
    pub grace: Option<i64>,
    pub api_key: Option<String>,
    pub script: Option<String>,
}

#[napi(object)]
pub struct WorkerSettings {
    pub takes: Vec<(String, Option<String>)>,
    pub name: Option<String>,
    pub concurrency: Option<u32>,
    pub drain: Option<i64>,
}

fn span(ms: i64) -> Duration {
    Duration::from_millis(ms as u64)
}

#[napi]
pub fn open(env: &Env, settings: Settings) -> Result<Op<'_, Store>> {
    // Here, as JavaScript may change the environment while another thread reads it.
    let mut options = Options::new(settings.store.as_deref()).map_err(raise)?;
    options.lease = settings.lease.map_or(options.lease, span);
    options.grace = settings.grace.map_or(options.grace, span);
    options.api_key = settings.api_key.map(Into::into).or(options.api_key);
    options.script = settings.script.map(Into::into);
    spawn(env, async move { Client::open(options).await.map(Store) })
}

#[napi]
pub struct Store(Client);

impl Store {
    fn about(&self, run: &str) -> Result<(Client, RunId)> {
        Ok((self.0.clone(), self.0.run_id(run).map_err(raise)?))
    }
}

#[napi]
impl Store {
    #[napi]
    pub fn wind_up<'e>(&self, env: &'e Env, closes: bool) -> Result<Op<'e, ()>> {
        let client = self.0.clone();
        spawn(env, async move {
            client.wind_up().await;
            if closes {
                tokio::task::spawn_blocking(move || client.close()).await.map_err(|_| Error::Stopped)?;
            }
            Ok(())
        })
    }

    #[napi]
    pub fn limits(&self) -> String {
        json!(self.0.options().limits).to_string()
    }

    /// Refuses text that is past the store's limits.
    #[napi]
    pub fn check(&self, text: String, named: Named<'_>) -> Result<()> {
        outlined(text, named, &self.0.options().limits).map(drop)
    }

    #[napi]
    pub fn plain(&self, text: String) -> Result<String> {
        Ok(value(text)?.plain().map_err(raise)?.to_string())
    }

    #[napi]
    pub fn send<'e>(&self, env: &'e Env, name: String, body: String) -> Result<Op<'e, String>> {
        let client = self.0.clone();
        spawn(env, async move { client.send(wire::named(&name, &body)?).await?.plain() })
    }

    #[napi]
    pub fn send_tagged<'e>(&self, env: &'e Env, name: String, body: String) -> Result<Op<'e, String>> {
        let client = self.0.clone();
        spawn(env, async move { wire::body(&client.send(wire::named(&name, &body)?).await?) })
    }

    #[napi]
    pub fn runner(&self, run: String, task: Task) -> Result<Runner> {
        let (client, run) = self.about(&run)?;
        Ok(driver::Runner::new(&client, Start::of(run, task.read()?), true).into())
    }

    #[napi]
    pub fn conversation(&self, run: String) -> Result<Conversation> {
        self.about(&run).map(|(client, run)| Conversation(client, run))
    }

    #[napi]
    pub fn memory(&self, run: Option<String>) -> Result<Memory> {
        Ok(Memory(self.0.clone(), run.map(|run| self.0.run_id(&run)).transpose().map_err(raise)?))
    }

    #[napi]
    pub fn check_replay<'e>(&self, env: &'e Env, run: String, agent: String) -> Result<Op<'e, Driver>> {
        let (client, run) = self.about(&run)?;
        spawn(env, async move { driver::Driver::check_replay(&client, &run, &agent).await.map(Driver::from) })
    }

    #[napi]
    pub fn worker<'e>(&self, env: &'e Env, settings: WorkerSettings) -> Result<Op<'e, Worker>> {
        let (client, mut spec) = (self.0.clone(), WorkerSpec::default());
        spec.takes = settings.takes.into_iter().map(|(agent, queue)| assignment(agent, queue)).collect();
        spec.name = settings.name.unwrap_or(spec.name);
        spec.concurrency = settings.concurrency.map_or(spec.concurrency, |it| it as usize);
        spec.drain = settings.drain.map_or(spec.drain, span);
        spawn(env, async move { driver::Worker::start(&client, spec).await.map(Worker::from) })
    }

    #[napi]
    pub fn chunks<'e>(
        &self,
        env: &'e Env,
        run: String,
        cursor: i64,
        follow: bool,
        abort: &Abort,
    ) -> Result<Op<'e, String>> {
        let (client, run) = self.about(&run)?;
        let chunks = async move {
            let chunks = client.chunks(&run, cursor as u64, follow).await?;
            serde_json::to_string(&chunks).map_err(Error::internal)
        };
        spawn(env, abort.guard(chunks))
    }

    #[napi]
    pub fn events<'e>(&self, env: &'e Env, cursor: Option<i64>, abort: &Abort) -> Result<Op<'e, String>> {
        let (client, cursor) = (self.0.clone(), cursor.map(|it| it as u64));
        spawn(env, abort.guard(async move { Ok(json!(client.events(cursor).await?).to_string()) }))
    }

    #[napi]
    pub fn outcome<'e>(&self, env: &'e Env, run: String, abort: &Abort) -> Result<Op<'e, Outcome>> {
        let (client, run) = self.about(&run)?;
        let outcome = async move {
            client
                .outcome(&run, None)
                .await?
                .map(Outcome::from)
                .ok_or_else(|| Error::internal("a wait with no timeout ended without an outcome"))
        };
        spawn(env, abort.guard(outcome))
    }

    #[napi]
    pub fn list<'e>(&self, env: &'e Env, status: Option<String>, limit: u32) -> Result<Op<'e, String>> {
        let (client, status) = (self.0.clone(), status.as_deref().map(str::parse).transpose().map_err(raise)?);
        spawn(env, async move { Ok(json!(client.list(status, limit as usize).await?).to_string()) })
    }

    /// `sides` is the JSON of two runs, each with a moment.
    #[napi]
    pub fn diff<'e>(&self, env: &'e Env, sides: String) -> Result<Op<'e, String>> {
        let client = self.0.clone();
        spawn(env, async move {
            let ((run, at), (other, to)) = wire::parse(&sides)?;
            Ok(json!(client.execute(Diff { run, at, other, to }).await?).to_string())
        })
    }

    /// The tagged text of plain JSON.
    #[napi]
    pub fn tagged(&self, json: String) -> Result<String> {
        let value = wire::parse(&json).and_then(|json| Value::from_plain(json, &self.0.options().limits));
        Ok(text(&value.map_err(raise)?))
    }
}
