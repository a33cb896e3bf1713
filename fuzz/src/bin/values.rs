//! Tagged values, and patches to them. The input is a value, and after a line break a patch.

#![no_main]

use onceward_core::{Json, Limits, Value};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (limits, (text, patch)) = (Limits::default(), text.split_once('\n').unwrap_or((text, "[]")));
    let Ok(value) = Value::parse(text.to_owned(), &limits) else { return };
    // Its digest is what admits a value to a journal. Every view must then work.
    let Ok(digest) = value.digest() else { return };
    let plain = value.plain().expect("it has a plain view");
    value.for_schema().expect("a schema can judge it");

    if let Ok(again) = Value::from_plain(plain.clone(), &Limits::CEILING) {
        assert_eq!(again.plain().as_ref(), Ok(&plain), "plain data is not taken for a tag");
    }
    if let Ok(unchanged) = value.patched(&Json::Array(Vec::new()), &Limits::CEILING) {
        assert_eq!(unchanged.digest(), Ok(digest), "an empty patch changes nothing");
    }
    if let Some(patched) = serde_json::from_str(patch).ok().and_then(|patch| value.patched(&patch, &limits).ok()) {
        patched.plain().expect("a patched value can be read");
        value.check_same_shape(&patched, "it").ok();
    }
});
