//! Secrets in values and errors.

use onceward_core::{Agreement, Failure, Limits, hide_passwords};
use serde_json::json;

use crate::story::value;

const ACCOUNT: &str = r#"{"token":{"$":"secret","v":"hunter2"},"dsn":"postgres://shop:hunter2@db/orders","n":1}"#;

#[test]
fn the_password_of_a_url_is_hidden_and_nothing_else_is() {
    for (text, shown) in [
        ("no route to redis://:hunter2@cache:6379.", "no route to redis://:***@cache:6379."),
        ("a://me@corp:p@ss#é@h/x@y b://u:v@h", "a://me@corp:***@h/x@y b://u:***@h"),
        ("postgres://db/x?user=u&password=hunter2&ssl=1", "postgres://db/x?user=u&password=***&ssl=1"),
    ] {
        assert_eq!(hide_passwords(text), shown);
    }
    for text in [
        "http://h:8080?to=a@b",
        "http://[::1]:80/a@b",
        "ssh://git@h:22/x",
        "https://h/a:b@c",
        "12:30 @home",
        "https://shop.example,12:30,bob@shop.example",
    ] {
        assert_eq!(hide_passwords(text), text);
    }
}

#[test]
fn a_secret_comes_back_whole_and_is_never_shown() {
    let shown = json!({"token": "***", "dsn": "postgres://shop:***@db/orders", "n": 1});
    assert_eq!(value(ACCOUNT).plain().unwrap(), shown);
    assert_eq!(value(ACCOUNT).revealed().unwrap()["token"], "hunter2");
    assert_eq!(value(ACCOUNT).masked().unwrap().plain().unwrap(), shown);
}

#[test]
fn a_masked_value_holds_no_secret_and_is_still_compared() {
    let keyed = r#"{"postgres://shop:hunter2@db":1}"#;
    for text in [ACCOUNT, keyed] {
        let (masked, other) = (value(text).masked().unwrap(), value(&text.replacen("hunter2", "hunter3", 1)));
        assert!(!masked.text().contains("hunter2"), "{masked:?}");
        assert_eq!(masked.masked().as_ref(), Ok(&masked));
        assert_eq!(value(text).compare(&masked), Ok(Agreement::Same));
        assert_eq!(masked.compare(&other.masked().unwrap()), Ok(Agreement::Different));
        assert_ne!(masked.digest(), other.masked().unwrap().digest());
    }
}

#[test]
fn an_edit_keeps_secrets_secret_and_cannot_replace_one_with_its_mask() {
    let set = |path, to| value(ACCOUNT).patched(&json!([{"op": "add", "path": path, "value": to}]), &Limits::default());
    assert_eq!(set("/n", json!(2)).unwrap().text(), ACCOUNT.replace(":1", ":2"));
    assert_eq!(set("/token", json!("new")).unwrap().text(), ACCOUNT.replacen("hunter2", "new", 1));
    assert!(set("/dsn", json!("postgres://shop:***@db/other")).unwrap_err().to_string().contains("over a secret"));
}

#[test]
fn each_secret_follows_its_own_item_through_an_edit() {
    let account = |name: &str| {
        let fields =
            format!(r#""name":"{name}","key":{{"$":"secret","v":"key of {name}"}},"url":"db://u:{name}-pw@h""#);
        format!(r#"{{"$":"object","class":"Account","v":{{{fields}}}}}"#)
    };
    let both = value(&format!("[{},{}]", account("ann"), account("bob")));
    let shown = both.editable().unwrap();
    assert_eq!(shown[1], json!({"name": "bob", "key": "***#3", "url": "db://u:***#4@h"}));
    for (edited, expected) in [(json!([shown[1]]), vec!["bob"]), (json!([shown[1], shown[0]]), vec!["bob", "ann"])] {
        let patched = both.patched(&json!(json_patch::diff(&shown, &edited)), &Limits::default()).unwrap();
        assert_eq!(patched.text(), format!("[{}]", expected.into_iter().map(account).collect::<Vec<_>>().join(",")));
    }
}

#[test]
fn an_error_loses_the_passwords_that_it_quotes() {
    let mut failure = Failure::new("Refused", "cannot reach amqp://u:hunter2@mq");
    failure.data = Some(value(r#"{"args":["amqp://u:hunter2@mq"]}"#));
    let kept = serde_json::to_string(&failure.without_passwords()).unwrap();
    assert_eq!((kept.matches("amqp://u:***@mq").count(), kept.contains("hunter2")), (2, false));
}
