use onceward_core::run::{Attempt, Call, CallKind, EffectTerms, Ending, Fact, Finding, Phase};
use onceward_core::{Epoch, Error, Millis, Outcome, Seq, Timestamp};

use crate::story::{Story, call, id, value};

const TIMEOUT: Millis = Millis(100);
const BEGUN: Seq = Seq(2);

/// An effect that began at time 0, and is still in flight.
fn paying(keyed_ms: Option<Millis>) -> (Story, Call) {
    let (mut story, pay) = (Story::begin(), call(CallKind::Effect, None, 0));
    story.report(
        &pay,
        Fact::Begin {
            approval_terms: Default::default(),
            returns: None,
            namesakes: Vec::new(),
            loosely: None,
            awaits_approval: false,
            max_ages: Vec::new(),
            key: "k".into(),
            terms: EffectTerms { timeout_ms: TIMEOUT, keyed_ms, undoable: false },
            once: None,
            approval: false,
        },
    );
    (story, pay)
}

#[test]
fn a_key_is_sent_again_only_while_the_timeout_fits_in_its_window() {
    for (now, entry) in [(900, Some("effect.retried")), (901, None)] {
        let (mut story, pay) = paying(Some(Millis(1000)));
        story.now = Timestamp(now);
        story.take_over();
        assert_eq!(story.report(&pay, Fact::Again { after: BEGUN }), entry);
    }
}

#[test]
fn an_attempt_in_flight_cannot_be_doubled() {
    let (mut story, pay) = paying(Some(Millis(1000)));
    assert_eq!(story.report(&pay, Fact::Again { after: BEGUN }), None);
    let terms = EffectTerms { timeout_ms: TIMEOUT, keyed_ms: None, undoable: false };
    assert_eq!(
        story.report(
            &pay,
            Fact::Begin {
                approval_terms: Default::default(),
                returns: None,
                namesakes: Vec::new(),
                loosely: None,
                awaits_approval: false,
                max_ages: Vec::new(),
                key: "other".into(),
                terms,
                once: None,
                approval: false
            }
        ),
        None
    );
}

#[test]
fn not_found_is_believed_a_timeout_after_the_lease_was_lost_even_if_the_code_now_says_less() {
    let (mut story, pay) = paying(None);
    story.now = Timestamp(5000);
    story.take_over();
    story.now = Timestamp(9000);
    let terms = EffectTerms { timeout_ms: Millis(1), keyed_ms: None, undoable: false };
    let asked = |at| Fact::LookedUp { begun: BEGUN, finding: Finding::NotHappened, asked: Timestamp(at), terms };
    assert_eq!(story.report(&pay, asked(5099)), None);
    assert_eq!(story.report(&pay, asked(5100)), Some("effect.cleared"));
}

#[test]
fn settling_fences_a_holder_that_only_seemed_dead() {
    let (mut story, _) = paying(None);
    assert!(matches!(
        story.run.settle(&id(), "doubt-2", &Finding::NotHappened, true, |_, _, _| Ok(None)),
        Err(Error::Conflict(_))
    ));
    story.write(story.run.settle(&id(), "doubt-2", &Finding::NotHappened, false, |_, _, _| Ok(None)).unwrap());
    assert_eq!(story.run.check_lease(&id(), Epoch(1)), Err(Error::LeaseLost(id())));
}

#[test]
fn a_report_about_an_earlier_attempt_is_not_believed() {
    let (mut story, pay) = paying(Some(Millis(1000)));
    story.take_over();
    story.report(&pay, Fact::Again { after: BEGUN });
    assert_eq!(story.report(&pay, Fact::Attempted { begun: BEGUN, attempt: Attempt::Returned(value("1")) }), None);
}

#[test]
fn a_park_is_dropped_if_its_doubt_has_just_been_settled() {
    let (mut story, _) = paying(None);
    story.take_over();
    let park = Ending::Park { waits: Vec::new(), seen: Seq(story.entries.len() as u64) };
    assert_eq!(story.run.end(&park, Seq(story.entries.len() as u64)).expect("it may park").len(), 1);
    story.write(story.run.settle(&id(), "doubt-2", &Finding::Happened(value("1")), true, |_, _, _| Ok(None)).unwrap());
    assert_eq!(story.run.end(&park, Seq(story.entries.len() as u64)).expect("it may park"), []);
}

#[test]
fn a_run_cannot_complete_over_an_effect_in_flight() {
    let (mut story, pay) = paying(None);
    story.end(Ending::Finish(Outcome::Result(value("1"))));
    assert!(matches!(story.run.phase, Phase::Parked(_)));
    assert_eq!(story.run.waits(false)[0].seq, story.record(&pay).seq);
}
