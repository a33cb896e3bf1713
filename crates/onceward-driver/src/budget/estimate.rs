//! The most that an attempt may cost.

use std::fmt::Debug;

use onceward_core::exchange::Exchange;
use onceward_core::run::CallKind;
use onceward_core::{Cost, Result, Seq, Value, Wait, WaitKind};
use serde_json::json;

use crate::CallOptions;

/// A request that a call makes of a model. The driver knows nothing of providers or prices, and asks this.
pub trait ModelRequest: Debug + Send + Sync {
    /// What in the request makes the provider act on the world, if anything does.
    fn acts(&self) -> Option<&str>;

    /// What sending `args` may cost, given what the call has `declared`.
    fn estimate(&self, args: &Value, declared: Option<Cost>) -> Result<Estimate>;
}

/// What is known about the cost of an attempt before it executes.
#[derive(Clone, Debug, Default)]
pub struct Estimate {
    /// The most that it may cost.
    pub ceiling: Option<Cost>,
    /// Whether that is only a guess, as for a request that sets no limit on its output.
    pub is_a_guess: bool,
    /// Why its dollars cannot be counted, if its model has no price.
    pub unpriced: Option<String>,
    /// Whether the dollars that it declares stand, as the model's reply will report only a part of them.
    pub keeps_dollars: bool,
    /// What is recorded if the model gives no reply.
    pub unanswered: Option<Exchange>,
}

impl CallOptions {
    /// What is known without looking at the arguments.
    pub(super) fn declared(&self) -> Estimate {
        Estimate { ceiling: self.cost, ..Estimate::default() }
    }

    pub(super) fn estimate(&self, args: &Value) -> Result<Estimate> {
        self.model.as_ref().map_or_else(|| Ok(self.declared()), |request| request.estimate(args, self.cost))
    }

    /// The wait of a step in which the provider would act on the world.
    pub(super) fn refusal(&self, name: &str, kind: CallKind) -> Option<Wait> {
        let acts = self.model.as_ref()?.acts().filter(|_| kind != CallKind::Effect)?;
        let reason = format!(
            "{name} was not sent: with {acts:.200}, the provider acts on the world, and a step is sent again after a \
             crash or an error. Declare the model's requests as effects, or make this one inside an effect"
        );
        Some(Wait::new(WaitKind::Held, name, Seq(0), json!({"reason": reason})))
    }
}
