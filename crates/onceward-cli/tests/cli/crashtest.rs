//! `onceward crashtest`, on an agent in Rust. That agent is this binary, started again.

use std::process::Command;
use std::time::Duration;

use onceward::{Agent, Context, Json, Result, Runtime};

async fn pay(cx: Context, _: ()) -> Result<()> {
    let effect = cx.effect("pay", ()).keyed(Duration::from_secs(3_600)).backoff(Duration::ZERO);
    effect.run(|key, ()| async move { Ok(std::fs::write(format!("paid-{key}"), "")?) }).await
}

#[tokio::test]
async fn a_rust_agent_recovers_at_every_point() {
    if std::env::var_os("ONCEWARD_SCRATCH_STORE").is_some() {
        let runtime = Runtime::open("real.db").await.unwrap();
        return runtime.run("r", &Agent::new("pay", pay), ()).await.unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_onceward"))
        .args(["crashtest", "--json", "--reset", "rm -f paid-*", "--check", "test -f paid-*", "--"])
        .arg(std::env::current_exe().unwrap())
        .arg("a_rust_agent_recovers_at_every_point")
        .current_dir(&folder)
        .output()
        .unwrap();
    let report: Json = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report, serde_json::json!({"passed": true, "points": 10, "tried": 10, "findings": [], "notes": []}));
    assert!(output.status.success());
    assert!(!folder.path().join("real.db").exists());
}
