//! Every order of actions on a record, by every party, up to a length.

use onceward_core::access::Caller;
use onceward_core::record::{Action, Declaration, Gate, Record, RecordStatus, Results, Terms, Verb};
use onceward_core::{Draft, Entry, Event, Fold, Limits, Millis, RecordId, Seq, Time, Timestamp};
use serde_json::json;

const LONGEST: usize = 7;
const DEADLINE: Timestamp = Timestamp(4);

#[derive(Clone)]
struct Story {
    record: Record,
    entries: Vec<Entry>,
}

fn party(name: &str) -> Caller {
    let role = if name == "operator" { name } else { "agent" };
    serde_json::from_value(json!({"name": name, "owner": "owner", "role": role})).expect("it is a caller")
}

impl Story {
    fn write(&mut self, actor: &str, now: Timestamp, draft: Option<Draft>) {
        if let Some(entry) = draft.map(|it| it.stamp(Seq(self.entries.len() as u64), now, actor, "owner")) {
            self.record.apply(&entry).expect("a decided entry folds");
            self.entries.push(entry);
        }
    }

    fn actions(&self) -> Vec<Action> {
        let completion = self.record.completion.as_ref().map_or(0, |it| it.seq.0);
        let verdict = |decision| json!({"verdict": {"decision": decision, "completion": completion}});
        let revision = self.record.revision();
        let reassign = |performer| json!({"reassign": {"performer": performer, "revision": revision}});
        let actions = json!([
            {"accept": {"revision": revision}}, {"activate": {"revision": revision}},
            {"decline": {}}, {"keep": {}}, {"cancel": {"reason": "why"}},
            {"progress": {"note": "half"}}, {"amend": {"criteria": 2}},
            {"completion": {"evidence": 1}}, {"completion": {"evidence": 2}},
            verdict("accept"), verdict("revise"), verdict("reject"),
            reassign("other"), reassign("principal"),
        ]);
        serde_json::from_str(&actions.to_string()).expect("they are actions")
    }

    fn check(&self) {
        let (record, last) = (&self.record, self.entries.last().expect("it was declared"));
        let mut reloaded = Record::default();
        let needed = record.needed().expect("a record lists them");
        needed.iter().for_each(|seq| reloaded.apply(&self.entries[seq.0 as usize]).expect("they fold"));
        assert_eq!(&reloaded, record);

        let is_work = |entry: &&Entry| matches!(entry.event, Event::RecordAccepted {} | Event::RecordSubmitted { .. });
        let mut since_work = self.entries.iter().skip_while(|entry| !is_work(entry));
        assert!(!since_work.any(|it| matches!(it.event, Event::RecordAmended { .. })), "criteria changed under work");
        match (record.status, record.gate()) {
            (RecordStatus::Fulfilled, Gate::Principal) => assert_eq!(last.actor, "principal"),
            (RecordStatus::Fulfilled, _) if record.terms.is_none() => assert_eq!(record.performer, "principal"),
            (RecordStatus::Fulfilled, _) => {
                assert_eq!(record.completion.clone().and_then(|it| it.evidence), Some(record.criteria.clone()));
            }
            (RecordStatus::Cancelled, _) => assert!(["principal", "operator"].contains(&last.actor.as_str())),
            (status, _) if status.is_open() => {
                let forward = [Verb::Accept, Verb::Activate, Verb::Completion, Verb::Verdict];
                let can_go_on = |name: &&str| forward.iter().any(|it| record.may(&id(), &party(name), *it).is_ok());
                assert!(record.waiting_on().iter().any(can_go_on), "nobody can take it forward");
            }
            _ => assert!(record.waiting_on().is_empty()),
        }
    }

    /// Checks all that can follow, and notes the statuses that it ends in.
    fn explore(mut self, now: Timestamp, ends: &mut Vec<RecordStatus>) {
        self.write("anybody", now, self.record.expire(now));
        self.check();
        if !self.record.status.is_open() {
            ends.extend(Some(self.record.status).filter(|status| !ends.contains(status)));
        }
        if self.entries.len() >= LONGEST {
            return;
        }
        for (caller, action) in ["principal", "performer", "other", "operator"]
            .map(party)
            .iter()
            .flat_map(|caller| self.actions().into_iter().map(move |action| (caller, action)))
        {
            let decided = self.record.act(&id(), caller, &action, &Limits::default(), |_, _, _| Ok(None));
            assert_eq!(decided.is_ok(), self.record.may(&id(), caller, action.verb()).is_ok(), "offered and refused");
            if let (Action::Accept { .. }, Ok(_)) = (&action, &decided) {
                let accept = |revision| {
                    let action = Action::Accept { revision };
                    self.record.act(&id(), caller, &action, &Limits::default(), |_, _, _| Ok(None)).is_ok()
                };
                let is_amended = self.entries.iter().any(|it| matches!(it.event, Event::RecordAmended { .. }));
                assert!(accept(None) != is_amended && !(is_amended && accept(Some(Seq(0)))), "accepted unread");
            }
            if let Ok(draft) = decided {
                assert!(self.record.is_visible_to(caller));
                let mut next = self.clone();
                next.write(&caller.name, now, draft);
                next.write(&caller.name, now, next.record.judge(&Results::new(), None).expect("the criteria fit"));
                next.explore(now + Millis(1), ends);
            }
        }
    }
}

fn id() -> RecordId {
    RecordId("record".to_owned())
}

#[test]
fn only_its_gate_fulfils_a_record_and_somebody_can_always_take_it_forward() {
    let rules = json!([{"evidence": "", "op": "equal", "criteria": ""}]);
    let auto = json!({"version": 1, "contract": {"name": "c", "gate": "auto", "rules": rules}}).to_string();
    let mut ends = Vec::new();
    for terms in [None, Some(serde_json::from_str::<Terms>(&auto).unwrap())] {
        let mut declaration = Declaration::new("Work");
        (declaration.performer, declaration.criteria) = (Some("performer".to_owned()), Some(json!(1).into()));
        declaration.deadline = Some(Time(DEADLINE));
        let (mut story, now) = (Story { record: Record::default(), entries: Vec::new() }, Timestamp(0));
        let declared =
            story.record.declare(&id(), &party("principal"), &declaration, terms.as_ref(), now, &Limits::default());
        story.write("principal", now, declared.unwrap());
        story.explore(now, &mut ends);
    }
    assert_eq!(ends.len(), 5, "{ends:?}");
}
