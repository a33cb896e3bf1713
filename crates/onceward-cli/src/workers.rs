//! `onceward workers`

use onceward::Client;
use onceward::operation::{ListWorkers, WorkerView};
use serde_json::json;

use crate::output::{Done, Output};

pub(crate) async fn run(client: &Client, out: Output) -> Done {
    let workers = client.execute(ListWorkers {}).await?;
    if out.json || workers.is_empty() {
        return out.report(json!({"workers": workers}), "There are no workers.");
    }
    let row = |WorkerView { name, since, takes, .. }| {
        let takes: Vec<_> = takes.iter().map(|it| format!("{} ({})", it.agent, it.queue)).collect();
        [name, since.to_string(), takes.join(", ")]
    };
    out.table([["NAME", "SINCE", "AGENTS (QUEUES)"].map(String::from)].into_iter().chain(workers.into_iter().map(row)))
}
