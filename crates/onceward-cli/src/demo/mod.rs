//! `onceward demo`: the same agent is killed at the same moment twice, with Onceward and without, and the payment
//! service's own books say what came of it.

mod agent;
mod process;
mod service;
mod tickets;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use onceward::operation::Verify;
use onceward::{Agent, Client, Options, Runtime};
use onceward_core::shell_word;
use serde_json::json;

use self::process::Process;
use self::service::{Payment, Request, read_line};
use self::tickets::Ticket;
use crate::output::{Done, Output, Problem};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Support tickets, one to a line: {"id": "T-1", "order": "1042", "cents": 1250, "text": "Charged twice"}
    #[arg(value_name = "TICKETS.jsonl", value_parser = crate::words::path)]
    tickets: Option<PathBuf>,
}

/// The parts that the demo's child processes play.
#[derive(clap::Subcommand)]
pub(crate) enum Part {
    Service,
    Plain { payments: SocketAddr },
    Durable { payments: SocketAddr, run: String },
}

pub(crate) async fn play(part: Part, mut options: Options) -> Done {
    // On any store but a file, this is how long a death takes to be noticed.
    options.lease = Duration::from_secs(2);
    match part {
        Part::Service => service::serve(process::input()?)?,
        Part::Plain { payments } => agent::plain(process::input()?, payments).await?,
        Part::Durable { payments, run } => {
            let refunds = Agent::new("refunds", |cx, tickets| agent::durable(cx, tickets, payments));
            Runtime::with(options).await?.run(&run, &refunds, process::input()?).await?;
        }
    }
    Ok(())
}

pub(crate) async fn run(args: Args, options: Options, this_program: &[OsString], out: Output) -> Done {
    let tickets = tickets::read(args.tickets.as_deref())?;
    let owed: Vec<_> = tickets.iter().filter(|ticket| agent::deserves_refund(&ticket.text)).collect();
    let client = Client::open(options).await?;
    let run = format!("demo-{}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S%.6f"));
    out.say(format_args!("A refund agent works through the support tickets ({}).", tickets.len()))?;
    out.say("Its model is a stand-in that looks for words such as \"refund\", \"twice\" and \"broken\". The payment")?;
    out.say("service is a stand-in too: it runs in another process, and pays whatever it is asked to.")?;

    let trial =
        Trial { this_program, store: &client.options().store, tickets: &tickets, kill_at: owed.len() / 2 + 1, out };
    out.say("")?;
    out.say("With Onceward")?;
    let durable = trial.run("durable", &[&run])?;
    out.say("With a plain restart")?;
    let plain = trial.run("plain", &[])?;
    let verified = client.execute(Verify {}).await?;

    let books = Books { owed, durable, plain };
    if out.json {
        let [owed, onceward, plain] = books.totals();
        out.object(&json!({
            "run": run, "verified_entries": verified.entries,
            "cents": {"owed": owed, "onceward": onceward, "plain_restart": plain},
        }))?;
    }
    out.say("")?;
    books.print(out)?;
    if !books.durable.iter().map(|it| (&it.ticket, it.cents)).eq(books.owed.iter().map(|it| (&it.id, it.cents))) {
        return Err(Problem::invalid("with Onceward, the service's books do not hold each refund exactly once"));
    }
    out.say("")?;
    out.say(format_args!(
        "The ledger verifies: {} signed entries in {}. To look at the run:",
        verified.entries,
        client.options().shown_store()
    ))?;
    let store =
        client.options().store_flag().map(|store| format!(" --store={}", shell_word(&store))).unwrap_or_default();
    let program = if std::env::var_os("CARGO").is_some() { "cargo run --release --" } else { "onceward" };
    ["show", "log"].iter().try_for_each(|command| out.say(format_args!("  {program} {command} {run}{store}")))
}

/// One agent against a payment service of its own.
struct Trial<'a> {
    this_program: &'a [OsString],
    store: &'a str,
    tickets: &'a [Ticket],
    /// The payment after which the agent is killed, from 1.
    kill_at: usize,
    out: Output,
}

impl Trial<'_> {
    /// Runs the agent, kills it, starts it again, and returns the service's books.
    fn run(&self, part: &str, args: &[&str]) -> Result<Vec<Payment>, Problem> {
        let mut service = Process::start(self.this_program, self.store, &["service"], &self.kill_at)?;
        let mut announcements = service.output()?;
        let address: SocketAddr = read_line(&mut announcements)?;
        let (announce, withheld) = mpsc::channel();
        std::thread::spawn(move || read_line::<Payment>(&mut announcements).map(|payment| announce.send(payment)));

        let start = || {
            Process::start(
                self.this_program,
                self.store,
                &[&[part, &address.to_string()], args].concat(),
                &self.tickets,
            )
        };
        let mut agent = start()?;
        self.out.say(format_args!("  The agent starts, as process {}.", agent.id()))?;
        let status = loop {
            if let Ok(payment) = withheld.try_recv() {
                self.out.say(format_args!(
                    "  The service pays {} for order {}.",
                    money(payment.cents.into()),
                    payment.order
                ))?;
                self.out.say(format_args!("  Before it hears back, the agent is killed ({}).", agent.kill()?))?;
                agent = start()?;
                self.out.say(format_args!("  The agent starts again, as process {}.", agent.id()))?;
            }
            match agent.exit_status()? {
                Some(status) => break status,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        if !status.success() {
            return Err(io::Error::other(format!("the agent did not finish ({status})")).into());
        }
        self.out.say("  It finishes.")?;
        Ok(service::ask(address, &Request::Books)?)
    }
}

struct Books<'a> {
    owed: Vec<&'a Ticket>,
    durable: Vec<Payment>,
    plain: Vec<Payment>,
}

impl Books<'_> {
    fn totals(&self) -> [u64; 3] {
        let paid = |books: &[Payment]| books.iter().map(|payment| u64::from(payment.cents)).sum();
        [self.owed.iter().map(|ticket| u64::from(ticket.cents)).sum(), paid(&self.durable), paid(&self.plain)]
    }

    fn print(&self, out: Output) -> Done {
        if self.owed.is_empty() {
            return out.say("No ticket called for a refund, so there was no payment to interrupt.");
        }
        let by_ticket = [&self.durable, &self.plain].map(|books| {
            let mut paid = HashMap::<_, u64>::new();
            books.iter().for_each(|payment| *paid.entry(&payment.ticket).or_default() += u64::from(payment.cents));
            paid
        });
        let row = |ticket: &str, order: &str, [owed, durable, plain]: [u64; 3]| {
            let paid = |cents| format!("{}{}", money(cents), if cents > owed { "  too much" } else { "" });
            [ticket.to_owned(), order.to_owned(), money(owed), paid(durable), paid(plain)]
        };
        let rows = self.owed.iter().map(|ticket| {
            let [durable, plain] = by_ticket.each_ref().map(|paid| paid.get(&ticket.id).copied().unwrap_or(0));
            row(&ticket.id, &ticket.order, [ticket.cents.into(), durable, plain])
        });
        out.say("What the payment service's own books hold:")?;
        let heading = ["TICKET", "ORDER", "OWED", "WITH ONCEWARD", "PLAIN RESTART"].map(String::from);
        out.table([heading].into_iter().chain(rows).chain([row("total", "", self.totals())]))
    }
}

fn money(cents: u64) -> String {
    format!("${}.{:02}", cents / 100, cents % 100)
}
