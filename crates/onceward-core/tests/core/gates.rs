use onceward_core::record::{Data, Results, Rule};

fn data(text: &str) -> Data {
    Data::parse(text).expect("the test's JSON is valid")
}

fn passes(op: &str, found: &str, expected: &str) -> bool {
    let rule: Rule = serde_json::from_str(&format!(r#"{{"evidence": "/a~1b/1", "criteria": "", "op": {op}}}"#))
        .expect("the rule is valid");
    let evidence = data(&format!(r#"{{"a/b": [null{}{found}]}}"#, if found.is_empty() { "" } else { "," }));
    rule.judge(&data(expected), &evidence, &Results::new()).expect("the criteria fit").passed
}

#[test]
fn each_op_holds_up_to_its_edge_and_not_beyond() {
    let huge = "115792089237316195423570985008687907853269984665640564039457584007913129639935";
    let cases: &[(&str, &str, &[&str], &[&str])] = &[
        (r#""equal""#, "1", &["1.0", "1e0", r#""1""#], &["1.0000000000000000001", "true", "[1]", ""]),
        (r#""equal""#, r#""7""#, &[r#""\u0037""#], &[r#""007""#]),
        (r#""equal""#, "null", &["null"], &["", "0"]),
        (r#""equal""#, r#"{"a":[1],"b":2}"#, &[r#"{"b": 2.0, "a": [1]}"#], &[r#"{"a":[1]}"#, r#"{"a":[1,1],"b":2}"#]),
        (r#""at_least""#, huge, &[huge, "1e78"], &[&huge.replace("935", "934"), r#""many""#, "1e999999999"]),
        (r#""at_most""#, "0.3", &["0.3", "-1", r#""0.30""#], &["0.30000000000000004", "null", "", r#""1_0e-9""#]),
        (r#""within", "percent": 5"#, "100", &["95", "105"], &["94.999999999999999999", "105.01"]),
        (r#""within", "percent": 10"#, "-1.1", &["-0.99", "-1.21"], &["-0.98", "1.1"]),
        (r#""within", "absolute": 0.1"#, "0.7", &["0.8", "0.6"], &["0.8000000000000001"]),
        (r#""one_of""#, r#"["a", 2]"#, &[r#""a""#, "2.0"], &[r#""A""#, r#"["a"]"#]),
        (r#""count""#, "2", &["[null, null]"], &["[1]", "2", r#""ab""#]),
        (
            r#""before""#,
            r#""2030-01-01T00:00:00Z""#,
            &[r#""2030-01-01T00:30:00+01:00""#],
            &[r#""2030-01-01T00:00:00Z""#],
        ),
        (
            r#""after""#,
            r#""2030-01-01T00:00:00Z""#,
            &[r#""2030-01-01T00:00:00.000001Z""#],
            &[r#""2031-01-01""#, "1e99"],
        ),
    ];
    for (op, expected, good, bad) in cases {
        good.iter().for_each(|found| assert!(passes(op, found, expected), "{found} {op} {expected}"));
        bad.iter().for_each(|found| assert!(!passes(op, found, expected), "{found} {op} {expected}"));
    }
}

#[test]
fn a_rule_about_an_effect_fails_if_there_was_none() {
    let rule: Rule = serde_json::from_str(r#"{"effect": "pay", "op": "at_most", "value": 5}"#).unwrap();
    let judge = |results: &[&str]| {
        let results = Results::from([("pay".to_owned(), results.iter().copied().map(data).collect())]);
        rule.judge(&Data::default(), &data("1"), &results).unwrap().passed
    };
    assert_eq!([judge(&[]), judge(&["5", "1"]), judge(&["5", "6"])], [false, true, false]);
}
