//! The step that asks the model, and which replies it takes.
//!
//! A reply that will not do fails the step, and is not judged after it. That way, running the agent again asks again.

use onceward::model::{Ending, Reading};
use onceward::{Context, Fault, History, Json, Result, Usage, Usd};
use serde::{Deserialize, Serialize};

use crate::Activity;
use crate::calls;
use crate::conversation::{Conversation, failed};
use crate::model::{Outlook, Prompt, Reply, Stream, Trouble, has_work, paused_part};

/// How many replies in a row may have only calls that cannot be made.
const MAX_FUMBLES: u32 = 5;
/// How many times the provider may pause one reply.
const MAX_PAUSES: usize = 20;
/// The finish reasons of a reply that was cut off by the end of the context, and not by `max_tokens`.
const OUT_OF_CONTEXT: [&str; 2] = ["model_context_window_exceeded", "model_length"];

/// A reply that was cut off, refused or broken. The other adapters' error has the same name.
#[derive(Debug, Serialize, thiserror::Error)]
#[error("{0}")]
struct IncompleteReply(String);

/// What a reply is wanted for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    Work { fumbles: u32, container: Option<&'a str> },
    Summary,
    Piece { is_smallest: bool },
}

/// What a request comes to. This is the step's recorded result.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Heard {
    Reply(Reply),
    /// The request and its reply do not fit in the model's context, in the provider's words.
    Overflow {
        overflow: String,
    },
}

impl Conversation<'_> {
    pub(crate) async fn ask(&self, cx: &Context, history: &History<Json>, purpose: Purpose<'_>) -> Result<Heard> {
        let messages = &history.to_vec()?;
        let offers = self.setup.tools.iter().filter(|tool| !tool.hidden).map(|tool| &tool.offer).collect();
        let prompt =
            Prompt { instructions: &self.setup.instructions, offers, messages, may_call: false, container: None };
        let (name, prompt) = match purpose {
            Purpose::Work { container, .. } => ("model", Prompt { may_call: true, container, ..prompt }),
            Purpose::Summary => ("summarise", prompt),
            Purpose::Piece { .. } => ("summarise", Prompt { offers: Vec::new(), ..prompt }),
        };
        let body = self.model.body(self.setup.api, &prompt);
        let step = cx.step(name, history).retries(self.model.retries).asking(self.model.request(&body, messages));
        step.run(|_| self.attempt(&body, messages, purpose)).await
    }

    async fn attempt(&self, body: &Json, messages: &[Json], purpose: Purpose<'_>) -> Result<Heard, Fault> {
        let (show, is_work) = (&self.team.show, matches!(purpose, Purpose::Work { .. }));
        if !is_work {
            show(Activity::Summarising);
        }
        let stream = |text: &str| {
            if is_work {
                onceward::emit(text).ok();
                self.is_main.then(|| show(Activity::Text(text)));
            }
        };
        let Stream { events, trouble } = match self.model.ask(self.setup.api, body, stream).await {
            Ok(stream) => stream,
            Err(trouble) => return self.setback(trouble, messages, purpose),
        };
        let (reply, reading) = self.model.answered(self.setup.api, body, events)?;
        reading.usage.into_iter().for_each(|usage| show(Activity::Replied(usage)));
        let trouble = trouble.or_else(|| {
            let is_full = reading.finish_reason.as_deref().is_some_and(|reason| OUT_OF_CONTEXT.contains(&reason));
            let (why, outlook) = match reading.ending {
                _ if is_full => {
                    ("the model ran out of context in the middle of its reply".to_owned(), Outlook::TooLong)
                }
                Ending::Broken => (reading.objection.clone()?, Outlook::BrokeOff),
                Ending::Paused if !reply.is_paused => ("the model's reply was paused".to_owned(), Outlook::BrokeOff),
                _ => return None,
            };
            Some(Trouble { why, outlook, is_free: false })
        });
        match (trouble, purpose) {
            (Some(trouble), _) => self.setback(trouble, messages, purpose),
            (None, Purpose::Work { fumbles, .. }) => {
                self.accept_work(reply, reading, messages, fumbles).map(Heard::Reply)
            }
            (None, _) => self.accept_summary(reply, reading).map(Heard::Reply),
        }
    }

    fn setback(&self, trouble: Trouble, messages: &[Json], purpose: Purpose<'_>) -> Result<Heard, Fault> {
        let why = self.team.file.secrets.hide(trouble.why);
        trouble.is_free.then(|| onceward::spend(Usage::new(Some(Usd::ZERO), Some(0)))).transpose()?;
        let can_shrink = match purpose {
            Purpose::Work { .. } | Purpose::Summary => has_work(messages),
            Purpose::Piece { is_smallest } => !is_smallest,
        };
        let again = match trouble.outlook {
            Outlook::MayPass(after) => Err(Fault::retry_because(&why).after(after)),
            Outlook::BrokeOff => Err(IncompleteReply(why.clone()).into()),
            Outlook::TooLong if can_shrink => Ok(Heard::Overflow { overflow: why.clone() }),
            Outlook::TooLong => {
                let remedy =
                    "There is no history left to shorten. Lower max_tokens, or name a model with a larger context.";
                return Err(failed(format!("{why}\n{remedy}")));
            }
            Outlook::Final => return Err(failed(why)),
        };
        (self.team.show)(Activity::Setback(&why));
        again
    }

    fn accept_summary(&self, reply: Reply, reading: Reading) -> Result<Reply, Fault> {
        match reading.ending {
            Ending::Complete if reply.calls.is_empty() && !reply.text.trim().is_empty() => Ok(reply),
            Ending::Complete | Ending::Paused => Err(Fault::retry_because("the model wrote no summary")),
            _ => Err(self.incomplete("the history is kept, as there is no summary: ", reading)),
        }
    }

    fn accept_work(&self, mut reply: Reply, reading: Reading, messages: &[Json], fumbles: u32) -> Result<Reply, Fault> {
        let before = paused_part(self.setup.api, messages);
        let is_fumble = reply.calls.iter().all(|call| calls::check(call, &self.setup.tools).is_err());
        match reading.ending {
            Ending::Paused if before.len() < MAX_PAUSES => Ok(reply),
            Ending::Paused => Err(failed(format!("the provider has paused one reply more than {MAX_PAUSES} times"))),
            Ending::CutOff if !reply.calls.is_empty() && fumbles < MAX_FUMBLES => {
                // Even a call that looks whole is not made: it may be safe only together with one that was cut off.
                reply.calls.iter_mut().for_each(|call| call.arguments = None);
                Ok(reply)
            }
            Ending::Complete if reply.calls.is_empty() => {
                let blocks = before.iter().filter_map(|message| message["content"].as_array()).flatten();
                let text = blocks.filter_map(|block| block["text"].as_str()).collect::<String>() + &reply.text;
                match text.trim().is_empty() {
                    true => Err(Fault::retry_because("the model's reply was empty")),
                    false => Ok(Reply { text, ..reply }),
                }
            }
            Ending::Complete if is_fumble && fumbles >= MAX_FUMBLES => {
                Err(failed("the model keeps making calls that are broken, or of no tool"))
            }
            Ending::Complete => Ok(reply),
            _ => Err(self.incomplete("", reading)),
        }
    }

    /// Fails the step with no retry, as asking again would pay for the same end.
    fn incomplete(&self, context: &str, reading: Reading) -> Fault {
        let more = match reading.ending {
            Ending::CutOff => ", which is max_tokens in the file".to_owned(),
            _ if reading.text.trim().is_empty() => String::new(),
            _ => format!(". It said: {:.500}", self.team.file.secrets.hide(reading.text.trim())),
        };
        Fault::failed(IncompleteReply(format!("{context}{}{more}", reading.objection.unwrap_or_default())))
    }
}
