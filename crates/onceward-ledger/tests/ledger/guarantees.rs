//! Journals that the notary has truly signed, and that a faultless engine would not have written.

use onceward_core::Error;

use crate::forge::Forge;

type Line<'a> = (&'a str, Option<u64>, Option<u64>, &'a str);

const fn leased(epoch: u64) -> Line<'static> {
    ("run.leased", Some(epoch), None, "{}")
}

const fn about(kind: &'static str, call: u64, payload: &'static str) -> Line<'static> {
    (kind, None, Some(call), payload)
}

const BEGUN: Line<'_> = ("effect.begun", Some(1), None, r#"{"key":"k","terms":{"timeout_ms":1}}"#);
const COMPLETED: Line<'_> = about("effect.completed", 1, r#"{"witness":"function","outcome":{"result":1}}"#);
const RETRIED: Line<'_> = ("effect.retried", Some(1), Some(1), "{}");
const ASKED: Line<'_> = ("question.asked", Some(1), None, r#"{"schema":{}}"#);
const ANSWERED: Line<'_> = about("question.answered", 1, r#"{"answer":true}"#);
const STEPPED: Line<'_> = ("step.completed", Some(1), None, r#"{"result":1}"#);
const CLAIMED: Line<'_> = ("once.claimed", None, None, r#"{"run":"r","effect":1}"#);

/// All but the last line must pass. Returns what is said of that one.
fn complaint(journal: &str, lines: &[Line<'_>]) -> Option<String> {
    let mut forge = Forge::new();
    for line in lines {
        assert_eq!(forge.verify().err(), None);
        forge.say(journal, *line);
    }
    match forge.verify().err()? {
        Error::Violation { seq, reason, .. } if seq.0 + 1 == lines.len() as u64 => Some(reason),
        other => panic!("{other}"),
    }
}

#[test]
fn each_broken_guarantee_is_named() {
    let approved = (BEGUN.0, Some(1), Some(1), BEGUN.3);
    let cases: [(&[Line<'_>], &str); 10] = [
        (&[leased(1), BEGUN, COMPLETED, COMPLETED], "already had an outcome"),
        (&[leased(1), BEGUN, COMPLETED, RETRIED], "already had an outcome"),
        (&[leased(1), BEGUN, about("effect.doubted", 1, r#"{"reason":""}"#), RETRIED, RETRIED], "under way"),
        (&[leased(1), ASKED, ANSWERED, approved, COMPLETED, approved], "already begun"),
        (&[leased(1), ASKED, ANSWERED, about("wait.reopened", 1, "{}"), ANSWERED, ANSWERED], "already been answered"),
        (&[leased(1), STEPPED, leased(2), STEPPED], "lease that had ended"),
        (&[leased(1), ("run.released", None, None, "{}"), BEGUN], "lease that had ended"),
        (&[leased(1), leased(1)], "lease that had ended"),
        (&[CLAIMED, ("once.freed", None, None, "{}"), CLAIMED, CLAIMED], "used twice"),
        (&[("journal.erased", None, None, r#"{"reason":"r","parties":[]}"#), leased(1)], "follows an erasure"),
    ];
    for (lines, expected) in cases {
        assert!(complaint("run/r", lines).is_some_and(|said| said.contains(expected)), "{lines:?}");
    }
}

#[test]
fn a_verdict_must_follow_from_its_rules() {
    let by_evidence = r#"{"evidence":"/units","op":"at_least","criteria":"/units"}"#;
    let by_effect = r#"{"effect":"ship","result":"/units","op":"at_least","criteria":"/units"}"#;
    let judged = |rule: &str, units: u32, (decision, found, passed): (&str, &str, Option<bool>), automatic: bool| {
        let created = format!(
            r#"{{"declaration":{{"intent":"Ship","criteria":{{"units":10}}}},
                "terms":{{"version":1,"contract":{{"name":"c","gate":"auto","rules":[{rule}]}}}}}}"#
        );
        let check = passed.map(|it| format!(r#"{{"rule":{rule},"expected":10,"found":{found},"passed":{it}}}"#));
        let verdict =
            format!(r#"{{"decision":"{decision}","automatic":{automatic},"checks":[{}]}}"#, check.unwrap_or_default());
        let lines = [
            ("record.created", None, None, created.as_str()),
            ("record.tied", None, None, r#"{"run":"r"}"#),
            ("record.submitted", None, None, &format!(r#"{{"evidence":{{"units":{units}}}}}"#)),
            ("record.judged", None, Some(2), &verdict),
        ];
        complaint("record/r", &lines).inspect(|said| assert!(said.contains("does not follow"))).is_none()
    };
    assert!(judged(by_evidence, 12, ("accept", "12", Some(true)), true));
    assert!(judged(by_evidence, 8, ("revise", "8", Some(false)), true));
    assert!(judged(by_effect, 0, ("accept", "[12]", Some(true)), true));
    for verdict in
        [("accept", "8", Some(false)), ("accept", "8", Some(true)), ("accept", "12", Some(true)), ("accept", "", None)]
    {
        assert!(!judged(by_evidence, 8, verdict, true), "{verdict:?}");
    }
    assert!(!judged(by_evidence, 8, ("accept", "", None), false));
    assert!(!judged(by_effect, 0, ("accept", "[12,8]", Some(true)), true));
    assert!(!judged(by_effect, 0, ("revise", "[12]", Some(false)), true));
}
