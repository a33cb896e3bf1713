//! The names of PostgreSQL stores.

use onceward_store::Address;

fn shown(name: &str) -> String {
    assert!(Address::is_meant_by(name), "{name}");
    Address::parse(name, |_| None).map_or_else(|error| error.to_string(), |address| address.to_string())
}

#[test]
fn each_usual_form_is_shown_as_a_url_that_means_the_same_less_its_password() {
    for (name, expected) in [
        ("postgres://", "postgres:///"),
        ("PostgreSQL+psycopg://me:secret@db/shop", "postgres://me@db/shop"),
        ("postgres://me%40corp:p@ss@[::1]:6432,db/a%20b", "postgres://me%40corp@[::1]:6432,db/a%20b"),
        ("postgres:///shop?host=/run/pg&password=s@cret&user=me", "postgres://me@%2Frun%2Fpg/shop"),
        ("host=a,b port=1 password='x y' sslmode=verify-full", "postgres://a:1,b:1/?sslmode=verify-full"),
    ] {
        assert_eq!((shown(name).as_str(), shown(expected).as_str()), (expected, expected));
    }
    assert!(!Address::is_meant_by("data/host=1.db"));
}

#[test]
fn a_password_is_never_shown_whatever_was_left_unescaped_in_it() {
    let marks = ["", "/", "?", "@", ":", "#", "%", "&", "=", ",", " ", "'", "?a=", "?options="];
    for start in ["", "12", "zz"] {
        for (one, other) in marks.iter().flat_map(|one| marks.iter().map(move |other| (one, other))) {
            let shown = shown(&format!("postgres://me:{start}{one}zz{other}zz@db/shop"));
            assert!(!shown.contains("zz") && !shown.contains("12"), "{start}{one}zz{other}zz: {shown}");
        }
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (query, cause) in
        [("sslmod=require", "sslmod"), ("sslmode=yes", "sslmode"), ("schema=A-b", "schema"), ("port=x", "port")]
    {
        assert!(shown(&format!("postgres://db/?{query}")).contains(&format!(" {cause} ")), "{query}");
    }
}
