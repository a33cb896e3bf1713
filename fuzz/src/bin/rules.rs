//! The rules of gates. The input is a rule, and after a line break the JSON that is both criteria and evidence.

#![no_main]

use onceward_core::record::{Data, Results, Rule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some((Ok(rule), Ok(data))) =
        text.split_once('\n').map(|it| (serde_json::from_str::<Rule>(it.0), Data::parse(it.1)))
    else {
        return;
    };
    // A record admits only JSON that can be read whole.
    if serde_json::from_str::<serde_json::Value>(data.text()).is_err() {
        return;
    }
    let results = Results::from([("pay".to_owned(), vec![data.clone()])]);
    if let Ok(check) = rule.judge(&data, &data, &results) {
        assert!(check.to_string().contains(" must "));
        assert_eq!(rule.judge(&data, &data, &results), Ok(check), "a verdict can be checked again");
    }
});
