//! What stays the same call, value or agent when the code changes.

use onceward_core::Agreement::{self, Different, Drifted, Same};
use onceward_core::run::{CallKind, FORMAT, Fact, Replay, pick_agent, pick_function};

use crate::story::{Story, call, id, value};

fn compare(recorded: &str, today: &str) -> Agreement {
    value(recorded).compare(&value(today)).expect("both can be read")
}

fn order(fields: &str, defaulted: &str) -> String {
    format!(r#"{{"$":"object","class":"Order","module":"shop","defaulted":[{defaulted}],"v":{{{fields}}}}}"#)
}

fn verdict(name: &str, number: u8) -> String {
    format!(r#"{{"$":"enum","class":"Verdict","name":"{name}","v":{number}}}"#)
}

#[test]
fn defaults_and_names_change_the_fingerprint_and_leave_the_digest_as_it_was() {
    for (before, marked) in [
        (r#"{"a":1}"#, r#"{"a":1,"b":{"$":"default","v":2}}"#),
        ("[1]", r#"[1,{"$":"default","v":2}]"#),
        (r#"[{"$":"undefined"},1]"#, r#"[{"$":"default","v":2},1]"#),
        (r#"{"$":"enum","class":"Verdict","v":1}"#, &verdict("deny", 1)),
        (r#"{"$":"tuple","class":"P","v":[1]}"#, r#"{"$":"tuple","class":"P","fields":["x"],"v":[1]}"#),
    ] {
        let ((digest, none), (same, fingerprint)) = (value(before).hashes().unwrap(), value(marked).hashes().unwrap());
        assert_eq!((digest, none), (same, None), "{marked}");
        assert!(fingerprint.is_some(), "{marked}");
        assert_eq!(compare(before, marked), Same, "{marked}");
    }
    assert_ne!(value(&verdict("deny", 1)).hashes(), value(&verdict("allow", 1)).hashes());
}

#[test]
fn only_a_default_that_both_calls_left_out_may_drift() {
    let omitted = |n: u32| format!(r#"{{"cents":{{"$":"default","v":{n}}}}}"#);
    let given = |n: u32| format!(r#"{{"cents":{{"$":"default","given":true,"v":{n}}}}}"#);
    assert_eq!(compare(&omitted(5), &omitted(9)), Drifted("/cents".into()));
    assert_eq!(compare(&omitted(5), "{}"), Drifted("/cents".into()));
    assert_eq!(compare(&omitted(5), r#"{"cents":5}"#), Same);
    assert_eq!(compare(&given(5), r#"{"cents":5}"#), Same);
    for (recorded, today) in [(given(5), omitted(9)), (omitted(5), given(9)), (given(5), "{}".to_owned())] {
        assert_eq!(compare(&recorded, &today), Different, "{recorded} and {today}");
    }
}

#[test]
fn a_new_field_is_the_same_only_while_it_holds_its_default() {
    let (old, new) = (order(r#""id":7"#, ""), order(r#""id":7,"gift":false"#, r#""gift""#));
    assert_eq!(compare(&old, &new), Same);
    assert_eq!(compare(&old, &order(r#""id":7,"gift":true"#, "")), Different);
    assert_eq!(compare(&order(r#""id":7,"gift":true"#, ""), &new), Different);
    assert_eq!(compare(&old, &new.replace("Order", "Refund")), Different);
    let other = order(r#""id":8"#, "");
    for (tag, old, new) in [
        ("set", format!("{old},{other}"), format!("{other},{new}")),
        ("map", format!("1,{old},2,{other}"), format!("2,{other},1,{new}")),
    ] {
        let [old, new] = [old, new].map(|members| format!(r#"{{"$":"{tag}","v":[{members}]}}"#));
        assert_eq!(compare(&old, &new), Same, "{tag}");
        assert_eq!(compare(&old, &new.replace(":7", ":9")), Different, "{tag}");
    }
}

#[test]
fn enums_and_named_tuples_are_compared_by_name() {
    assert_eq!(compare(&verdict("deny", 1), &verdict("allow", 1)), Different);
    assert_eq!(compare(&verdict("deny", 1), &verdict("deny", 2)), Drifted(String::new()));
    let pair = |fields: &str, items: &str| format!(r#"{{"$":"tuple","class":"P","fields":[{fields}],"v":[{items}]}}"#);
    assert_eq!(compare(&pair(r#""x","y""#, "1,2"), &pair(r#""y","x""#, "2,1")), Same);
    assert_eq!(compare(&pair(r#""x","y""#, "1,2"), &pair(r#""y","x""#, "1,2")), Different);
}

#[test]
fn values_that_only_look_alike_are_different() {
    for (a, b) in [("1", "1.0"), ("0.0", "-0.0"), ("[1]", r#"[1,{"$":"undefined"}]"#), ("{}", r#"{"a":null}"#)] {
        assert_eq!((compare(a, b), compare(b, a)), (Different, Different), "{a} and {b}");
    }
}

#[test]
fn a_function_is_taken_to_have_moved_only_if_one_fits() {
    let (crm, billing) = (Some("app:Crm.get"), Some("app:Billing.get"));
    assert_eq!(pick_function(crm, &[billing, crm]), Some(1));
    assert_eq!(pick_function(Some("old:Crm.get"), &[crm, billing]), Some(0));
    assert_eq!(pick_function(Some("old:Sales.get"), &[crm]), Some(0));
    assert_eq!(pick_function(Some("old:Sales.get"), &[crm, billing]), None);
}

#[test]
fn an_agent_of_another_module_never_gets_the_run() {
    let (invoices, parcels) = (Some("shop.invoices:handle"), Some("shop.parcels:handle"));
    assert_eq!(pick_agent(invoices, &[invoices, parcels]), Some(0));
    assert_eq!(pick_agent(invoices, &[parcels]), None);
    assert_eq!(pick_agent(invoices, &[Some("voices:handle")]), None);
    for same in [Some("__main__:handle"), Some("invoices:handle"), None] {
        assert_eq!((pick_agent(invoices, &[same]), pick_agent(same, &[invoices])), (Some(0), Some(0)), "{same:?}");
    }
    assert_eq!(pick_agent(None, &[invoices, parcels]), None);
}

#[test]
fn an_sdk_that_would_ignore_a_recorded_timeout_is_refused() {
    let (mut story, mut timer) = (Story::begin(), call(CallKind::Timer, None, 0));
    assert_eq!(story.run.check_format(&id(), None), Ok(()));
    Replay::PLAIN_TIMER.clone_into(&mut timer.key.site.name);
    story.report(&timer, Fact::Await { schema: value("{}"), deadline: Some(story.now) });
    assert_eq!(story.run.check_format(&id(), None).map_err(|error| error.code()), Err("newer_format"));
    assert_eq!(story.run.check_format(&id(), Some(FORMAT)), Ok(()));
}
