//! The step that asks the model, and which replies it takes.
//!
//! A reply that will not do fails the step, and is not judged after it. That way, running the agent again asks again.

use onceward::{Context, Fault, Json, Result, Usage, Usd};
use serde::{Deserialize, Serialize};

use crate::Activity;
use crate::calls;
use crate::conversation::{Conversation, failed};
use crate::model::{Finish, Outlook, Prompt, Reply, Trouble, has_work, paused_part};

/// How many replies in a row may have only calls that cannot be made.
const MAX_FUMBLES: u32 = 5;
/// How many times the provider may pause one reply.
const MAX_PAUSES: usize = 20;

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
    pub(crate) async fn ask(&self, cx: &Context, messages: &[Json], purpose: Purpose<'_>) -> Result<Heard> {
        let offers = self.setup.tools.iter().filter(|tool| !tool.hidden).map(|tool| &tool.offer).collect();
        let prompt =
            Prompt { instructions: &self.setup.instructions, offers, messages, may_call: false, container: None };
        let (name, prompt) = match purpose {
            Purpose::Work { container, .. } => ("model", Prompt { may_call: true, container, ..prompt }),
            Purpose::Summary => ("summarise", prompt),
            Purpose::Piece { .. } => ("summarise", Prompt { offers: Vec::new(), ..prompt }),
        };
        let body = self.model.body(self.setup.api, &prompt);
        let step = cx.step(name, messages).retries(self.model.retries);
        let step = if self.troupe.file.budget.is_some() { step.cost(self.model.ceiling(&body)) } else { step };
        step.run(|_| self.attempt(&body, messages, purpose)).await
    }

    async fn attempt(&self, body: &Json, messages: &[Json], purpose: Purpose<'_>) -> Result<Heard, Fault> {
        let (show, is_work) = (&self.troupe.show, matches!(purpose, Purpose::Work { .. }));
        if !is_work {
            show(Activity::Summarising);
        }
        let stream = |text: &str| {
            if is_work {
                onceward::emit(text).ok();
                self.is_main.then(|| show(Activity::Text(text)));
            }
        };
        let trouble = match self.model.ask(self.setup.api, body, stream).await {
            Ok((reply, finish, usage)) => {
                onceward::spend(usage)?;
                show(Activity::Replied(usage));
                match finish {
                    Finish::Overflow => Trouble::overflow("the model ran out of context in the middle of its reply"),
                    _ => return self.accept(reply, finish, messages, purpose).map(Heard::Reply),
                }
            }
            Err(trouble) => trouble,
        };
        let why = self.troupe.file.secrets.hide(trouble.why);
        trouble.is_free.then(|| onceward::spend(Usage::new(Some(Usd::ZERO), Some(0)))).transpose()?;
        let can_shrink = match purpose {
            Purpose::Work { .. } | Purpose::Summary => has_work(messages),
            Purpose::Piece { is_smallest } => !is_smallest,
        };
        match trouble.outlook {
            Outlook::MayPass(after) => {
                show(Activity::Setback(&why));
                Err(Fault::retry_because(why).after(after))
            }
            Outlook::TooLong if can_shrink => {
                show(Activity::Setback(&why));
                Ok(Heard::Overflow { overflow: why })
            }
            Outlook::TooLong => Err(failed(format!(
                "{why}\nThere is no history left to shorten. Lower max_tokens, or name a model with a larger context."
            ))),
            Outlook::Final => Err(failed(why)),
        }
    }

    fn accept(
        &self,
        mut reply: Reply,
        finish: Finish,
        messages: &[Json],
        purpose: Purpose<'_>,
    ) -> Result<Reply, Fault> {
        if finish == Finish::Refused {
            let said = self.troupe.file.secrets.hide(reply.text.trim());
            return Err(failed(format!("the model or its provider refused to go on. {said:.500}").trim()));
        }
        let Purpose::Work { fumbles, .. } = purpose else {
            return match finish {
                Finish::CutOff => {
                    Err(failed("the model's summary was cut off, so the history is kept; raise max_tokens"))
                }
                Finish::Complete if reply.calls.is_empty() && !reply.text.trim().is_empty() => Ok(reply),
                _ => Err(Fault::retry_because("the model wrote no summary")),
            };
        };
        if finish == Finish::CutOff {
            // Even a call that looks whole is not made: it may be safe only together with one that was cut off.
            reply.calls.iter_mut().for_each(|call| call.arguments = None);
        }
        let is_fumble = reply.calls.iter().all(|call| calls::check(call, &self.setup.tools).is_err());
        let before = paused_part(self.setup.api, messages);
        match finish {
            Finish::Paused if before.len() >= MAX_PAUSES => {
                Err(failed(format!("the provider has paused one reply more than {MAX_PAUSES} times")))
            }
            Finish::Paused => Ok(Reply { is_paused: true, ..reply }),
            Finish::CutOff if reply.calls.is_empty() => Err(failed("the model's reply was cut off; raise max_tokens")),
            _ if reply.calls.is_empty() => {
                let blocks = before.iter().filter_map(|message| message["content"].as_array()).flatten();
                let text =
                    blocks.filter_map(|block| block["text"].as_str()).chain([reply.text.as_str()]).collect::<String>();
                match text.trim().is_empty() {
                    true => Err(Fault::retry_because("the model's reply was empty")),
                    false => Ok(Reply { text, ..reply }),
                }
            }
            _ if is_fumble && fumbles >= MAX_FUMBLES => {
                Err(failed("the model keeps making calls that are cut off, broken or of no tool"))
            }
            _ => Ok(reply),
        }
    }
}
