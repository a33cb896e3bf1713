//! Chains and transactions. An attempt runs as a task of ours, and has Python answer its questions one at a time.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceward::operation::wire;
use onceward::{Error, Json};
use onceward_evm::sending::{Attempt, FOR_EVER, Judge, UNEXPECTED};
use onceward_evm::{Address, Bytes, Chain, Depth, Key, Settings, Signer, Simulation, Transaction, Unsigned, address};
use pyo3::prelude::*;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc};
use tokio::task::AbortHandle;

use crate::call::Execution;
use crate::op::Op;
use crate::process::{Opening, Owned};
use crate::values::raise;

#[pyfunction]
pub(crate) fn checksummed(text: &str) -> PyResult<String> {
    Ok(address(text).map_err(raise)?.to_string())
}

/// Our threads, which need no store.
fn tasks() -> PyResult<Handle> {
    Ok(Opening::new().map_err(raise)?.0.clone())
}

#[pyclass(frozen)]
pub(crate) struct Node(Owned<Chain>);

#[pymethods]
impl Node {
    #[new]
    fn new(url: &str, chain_id: u64) -> PyResult<Self> {
        Ok(Self(Owned::new(Chain::new(url, chain_id).map_err(raise)?)))
    }

    /// Gives the JSON of a result, or of why there is none.
    fn read(&self, what: String, owner: &str, token: Option<&str>) -> PyResult<Op> {
        let (chain, owner) = (self.0.get().map_err(raise)?.clone(), address(owner).map_err(raise)?);
        let token = token.map(address).transpose().map_err(raise)?;
        Ok(Op::new(&tasks()?, async move {
            let found = match token {
                Some(token) => chain.token_balance(token, owner).await.map(|balance| json!(balance)),
                None if what == "balance" => chain.balance(owner).await.map(|balance| json!(balance)),
                None => chain.pending(owner).await.map(|nonces| json!(nonces)),
            };
            Ok(json!(found.map_err(|why| why.to_string())).to_string())
        }))
    }
}

#[pyclass(frozen)]
pub(crate) struct Account {
    address: Address,
    key: Option<Key>,
    settings: Settings,
}

#[pymethods]
impl Account {
    /// `spans` are `bump_after`, `timeout` and `poll`. No `confirmations` means finality.
    #[new]
    fn new(
        key: Option<&str>,
        at: Option<&str>,
        confirmations: Option<u64>,
        cap: Option<u128>,
        spans: [Option<u64>; 3],
    ) -> PyResult<Self> {
        let (key, at) = (key.map(Key::parse).transpose().map_err(raise)?, at.map(address).transpose().map_err(raise)?);
        let address = key.as_ref().map(Key::address).or(at).filter(|address| at.is_none_or(|at| at == *address));
        let address = address.ok_or_else(|| raise(Error::Invalid("the key is not that of the address".to_owned())))?;
        let mut settings = Settings::default();
        (settings.depth, settings.max_fee_per_gas) =
            (confirmations.map_or(Depth::Finalized, Depth::Confirmations), cap);
        for (setting, ms) in
            [&mut settings.bump_after, &mut settings.timeout, &mut settings.poll].into_iter().zip(spans)
        {
            *setting = ms.map_or(*setting, Duration::from_millis);
        }
        Ok(Self { address, key, settings })
    }

    #[getter]
    fn address(&self) -> String {
        self.address.to_string()
    }

    /// The `keyed` and `timeout` of its effects, in seconds.
    #[getter]
    fn terms(&self) -> (f64, f64) {
        (FOR_EVER.as_secs_f64(), self.settings.effect_timeout().as_secs_f64())
    }

    /// A transaction in the form in which every SDK records it.
    fn recorded(&self, transaction: &str) -> PyResult<String> {
        let transaction: Transaction = wire::parse(transaction).map_err(raise)?;
        transaction.check().map(|()| json!(transaction).to_string()).map_err(raise)
    }

    fn send(&self, node: &Node, execution: &Execution, intent: String, transaction: &str) -> PyResult<Sending> {
        let (chain, execution) = (node.0.get().map_err(raise)?.clone(), execution.0.get().map_err(raise)?.clone());
        let (transaction, settings) = (wire::parse(transaction).map_err(raise)?, self.settings.clone());
        let ((asking, questions), (answering, answers)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let python = Interpreter { address: self.address, key: self.key.clone(), asking, answers: Mutex::new(answers) };
        let tasks = tasks()?;
        let task = tasks.spawn(async move {
            let (execution, intent, transaction, chain, settings) =
                (&execution, &*intent, &transaction, &chain, &settings);
            let attempt = Attempt { execution, intent, transaction, chain, settings, signer: &python, judge: &python };
            python.asking.send(json!(attempt.run().await)).ok();
        });
        Ok(Sending { questions: Arc::new(Mutex::new(questions)), answering, task: task.abort_handle(), tasks })
    }
}

/// A signature, or why there is none; or for a simulation, any objection.
type Answer = Result<Option<Vec<u8>>, String>;

struct Interpreter {
    address: Address,
    key: Option<Key>,
    asking: mpsc::UnboundedSender<Json>,
    answers: Mutex<mpsc::UnboundedReceiver<Answer>>,
}

impl Interpreter {
    async fn ask(&self, question: Json) -> Answer {
        self.asking.send(question).ok();
        self.answers.lock().await.recv().await.unwrap_or_else(|| Err(Error::Stopped.to_string()))
    }
}

#[async_trait]
impl Signer for Interpreter {
    fn address(&self) -> Address {
        self.address
    }

    async fn sign(&self, it: &Unsigned) -> Result<Vec<u8>, String> {
        if let Some(key) = &self.key {
            return key.sign(it).await;
        }
        let hex = |number: u128| format!("{number:#x}");
        let fields = json!({
            "chainId": it.chain_id, "nonce": it.nonce, "to": it.to.to_string(), "value": it.value, "data": it.data, "gas": it.gas,
            "maxFeePerGas": hex(it.max_fee_per_gas), "maxPriorityFeePerGas": hex(it.max_priority_fee_per_gas),
        });
        self.ask(json!({"sign": {"hash": Bytes::from(it.hash()), "fields": fields}}))
            .await
            .map(Option::unwrap_or_default)
    }
}

#[async_trait]
impl Judge for Interpreter {
    async fn objection(&self, simulation: &Simulation) -> Option<String> {
        let why = self.ask(json!({"judge": simulation})).await.err()?;
        Some(if why.is_empty() { UNEXPECTED.to_owned() } else { format!("{UNEXPECTED}: {why}") })
    }
}

/// An attempt.
#[pyclass(frozen)]
pub(crate) struct Sending {
    questions: Arc<Mutex<mpsc::UnboundedReceiver<Json>>>,
    answering: mpsc::UnboundedSender<Answer>,
    task: AbortHandle,
    tasks: Handle,
}

#[pymethods]
impl Sending {
    /// Gives the JSON of its next question, or of how it has ended.
    fn next(&self) -> Op {
        let questions = Arc::clone(&self.questions);
        Op::new(&self.tasks, async move { Ok(questions.lock().await.recv().await.ok_or(Error::Stopped)?.to_string()) })
    }

    fn agree(&self, signature: Option<Vec<u8>>) {
        self.answering.send(Ok(signature)).ok();
    }

    fn decline(&self, why: String) {
        self.answering.send(Err(why)).ok();
    }

    fn close(&self) {
        self.task.abort();
    }
}
