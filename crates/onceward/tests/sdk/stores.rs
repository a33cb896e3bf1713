//! Stores that are lost, or have gone back in time.

use std::fs;
use std::future::ready;
use std::path::Path;

use onceward::{Agent, Context, Error, Options, Result, Runtime, WaitKind, host};
use tempfile::TempDir;

use crate::runs::World;

async fn refund(store: &Path, order: &str, world: &World) -> Result<()> {
    let agent = Agent::new("refund", |cx: Context, order: String| {
        let world = world.clone();
        async move { cx.effect("pay", order).run(move |_, order| ready(Ok(world.note(order)))).await.map(drop) }
    });
    Runtime::with(Options::new(store.to_str())?).await?.run(order, &agent, order.to_owned()).await
}

#[tokio::test]
async fn a_store_that_is_older_or_gone_repeats_no_effect_until_somebody_starts_afresh() {
    let (folder, world) = (TempDir::new().unwrap(), World::default());
    let (store, older) = (folder.path().join("ledger.db"), folder.path().join("older.db"));
    let closed = async || {
        while folder.path().join("ledger.db-wal").exists() {
            tokio::task::yield_now().await;
        }
    };
    refund(&store, "first", &world).await.unwrap();
    closed().await;
    fs::copy(&store, &older).unwrap();
    refund(&store, "second", &world).await.unwrap();
    closed().await;

    fs::rename(&older, &store).unwrap();
    let held = refund(&store, "second", &world).await;
    assert!(matches!(held, Err(Error::Waiting { waits, .. }) if waits[0].kind == WaitKind::Held));
    closed().await;
    fs::remove_file(&store).unwrap();
    assert_eq!(refund(&store, "second", &world).await.unwrap_err().code(), "store_lost");

    host::start_afresh(&Options::new(store.to_str()).unwrap()).await.unwrap();
    refund(&store, "third", &world).await.unwrap();
    assert_eq!(world.events(), ["first", "second", "third"]);
}
