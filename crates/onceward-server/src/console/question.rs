//! The parts of a wait's card that the inbox and a link's page share: its terms, what it is about, and how to answer.

use maud::{Markup, html};
use onceward::{Json, Result, Timestamp, Wait, WaitKind};
use onceward_core::RunId;
use onceward_core::run::MESSAGE;

use super::context::run_link;
use super::forms;
use super::layout::{self, IN_FULL, pill, text, value};

/// A wait, with as much of its detail as a page can hold.
pub(super) struct Question<'a> {
    wait: &'a Wait,
    pub(super) detail: Json,
    pub(super) is_whole: bool,
}

impl<'a> Question<'a> {
    pub(super) fn of(wait: &'a Wait) -> Result<Self> {
        wait.detail.shown().map(|(detail, is_whole)| Self { wait, detail, is_whole })
    }

    pub(super) fn is_approval(&self) -> bool {
        self.wait.kind == WaitKind::Question && self.detail.get("args").is_some()
    }

    /// An adapter asks for a framework's own approvals with such a question.
    pub(super) fn is_yes_or_no(&self) -> bool {
        forms::is_yes_or_no(&self.detail["schema"])
    }

    /// Whether it is only that a conversation has replied to all of its messages.
    pub(super) fn is_for_a_message(&self) -> bool {
        self.wait.kind == WaitKind::Signal && self.wait.name == MESSAGE
    }

    pub(super) fn is_shown_in_full(&self) -> bool {
        let fits = |field| format!("{:#}", self.detail[field]).chars().nth(IN_FULL).is_none();
        self.is_whole && fits("args") && fits("question")
    }

    pub(super) fn approvers(&self) -> Vec<&str> {
        self.detail["approvers"].as_array().into_iter().flatten().filter_map(Json::as_str).collect()
    }

    pub(super) fn pill(&self) -> Markup {
        match self.wait.kind {
            _ if self.is_approval() => pill("approval"),
            _ if self.is_for_a_message() => pill("idle"),
            kind => pill(kind),
        }
    }

    /// By when and by whom it can be ended, and what to beware of. With a `run`, entries are links into the console.
    pub(super) fn terms(&self, run: Option<&RunId>) -> Markup {
        let (detail, approvers) = (&self.detail, self.approvers());
        html! {
            @if let Some(entry) = detail["repeats"].as_u64() {
                p.complaint {
                    "If you approve, this may be done twice. "
                    @if let Some(run) = run {
                        a href=(run_link(run, "state", Some(entry))) { "See the earlier call" } " first."
                    } @else {
                        "Check the earlier call first."
                    }
                }
            }
            @if let Some(deadline) = detail["deadline"].as_u64() {
                p.quiet { "Its time is up " (layout::time(Timestamp(deadline))) "." }
            }
            @if !approvers.is_empty() { p.quiet { "Only " (text(approvers.join(" or "))) " may answer." } }
            @if let Some(why) = detail["rejected"].as_str() { p.complaint { "The last one was refused: " (text(why)) } }
            @if let Some(count) = detail["signals_of_another_type"].as_u64() {
                p.complaint { "Signals that have come, and do not fit: " (count) "." }
            }
        }
    }

    /// What is asked, or what would be done.
    pub(super) fn subject(&self) -> Markup {
        let parts = [
            ("Question", "question"),
            (if self.is_whole { "Exact arguments" } else { "Part of the arguments" }, "args"),
            ("Idempotency key", "key"),
            ("Recorded", "recorded"),
        ];
        let parts = parts.map(|(title, field)| (title, &self.detail[field]));
        html! {
            @for (title, given) in parts.iter().filter(|(_, it)| !it.is_null()) {
                h3 { (title) }
                @if let Json::String(words) = given { blockquote { (text(words)) } } @else { (value(given, IN_FULL)) }
            }
        }
    }

    /// The fields and buttons of the form that answers it. `reason` is what has been typed so far.
    pub(super) fn controls(&self, reason: &str, may_approve: bool) -> Markup {
        let (yes, no) = if self.is_approval() { ("Approve", "Deny") } else { ("Yes", "No") };
        html! {
            @if self.is_yes_or_no() {
                label {
                    span { "Reason " small { "optional; if you deny an approval, the agent is told why" } }
                    // In an `input`, the Enter key would press the first button, which approves.
                    textarea name="reason" rows="2" { (reason) }
                }
                div.row {
                    @if may_approve { button.primary name="json" value="true" { (yes) } }
                    button name="json" value="false" { (no) }
                }
            } @else {
                (forms::fields(&self.detail["schema"], "Your answer"))
                button.primary { "Answer" }
            }
        }
    }
}
