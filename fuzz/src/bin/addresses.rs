//! The names of PostgreSQL stores.

#![no_main]

use onceward_store::Address;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A name may point at a password file, which is not to be opened here.
    if text.contains("passfile") || text.contains('%') && text.contains('=') {
        return;
    }
    for name in [text.to_owned(), format!("postgres://{text}")] {
        let shown = Address::parse(&name, |_| None).map_or_else(|error| error.to_string(), |it| it.to_string());
        assert!(!shown.contains(char::is_control), "it is safe to print");
    }
});
