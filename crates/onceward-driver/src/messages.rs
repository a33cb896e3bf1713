//! What goes into a driver, and what comes out.

use std::time::Duration;

use onceward_core::exchange::Exchange;
use onceward_core::memory::Held;
use onceward_core::run::{self, Attempt, Finding, Missed, Task as RunTask};
use onceward_core::{Error, Failure, Outcome, Result, Seq, Timestamp, Usage, Value, Wait};
use onceward_protocol::{End, Renew, ReportCalls, Reported};

use crate::tasks::Task;
use crate::{AttemptId, CallOptions, Place, Reconciling};

/// The time, by two clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Now {
    /// The store's time, in which deadlines are recorded. It can jump.
    pub time: Timestamp,
    /// How long the driver has existed. It never jumps, so timeouts are measured by it.
    pub uptime: Duration,
}

/// An open call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub(crate) u64);

/// Pairs a request with its reply. Whoever makes the request picks a number that it has not used before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// Pairs a read, or work on the workspace, with its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Job(pub(crate) Task);

/// Where the worker that took the run is in its life. It never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkerStage {
    /// It takes runs.
    Working,
    /// It has been asked to stop. Its runs finish the calls that are executing, and begin no others.
    Leaving,
    /// Its process is going down, with no time to drain.
    Dying,
}

/// Something that has happened.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its own fields")]
pub enum Input {
    /// The SDK asks about a call. A call has one request at a time.
    Call { ticket: Ticket, call: CallId, request: Request },
    /// The SDK asks about the run.
    Run { ticket: Ticket, request: RunRequest },
    /// Item `index` of a map, or that branch of a race, has returned `result`. With none, it has raised.
    ItemEnded { call: CallId, index: u64, result: Option<Value> },
    /// The agent no longer waits for this call. An effect that has begun must still be driven to its end.
    Cancel(CallId),
    /// The SDK is done with this call, so the next outcome can be delivered.
    Close(CallId),
    /// The answer to [`Reply::Stalled`]: whether the agent waits for nothing but its calls.
    Idle { progress: u64, is_idle: bool },
    /// Whether the agent, and each of its turns and items, runs on one thread. If so, the driver can tell by itself when
    /// the agent is idle.
    Sequential(bool),

    /// A step is called inside `attempt`, or inside the call that was entered under the ticket `within`. It is not
    /// recorded, but its cost is reserved before the reply.
    Enter {
        ticket: Ticket,
        attempt: AttemptId,
        within: Option<Ticket>,
        name: String,
        options: Box<CallOptions>,
        args: Value,
    },
    /// The call that was entered under this ticket has ended, or has been given up.
    Leave(Ticket),
    /// An attempt, or the call that was entered `within` it, has used this much more.
    Spend { attempt: AttemptId, within: Option<Ticket>, usage: Usage },
    /// A model has answered an attempt. The `exchange` is recorded with its outcome, and `usage` is charged.
    ModelAnswered { attempt: AttemptId, within: Option<Ticket>, exchange: Box<Exchange>, usage: Option<Usage> },
    /// Nothing more will be said about the call that was entered `within` an attempt, or else about the attempt.
    Forget { attempt: AttemptId, within: Option<Ticket> },

    /// The time that [`poll_timeout`](crate::Driver::poll_timeout) gave has come.
    Timeout,
    /// It is time to look for answers, signals and pauses.
    LookForNews,
    /// The result of the latest [`Write`].
    Written(Result<Written>),
    /// The result of [`Action::ReadCall`].
    CallRead { job: Job, entry: Seq, call: Box<Result<run::Call>> },
    /// The result of [`Action::Snapshot`], or of [`Action::CheckFiles`] with the wait for the files that are lacking.
    FilesDone { job: Job, result: Result<Option<Wait>> },
    /// The agent is declaring a workspace.
    WorkspaceOpened,

    /// Halt, for this reason, unless there is one already.
    Halt(Error),
    /// The agent has stopped with no outcome, for this reason. If a worker took the run and did not stop it, it is held.
    Blame(String),
    /// A worker took the run, and has reached this stage.
    Worker(WorkerStage),
    /// Whether to begin no effects for now, because the process is driving another run that may kill it.
    HoldEffects(bool),
    /// The agent makes its blocking calls on an event loop that other runs need.
    BlocksEventLoop,
    /// The caller wants only the reply to the message that this entry sent. Later ones are left for others to answer.
    StopAfter(Seq),
}

/// What an SDK can ask about a call. Unless it says otherwise, the reply is the next thing to do about the call.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its own fields")]
pub enum Request {
    /// Nothing has happened.
    Next,
    /// The function was called, and this came of it.
    Attempted(Attempt),
    /// The lookup was called, and found this.
    LookedUp(Finding),
    /// The agent's code refuses the answer or signal that was delivered, for this reason. The wait opens again for a
    /// correction, unless the run has acted on it, in which case it has diverged.
    Reject(String),
    /// Today's code cannot use what is recorded, for this reason. The run parks as diverged.
    Diverge(String),
    /// Whether its outcome is on record. An SDK asks this before it refuses a call, to spare one that is only replayed.
    HasOutcome,
    /// Put a wait on record without waiting. The reply is its outcome if it has one, and otherwise [`Reply::Done`].
    Post,
    /// Begin or resume a loop.
    StartLoop(LoopStart),
    /// The turn has returned a new `state`.
    Checkpoint { state: Value, version: u32, schema: Value },
    /// The turn has returned the loop's result.
    FinishLoop(Value),
    /// A conversation's turn has returned `reply`, and left this `state`.
    Replied { reply: Value, state: Value, version: u32, schema: Value },
    /// A conversation's turn has raised this. The next turn starts from the same state.
    TurnFailed(Failure),
    /// The function of an update of memory was called, and this came of it.
    Computed(Outcome),
    /// The turn has raised. The reply is [`Reply::Raise`], when it is that error's turn to come out of the loop.
    TurnRaised,
    /// Reality has been `observed`, where today's code `believed` something from the checkpoint.
    Observed { believed: Value, observed: Value, version: u32, schema: Value },
    /// Reality could not be read, for this reason. The loop waits, and tries again.
    Unobserved(String),
}

/// What a loop declares.
#[derive(Clone, Debug)]
pub struct LoopStart {
    /// The version of its state.
    pub version: u32,
    /// The JSON Schema of its state.
    pub schema: Value,
    /// Whether it can upgrade a state of an earlier version.
    pub can_upgrade: bool,
    /// How it keeps its state true.
    pub reconciling: Reconciling,
    /// Whether each of its turns takes a message, and ends with [`Request::Replied`] or [`Request::TurnFailed`].
    pub is_conversation: bool,
}

/// What an SDK can ask about the run.
#[derive(Clone, Debug)]
pub enum RunRequest {
    /// Take no new calls, and reply when the effects have their outcomes. [`Finish`](Self::Finish) does this too, so it
    /// is only for an SDK in which those outcomes can change how the agent ends.
    Drain,
    /// Record how the agent ended, once its effects have. An error is why the run did not end so after all.
    Finish(Outcome),
    /// Pass the run to another agent, once its effects have ended. The reply is an error, as the driver then halts.
    HandOff(RunTask),
    /// Park at once, for the questions that have been [posted](Request::Post), or because the run has nothing to do.
    /// The reply is no, and the lease is kept, if there has been news: a question may now have its answer.
    Rest {
        /// Whether it has nothing to do.
        is_idle: bool,
    },
    /// Halt, let the effects that are executing record their outcomes, and give the lease back. The reply is the error
    /// for which the driver halted. After `Error::LeaseLost`, the caller should acquire the run again.
    Release,
    /// The same without waiting for effects, as the code that would report their outcomes is gone.
    Abandon,
    /// Reply when the driver has halted.
    AwaitHalt,
    /// Reply when the lease has ended.
    AwaitRelease,
    /// Reply when the replay stands still, and the driver needs to know whether the agent is idle.
    AwaitStall,
}

/// The reply to a request.
#[derive(Clone, Debug)]
pub enum Reply {
    /// Call the function, with this key if it is an effect's, and send [`Request::Attempted`].
    Execute(Option<String>),
    /// Call the lookup with this key, and send [`Request::LookedUp`].
    Lookup(String),
    /// Call the function of an update of memory with this, and send [`Request::Computed`].
    Compute(Held),
    /// Log this as a warning, and ask again.
    Warn(String),
    /// Let the agent's other tasks run until they wait, and ask again.
    Yield,
    /// Let the agent's other tasks run until they wait, close the call, and give the agent this.
    Deliver(Delivery),
    /// Start this item or branch at this place, and ask again. Send [`Input::ItemEnded`] when it ends. An item that was
    /// unwound with `Error::Stopped` may be given out again.
    Item(u64, Place),
    /// Deliver these results, which are those of all the items in order.
    Results(Vec<Value>),
    /// Deliver the position of the branch that won, and its result.
    Winner(u64, Value),
    /// Deliver the error of the first of these items or branches, which have raised. For a loop there are none.
    Raise(Vec<u64>),
    /// Run this turn.
    Turn(Turn),
    /// Read reality for this turn, and send [`Request::Observed`] or [`Request::Unobserved`].
    Reconcile(Turn),
    /// Say whether the agent is idle with [`Input::Idle`], which must name this number.
    Stalled(u64),
    /// The answer to a question.
    Answer(bool),
    /// It is done.
    Done,
}

/// An outcome whose turn has come.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The result or error.
    pub outcome: Outcome,
    /// Whether a person gave it, in which case it may lack the tags of its type.
    pub by_hand: bool,
    /// For the answer to a question, the reason that was given with it.
    pub reason: Option<String>,
}

/// One pass of a loop.
#[derive(Clone, Debug)]
pub struct Turn {
    /// Where its calls are made.
    pub place: Place,
    /// The checkpoint that it starts from.
    pub state: Value,
    /// The version of that checkpoint. If the code's is higher, the state must first be upgraded.
    pub version: u32,
    /// Whether a person wrote it, in which case parts of it may lack the tags of their types.
    pub by_hand: bool,
    /// In a conversation, what it is to reply to.
    pub message: Option<Box<Message>>,
}

/// What a conversation's turn is given, besides the state.
#[derive(Clone, Debug)]
pub struct Message {
    /// The message.
    pub value: Value,
    /// What the turns since the last one that completed have left.
    pub missed: Missed,
}

/// Something that the driver wants done.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its own fields")]
pub enum Action {
    /// Give this to whoever made the request. An `Error::Waiting` has no message yet.
    Reply(Ticket, Result<Reply>),
    /// Read the call that an `entry` opened, with its arguments, and send [`Input::CallRead`].
    ReadCall { job: Job, entry: Seq },
    /// Record the workspace if it has changed, and send [`Input::FilesDone`].
    Snapshot(Job),
    /// Entry `skipped` gave the effect `name` the result of one that was made elsewhere. Find whether that one wrote
    /// files which the workspace lacks, and send [`Input::FilesDone`].
    CheckFiles { job: Job, name: String, skipped: Seq },
    /// Send these bills, which came after the lease had ended. The reply is of no interest.
    Bill(ReportCalls),
    /// Move a test's clock on to this time.
    SkipTo(Timestamp),
    /// A replay check has ended with this verdict.
    Verdict(Result<()>),
}

/// An operation that is made under the lease. Its result must come back as [`Input::Written`].
#[derive(Clone, Debug)]
pub enum Write {
    /// Reports, or with none, a look for news.
    Report(ReportCalls),
    /// The end of the lease.
    End(End),
    /// A renewal that makes the lease lapse at once.
    Expire(Renew),
}

/// The reply to a [`Write`].
#[derive(Clone, Debug)]
pub enum Written {
    /// The receipts, and the news.
    Reported(Reported),
    /// The run's waits, or nothing if a park came too late and the lease goes on.
    Ended(Option<Vec<Wait>>),
    /// The lease is about to lapse.
    Expired,
}
