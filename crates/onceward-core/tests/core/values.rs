use onceward_core::{Agreement, Digest, Json, Limits, SHOWN_PARTS, Value, count_parts};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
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
fn only_what_is_too_large_is_left_out_of_a_page_and_it_says_so() {
    let text = json!({"to": "db://me:hunter2@host", "rows": vec![0; SHOWN_PARTS]}).to_string();
    let rows = "(too large to show here, with 50001 parts; `onceward log --json` has it)";
    assert_eq!(value(&text).shown().unwrap(), json!({"to": "db://me:***@host", "rows": rows}));
}

#[test]
fn large_values_compare_as_small_ones_do() {
    let default = |of: u8| format!(r#""n":{{"$":"default","v":{of}}}"#);
    for (recorded, today, expected) in [
        (r#""a":1,"b":2"#, r#""b":2,"a":1"#, Agreement::Same),
        (r#""a":1"#, r#""a":2"#, Agreement::Different),
        (r#""n":1"#, &default(1), Agreement::Same),
        (&default(1), &default(2), Agreement::Drifted("/n".to_owned())),
    ] {
        for rows in [1, 20_000] {
            let with_rows = |fields| value(&format!(r#"{{"rows":{},{fields}}}"#, json!(vec![0; rows])));
            assert_eq!(with_rows(recorded).compare(&with_rows(today)).unwrap(), expected, "{recorded} and {today}");
        }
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

/// JSON as any client might spell it, with repeated keys, tags that are ill formed, and a few things that are refused.
fn any_text() -> impl Strategy<Value = String> {
    let words = |all: &'static str| select(all.split(' ').collect::<Vec<_>>());
    let leaf = prop_oneof![
        10 => words(r#"null true false 0 -0 -0.0 7 -7 1.0 1e2 1E-400 "" "$" "é" "\u00e9\n" "\ud83d\ude00" "]}\"\\""#)
            .prop_map(str::to_owned),
        3 => words("9223372036854775807 -9223372036854775809 18446744073709551615 18446744073709551616")
            .prop_map(str::to_owned),
        3 => any::<f64>().prop_map(|number| json!(number).to_string()),
        3 => ".{0,80}".prop_map(|text| json!(text).to_string()),
        1 => words(r#"1e999 "\ud800" "1" "1" "1" "1" "2" "3""#).prop_map(str::to_owned),
    ];
    leaf.prop_recursive(5, 60, 5, move |inner| {
        let key = words(r"v v v a b \u0061 é name fields module of unset defaulted variant given $ \u0024");
        let fields = prop::collection::vec((key, inner.clone()), 0..4)
            .prop_map(|fields| fields.iter().map(|(key, it)| format!("\"{key}\" :\t{it}")).collect::<Vec<_>>());
        let tag = words(r"default default d\u0065fault secret enum tuple set frozenset map object undefined");
        let array = prop::collection::vec(inner, 0..5).prop_map(|items| format!("[{}\n]", items.join(" , ")));
        prop_oneof![
            8 => array.clone(),
            8 => fields.clone().prop_map(|fields| format!("{{{}}}", fields.join(","))),
            8 => (tag.clone(), fields)
                .prop_map(|(tag, fields)| format!("{{{}}}", [fields, vec![format!(r#""$":"{tag}""#)]].concat().join(","))),
            8 => (tag, array).prop_map(|(tag, items)| format!(r#"{{"$":"{tag}","v":{items}}}"#)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_text_has_the_hashes_of_its_tree_and_is_refused_if_it_has_no_tree(text in any_text()) {
        let expected = serde_json::from_str(&text).ok().map(|tree| crate::tree_digest::both(&tree));
        prop_assert_eq!(value(&text).hashes().ok(), expected);
        prop_assert_eq!(value(&text).check(&Limits::default()).is_ok(), expected.is_some());
    }

    #[test]
    fn a_plain_view_reads_the_same_as_text_and_as_a_tree(text in any_text()) {
        let text = text.replace(r#""é""#, r#""db://me:hunter2@host""#).replace("frozenset", "int").replace("tuple", "str");
        let written = value(&text).plain_text().ok();
        prop_assert!(written.iter().all(|it| !it.contains(['\n', '\r']) && !it.contains("hunter2")));
        prop_assert_eq!(written.map(|it| serde_json::from_str::<Json>(&it).unwrap()), value(&text).plain().ok());
    }

    #[test]
    fn a_text_has_as_many_parts_as_its_tree(text in any_text()) {
        fn parts(json: &Json) -> usize {
            let items: usize = json.as_array().into_iter().flatten().map(parts).sum();
            1 + items + json.as_object().into_iter().flatten().map(|(_, it)| 1 + parts(it)).sum::<usize>()
        }
        let tree = serde_json::from_str::<Json>(&text).unwrap_or_default();
        prop_assert_eq!(count_parts(&format!("{tree:#}")), parts(&tree));
    }
}
