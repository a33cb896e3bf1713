//! Sending from a Rust agent.

use std::sync::Arc;

use alloy_primitives::{Address, Bytes, U256};
use async_trait::async_trait;
use onceward::driver::Execution;
use onceward::{Context, Fault, Result};
use serde::{Deserialize, Serialize};

use crate::sending::{Attempt, Ending, FOR_EVER, Judge};
use crate::{Chain, Fate, Settings, Signer, Simulation, Transaction};

/// One account on one chain. Cloning is cheap.
#[derive(Clone)]
pub struct Wallet {
    chain: Chain,
    signer: Arc<dyn Signer>,
    /// How its transactions are seen through.
    pub settings: Settings,
}

/// A transaction, being described. See [`Wallet::send`].
#[must_use = "a transaction is not sent until it is run"]
pub struct Transfer<'a> {
    cx: &'a Context,
    wallet: &'a Wallet,
    name: &'a str,
    transaction: Transaction,
    expectation: Expectation,
    once: Option<String>,
    approval: bool,
}

#[derive(Clone)]
struct Expectation(Arc<dyn Fn(&Simulation) -> bool + Send + Sync>);

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unsettled(String);

#[async_trait]
impl Judge for Expectation {
    async fn objection(&self, simulation: &Simulation) -> Option<String> {
        (!self.0(simulation)).then(|| crate::sending::UNEXPECTED.to_owned())
    }
}

impl Wallet {
    /// The account of `signer` on `chain`.
    pub fn new(chain: Chain, signer: impl Signer + 'static) -> Self {
        Self { chain, signer: Arc::new(signer), settings: Settings::default() }
    }

    /// The account.
    pub fn address(&self) -> Address {
        self.signer.address()
    }

    /// An effect that sends a transaction to `to` at most once, and waits to see what comes of it.
    pub fn send<'a>(&'a self, cx: &'a Context, to: Address) -> Transfer<'a> {
        let (chain_id, sender) = (self.chain.id(), self.address());
        let transaction = Transaction { chain_id, sender, to, value: U256::ZERO, data: Bytes::new(), gas: None };
        let expectation = Expectation(Arc::new(|_| true));
        Transfer { cx, wallet: self, name: "transaction", transaction, expectation, once: None, approval: false }
    }
}

impl<'a> Transfer<'a> {
    /// The wei that go with it.
    pub fn value(mut self, wei: U256) -> Self {
        self.transaction.value = wei;
        self
    }

    /// Its call data.
    pub fn data(mut self, data: impl Into<Bytes>) -> Self {
        self.transaction.data = data.into();
        self
    }

    /// Its gas limit.
    pub fn gas(mut self, limit: u64) -> Self {
        self.transaction.gas = Some(limit);
        self
    }

    /// What its simulation must show, besides that it does not fail.
    pub fn expect(self, test: impl Fn(&Simulation) -> bool + Send + Sync + 'static) -> Self {
        Self { expectation: Expectation(Arc::new(test)), ..self }
    }

    /// A business key, under which only one transaction is signed in all runs.
    pub fn once(self, key: impl Into<String>) -> Self {
        Self { once: Some(key.into()), ..self }
    }

    /// If `needed`, first asks a person to approve it.
    pub fn approval(self, needed: bool) -> Self {
        Self { approval: needed, ..self }
    }

    /// What its effect is recorded as. By default, `transaction`.
    pub fn name(self, name: &'a str) -> Self {
        Self { name, ..self }
    }

    /// Returns its recorded fate, sending it if need be.
    pub async fn run(self) -> Result<Fate> {
        let Self { cx, wallet, name, transaction, expectation, once, approval } = self;
        transaction.check()?;
        let effect = cx.effect(name, transaction).keyed(FOR_EVER).timeout(wallet.settings.effect_timeout());
        let effect = once.into_iter().fold(effect.retries(0).approval(approval), |effect, key| effect.once(key));
        let wallet = wallet.clone();
        let sent =
            effect.run(move |intent, transaction| attempt(wallet.clone(), expectation.clone(), intent, transaction));
        sent.await.or_else(|error| Fault::declared(&error).map(|Refused(reason)| Fate::Refused { reason }).ok_or(error))
    }
}

async fn attempt(wallet: Wallet, judge: Expectation, intent: String, transaction: Transaction) -> Result<Fate, Fault> {
    let (Wallet { chain, signer, settings }, execution) = (&wallet, &Execution::current()?);
    let (intent, transaction, signer, judge) = (&*intent, &transaction, &**signer, &judge);
    match (Attempt { execution, intent, transaction, chain, settings, signer, judge }).run().await {
        Ending::Result(fate) => Ok(fate),
        Ending::Refused(reason) => Err(Fault::failed(Refused(reason))),
        Ending::Retry(why) => Err(Fault::retry_because(why)),
        Ending::Doubt(why) => Err(Unsettled(why).into()),
    }
}
