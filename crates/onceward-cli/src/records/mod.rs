//! `onceward records`

mod show;

use onceward::operation::{Act, Declare, ListRecords, RecordEntries, ShowRecord};
use onceward::records::{Action, Data, Decision, Declaration, RecordId, RecordQuery, Time};
use onceward::{Client, Seq};

use crate::output::{Done, Output, clipped};
use crate::words;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List records, those that wait for you first. This is the default
    Ls(Ls),
    /// Declare an intent
    Declare(Box<Intent>),
    /// Show a record, and what you can do next
    Show(Id),
    /// Print a record's signed entries
    Log(Id),
    /// Agree to do the work
    Accept {
        #[command(flatten)]
        record: Id,
        #[command(flatten)]
        read: Read,
    },
    /// Refuse to do it
    Decline(Reasoned),
    /// Let the performer begin
    Activate {
        #[command(flatten)]
        record: Id,
        #[command(flatten)]
        read: Read,
    },
    /// Note how far the work has come
    Progress {
        #[command(flatten)]
        record: Id,
        /// What has been done, and what is next
        note: String,
        /// Anything else worth keeping, as JSON or @FILE
        #[arg(long, value_parser = words::data)]
        data: Option<Data>,
    },
    /// Tie a run to a record, so that its rules can read what the run's effects returned
    Tie {
        #[command(flatten)]
        record: Id,
        /// The run's id
        run: String,
    },
    /// Report the work done
    Completion {
        #[command(flatten)]
        record: Id,
        /// What shows it, as JSON or @FILE
        #[arg(long, value_parser = words::data)]
        evidence: Option<Data>,
    },
    /// Judge the work that was submitted
    Verdict {
        #[command(flatten)]
        record: Reasoned,
        /// accept, revise or reject
        decision: Decision,
        /// The entry of the completion that you have read, as `show` gives it
        #[arg(long, value_name = "SEQ")]
        completion: u64,
    },
    /// Change the criteria, before the work is accepted
    Amend {
        #[command(flatten)]
        record: Id,
        /// The new criteria, as JSON or @FILE
        #[arg(long, value_parser = words::data)]
        criteria: Data,
    },
    /// Propose the work to another performer
    Reassign {
        #[command(flatten)]
        record: Reasoned,
        /// That performer's name
        performer: String,
        #[command(flatten)]
        read: Read,
    },
    /// Give the work up, not completed; or, as the performer of another's record, ask to
    Cancel {
        #[command(flatten)]
        record: Id,
        /// Why, for the record
        #[arg(long)]
        reason: String,
    },
    /// Refuse the performer's request to cancel
    Keep(Reasoned),
}

#[derive(clap::Args)]
pub(crate) struct Id {
    /// The record's id
    id: String,
}

#[derive(clap::Args)]
pub(crate) struct Read {
    /// The revision that you have read, as `show` gives it. It is needed once somebody else has changed the record
    #[arg(long, value_name = "SEQ")]
    revision: Option<u64>,
}

#[derive(clap::Args)]
pub(crate) struct Reasoned {
    /// The record's id
    id: String,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

#[derive(clap::Args, Default)]
pub(crate) struct Ls {
    /// Only those that wait for you
    #[arg(long)]
    actionable: bool,
    /// Only those that have stalled
    #[arg(long)]
    stalled: bool,
    /// Only those with this status
    #[arg(long)]
    status: Option<String>,
    /// Only those delegated from this record
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// How many to list at most, up to 100 [default: 20]
    #[arg(long)]
    limit: Option<usize>,
    /// Go on from where a page ended
    #[arg(long)]
    cursor: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Intent {
    /// What is to be done
    intent: String,
    /// The name of a contract
    #[arg(long)]
    contract: Option<String>,
    /// What must be met, as JSON or @FILE
    #[arg(long, value_parser = words::data)]
    criteria: Option<Data>,
    /// Who is to do it [default: you]
    #[arg(long)]
    performer: Option<String>,
    /// An active record of yours, of which this is a part
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// A name of your own for it. The same command then gives the same record
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    /// When it expires, such as 2030-01-31T09:00:00Z
    #[arg(long, value_parser = words::time)]
    deadline: Option<Time>,
    /// How long it may show no progress before it is flagged [default: 3600]
    #[arg(long, value_name = "SECONDS")]
    stall_after: Option<u32>,
}

pub(crate) async fn run(Args { command }: Args, client: &Client, out: Output) -> Done {
    let (id, action) = match command.unwrap_or(Command::Ls(Ls::default())) {
        Command::Ls(args) => return list(args, client, out).await,
        Command::Declare(args) => return declare(*args, client, out).await,
        Command::Log(Id { id }) => return log(RecordId(id), client, out).await,
        Command::Show(Id { id }) => {
            return show::record(&*client.execute(ShowRecord { record: RecordId(id) }).await?, client, out);
        }
        Command::Accept { record, read } => (record.id, Action::Accept { revision: read.revision.map(Seq) }),
        Command::Decline(Reasoned { id, reason }) => (id, Action::Decline { reason }),
        Command::Activate { record, read } => (record.id, Action::Activate { revision: read.revision.map(Seq) }),
        Command::Progress { record, note, data } => (record.id, Action::Progress { note, data }),
        Command::Tie { record, run } => (record.id, Action::Tie { run: client.run_id(&run)? }),
        Command::Completion { record, evidence } => (record.id, Action::Completion { evidence }),
        Command::Verdict { record: Reasoned { id, reason }, decision, completion } => {
            (id, Action::Verdict { decision, completion: Seq(completion), reason })
        }
        Command::Amend { record, criteria } => (record.id, Action::Amend { criteria }),
        Command::Reassign { record: Reasoned { id, reason }, performer, read } => {
            (id, Action::Reassign { performer, reason, revision: read.revision.map(Seq) })
        }
        Command::Cancel { record, reason } => (record.id, Action::Cancel { reason }),
        Command::Keep(Reasoned { id, reason }) => (id, Action::Keep { reason }),
    };
    let view = client.execute(Act { record: RecordId(id), action }).await?;
    out.report(&view, &view.message)
}

async fn declare(args: Intent, client: &Client, out: Output) -> Done {
    let mut it = Declaration::new(args.intent);
    (it.contract, it.criteria, it.performer, it.parent) =
        (args.contract, args.criteria, args.performer, args.parent.map(RecordId));
    (it.reference, it.deadline, it.stall_after_seconds) = (args.reference, args.deadline, args.stall_after);
    let view = client.execute(Declare { declaration: it }).await?;
    out.report(&view, &view.message)
}

async fn list(args: Ls, client: &Client, out: Output) -> Done {
    let mut query = RecordQuery::default();
    (query.actionable, query.stalled) = (args.actionable.then_some(true), args.stalled.then_some(true));
    (query.status, query.parent, query.limit, query.cursor) =
        (args.status, args.parent.map(RecordId), args.limit, args.cursor);
    show::page(&client.execute(ListRecords { query }).await?, out)
}

async fn log(record: RecordId, client: &Client, out: Output) -> Done {
    let mut from = Some(Seq(0));
    while from.is_some() {
        let page = client.execute(RecordEntries { record: record.clone(), from, limit: None }).await?;
        for it in &page.items {
            let data = clipped(it.data.json(), 120);
            out.report(
                it,
                format_args!("{:>4}  {}  {:<23}  {} for {}  {data}", it.seq, it.time, it.kind, it.actor, it.principal),
            )?;
        }
        from = page.next_from;
    }
    Ok(())
}
