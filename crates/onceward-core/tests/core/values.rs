use onceward_core::{Digest, Limits, Value};
use serde_json::json;

use crate::story::value;

#[test]
fn a_digest_ignores_order_spelling_and_modules() {
    for (a, b) in [
        (r#"{"a":1,"b":"é"}"#, r#"{ "b": "\u00e9", "a": 1 }"#),
        ("1e2", "100.0"),
        (r#"{"$":"set","v":[1,[2]]}"#, r#"{"$":"set","v":[[2],1]}"#),
        (r#"{"$":"map","v":[1,2,3,4]}"#, r#"{"$":"map","v":[3,4,1,2]}"#),
        (r#"{"$":"object","class":"A","module":"x","v":{}}"#, r#"{"$":"object","class":"A","module":"y","v":{}}"#),
    ] {
        assert_eq!(value(a).digest(), value(b).digest(), "{a} and {b}");
    }
}

#[test]
fn different_values_have_different_digests() {
    let values = [
        "1",
        "1.0",
        "true",
        r#""1""#,
        "[1]",
        "[[1]]",
        "[]",
        "{}",
        "null",
        r#"["a","b"]"#,
        r#"["ab"]"#,
        r#"{"a":"b"}"#,
        r#"{"module":"x"}"#,
        r#"{"module":"y"}"#,
        r#"{"$":"tuple","v":[1]}"#,
        r#"{"$":"set","v":[1]}"#,
        r#"{"$":"map","v":[1,2,3,4]}"#,
        r#"{"$":"map","v":[1,4,3,2]}"#,
        r#"{"$":"object","class":"A","v":{}}"#,
        r#"{"$":"object","class":"B","v":{}}"#,
    ];
    let digests: std::collections::HashSet<_> = values.iter().map(|text| value(text).digest().unwrap()).collect();
    assert_eq!(digests.len(), values.len());
}

#[test]
fn the_digest_is_the_one_that_the_format_describes() {
    let fed = [b"o".as_slice(), &1u64.to_be_bytes(), b"s", &1u64.to_be_bytes(), b"a", b"i", &2u64.to_be_bytes(), b"-7"];
    assert_eq!(value(r#"{"a":-7}"#).digest(), Ok(Digest::of(&fed.concat())));
}

#[test]
fn data_that_looks_like_a_tag_stays_data() {
    let plain = json!({"z": [{"$": "tuple", "v": [u64::MAX]}], "a": {"v": 1, "$": {"$": "int"}}});
    let back = Value::from_plain(plain.clone(), &Limits::default()).unwrap().plain().unwrap();
    assert_eq!(back.to_string(), plain.to_string());
}

#[test]
fn nesting_is_counted_outside_strings_and_refused_before_it_is_parsed() {
    let parse = |text: String| Value::parse(text, &Limits::default());
    assert!(parse("[".repeat(128) + &"]".repeat(128)).is_ok());
    assert!(parse(format!(r#"["\\","\"{}"]"#, "[".repeat(500))).is_ok());
    for deep in ["[".repeat(129) + &"]".repeat(129), r#"{"$":"#.repeat(1_000_000)] {
        assert!(parse(deep).unwrap_err().to_string().contains("nested over 128"));
    }
}

#[test]
fn keys_within_keys_have_a_small_plain_view() {
    let nested = (0..26).fold(r#""k""#.to_owned(), |key, _| format!(r#"{{"$":"map","v":[{key},1]}}"#));
    assert!(value(&nested).plain().unwrap().to_string().len() < 10_000);
}
