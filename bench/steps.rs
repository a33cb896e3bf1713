//! `bench-steps STORE RUNS STEPS` makes that many runs of that many steps, 256 at a time, and prints the rate.
//! `scripts/bench` measures with it, and fills large stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use onceward::{Agent, Context, Fault, Result, Runtime};
use tokio::task::JoinSet;

const AT_ONCE: usize = 256;
const RESULT_BYTES: usize = 200;

async fn produce(_index: u64) -> Result<String, Fault> {
    Ok(std::iter::repeat_with(fastrand::alphanumeric).take(RESULT_BYTES).collect())
}

async fn counter(cx: Context, steps: u64) -> Result<usize> {
    let mut total = 0;
    for index in 0..steps {
        total += cx.step("produce", index).run(produce).await?.len();
    }
    Ok(total)
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [store, runs, steps] = args.as_slice() else { return Err("usage: bench-steps STORE RUNS STEPS".into()) };
    let (runs, steps): (u64, u64) = (runs.parse()?, steps.parse()?);
    let (runtime, next) = (Runtime::open(store).await?, Arc::new(AtomicU64::new(0)));

    let began = Instant::now();
    let one_after_another = |_| {
        let (runtime, next, agent) = (runtime.clone(), Arc::clone(&next), Agent::new("counter", counter));
        async move {
            while let number = next.fetch_add(1, Ordering::Relaxed)
                && number < runs
            {
                let total = runtime.run(&format!("run-{number}"), &agent, steps).await?;
                assert_eq!(total, steps as usize * RESULT_BYTES);
            }
            Ok(())
        }
    };
    (0..AT_ONCE).map(one_after_another).collect::<JoinSet<_>>().join_all().await.into_iter().collect::<Result<()>>()?;
    println!("{}", serde_json::json!({"steps/s": (runs * steps) as f64 / began.elapsed().as_secs_f64()}));
    runtime.close().await;
    Ok(())
}
