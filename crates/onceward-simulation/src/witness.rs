//! Judges a simulation by what agents, people and the bank saw.

use std::collections::BTreeMap;

use onceward_core::RunId;

use crate::bank::Bank;

/// A run, and how many times it has been edited.
pub(crate) type Timeline = (RunId, usize);
/// Where in its agent a call is, and what the agent knew when it made it.
pub(crate) type Args = (String, u64);

#[derive(Default)]
pub(crate) struct Witness {
    pub(crate) complaints: Vec<String>,
    /// The tokens that people may have granted, and those that calls have used.
    pub(crate) granted: u64,
    used: u64,
    /// What each call returned to the agent, or what a person was told that it would.
    outcomes: BTreeMap<(Timeline, Args), u64>,
    /// The receipts of the payments that had been made when an edit or a fork began each timeline.
    inherited: BTreeMap<Timeline, Vec<usize>>,
}

impl Witness {
    pub(crate) fn executed(&mut self, timeline: &Timeline, args: &Args) {
        if self.outcomes.contains_key(&(timeline.clone(), args.clone())) {
            self.complaints.push(format!("G2: {args:?} of {timeline:?} executed after it had returned"));
        }
    }

    pub(crate) fn returned(&mut self, timeline: &Timeline, args: &Args, outcome: u64) {
        let first = *self.outcomes.entry((timeline.clone(), args.clone())).or_insert(outcome);
        if first != outcome {
            self.complaints.push(format!("G4, G7 or G9: {args:?} of {timeline:?} was {first}, and then {outcome}"));
        }
    }

    pub(crate) fn used(&mut self, tokens: u64) {
        self.used += tokens;
        if self.used > self.granted {
            self.complaints.push(format!("G10: {} tokens were used, of {}", self.used, self.granted));
        }
    }

    pub(crate) fn rewinding(&mut self, from: &Timeline, to: Timeline, bank: &Bank) {
        let own = bank.payments.iter().enumerate().filter(|(_, (_, it))| it.timeline == *from && !it.overdue);
        let all = own.map(|(receipt, _)| receipt).chain(self.inherited.get(from).cloned().unwrap_or_default());
        self.inherited.insert(to, all.collect());
    }

    pub(crate) fn count_payments(&mut self, bank: &Bank) {
        let timely = || bank.payments.iter().map(|(_, payment)| payment).enumerate().filter(|(_, it)| !it.overdue);
        for (later, second) in timely() {
            for (receipt, first) in timely().take_while(|(receipt, _)| *receipt < later) {
                let inherited = self.inherited.get(&second.timeline).is_some_and(|it| it.contains(&receipt));
                let same_call = first.timeline == second.timeline && first.args.0 == second.args.0;
                let same_purpose = first.purpose.is_some() && first.purpose == second.purpose;
                if same_call
                    || ((same_purpose || (inherited && first.args == second.args)) && !bank.is_refunded(receipt))
                {
                    self.complaints.push(format!("G3: paid twice\n{first:?}\n{second:?}"));
                }
            }
        }
    }
}
