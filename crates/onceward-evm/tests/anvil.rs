//! The Rust wallet, against a real node. The Python suite has the kills, reorgs and races, which run the same code.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use onceward::{Agent, Context, Runtime};
use onceward_evm::{Address, Chain, Depth, Fate, Key, U256, Wallet};

const PAYEE: Address = Address::repeat_byte(0x77);

/// A node that mines each transaction at once.
struct Anvil {
    process: Child,
    /// It stops if nobody can read what it prints.
    printed: Lines<BufReader<ChildStdout>>,
}

impl Anvil {
    /// Also returns the wallet of an account that it has funded.
    fn start() -> (Self, Chain, Wallet) {
        let mut command = Command::new("anvil");
        command.args(["--host", "127.0.0.1", "--port", "0", "--accounts", "1"]).stdout(Stdio::piped());
        let mut process = command.spawn().expect("anvil is on the PATH, as it is under scripts/test");
        let mut anvil = Self { printed: BufReader::new(process.stdout.take().expect("it is piped")).lines(), process };
        let mut after = |start| {
            let mut lines = anvil.printed.by_ref().map_while(Result::ok);
            lines.find_map(|line| line.strip_prefix(start).map(str::to_owned)).expect("it has started")
        };
        let (_address, key, url) = (after("(0) "), after("(0) "), after("Listening on "));
        let chain = Chain::new(&format!("http://{url}"), 31337).expect("the URL is sound");
        let mut wallet = Wallet::new(chain.clone(), Key::parse(&key).expect("the key is sound"));
        (wallet.settings.depth, wallet.settings.poll) = (Depth::Confirmations(1), Duration::from_millis(20));
        (anvil, chain, wallet)
    }
}

impl Drop for Anvil {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[tokio::test]
async fn a_transfer_is_refused_unless_expected_and_then_sent_once_under_its_key() {
    let ((_anvil, chain, wallet), folder) = (Anvil::start(), tempfile::tempdir().unwrap());
    let rt = Runtime::open(folder.path().join("ledger.db").to_str().unwrap()).await.unwrap();
    let payer = Agent::new("payer", |cx: Context, gas: u64| {
        let wallet = wallet.clone();
        async move {
            wallet.send(&cx, PAYEE).value(U256::from(5)).once("invoice").expect(move |it| it.gas <= gas).run().await
        }
    });

    assert!(matches!(rt.run("fussy", &payer, 100).await.unwrap(), Fate::Refused { .. }));
    let first = rt.run("first", &payer, 21_000).await.unwrap();
    assert!(matches!(&first, Fate::Succeeded(receipt) if receipt.nonce == 0));
    assert_eq!(rt.run("second", &payer, 21_000).await.unwrap(), first);
    assert_eq!(chain.balance(PAYEE).await.unwrap(), U256::from(5));
}
