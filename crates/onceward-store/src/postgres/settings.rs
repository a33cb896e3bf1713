//! Each of libpq's connection settings, and what we do with it.
//!
//! A setting is honoured, or is accepted because it can make no difference, or is refused. One that asks for a
//! safeguard is never just ignored. No error here quotes a value, as that may be a piece of the password.

use std::collections::BTreeMap;

use onceward_core::Result;
use tokio_postgres::Config;

use self::Use::{Driver, OneOf, Ours, Refused, Unneeded};
use super::address::invalid;

pub(super) type Settings = BTreeMap<String, String>;

enum Use {
    /// It is handed to the driver, which checks its value.
    Driver,
    /// We act on it ourselves.
    Ours,
    /// It makes no difference to us.
    Unneeded,
    /// We can keep to these values. The text is the reason why we cannot keep to libpq's others.
    OneOf(&'static [&'static str], &'static str),
    /// We cannot keep to it, for this reason.
    Refused(&'static str),
}

const TLS_VERSIONS: &[&str] = &["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
const NO_OAUTH: Use = Refused("signing in with OAuth is not supported; use a password or a client certificate");
const NO_SCRAM_KEYS: Use = Refused("give the password itself");

/// The settings of libpq 18, each with the variable that can give it. `schema` is our own.
const SETTINGS: &[(&str, Option<&str>, Use)] = &[
    ("schema", None, Ours),
    ("host", Some("PGHOST"), Driver),
    ("hostaddr", Some("PGHOSTADDR"), Driver),
    ("port", Some("PGPORT"), Driver),
    ("dbname", Some("PGDATABASE"), Driver),
    ("user", Some("PGUSER"), Driver),
    ("password", Some("PGPASSWORD"), Driver),
    ("passfile", Some("PGPASSFILE"), Ours),
    ("service", Some("PGSERVICE"), Refused("service files are not read; put their settings in the name")),
    ("options", Some("PGOPTIONS"), Driver),
    ("application_name", Some("PGAPPNAME"), Driver),
    ("fallback_application_name", None, Ours),
    // Text always travels as UTF-8, and the caller never sees its bytes.
    ("client_encoding", Some("PGCLIENTENCODING"), Unneeded),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), Driver),
    ("keepalives", None, Driver),
    ("keepalives_idle", None, Driver),
    ("keepalives_interval", None, Driver),
    ("keepalives_count", None, Ours),
    ("tcp_user_timeout", None, Driver),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS"), Driver),
    (
        "target_session_attrs",
        Some("PGTARGETSESSIONATTRS"),
        OneOf(&["any", "read-write", "primary", "prefer-standby"], "the store always uses the primary"),
    ),
    ("replication", None, OneOf(&["0", "false", "off", "no"], "the store needs an ordinary connection")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION"), OneOf(&["3.0"], "only protocol 3.0 is spoken")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION"), Unneeded),
    ("channel_binding", Some("PGCHANNELBINDING"), Driver),
    ("require_auth", Some("PGREQUIREAUTH"), Ours),
    ("requirepeer", Some("PGREQUIREPEER"), Refused("the user behind a socket cannot be checked; leave it out")),
    ("sslmode", Some("PGSSLMODE"), OneOf(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"], "")),
    ("requiressl", Some("PGREQUIRESSL"), OneOf(&["0", "1"], "")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Driver),
    ("sslrootcert", Some("PGSSLROOTCERT"), Ours),
    ("sslcrl", Some("PGSSLCRL"), Ours),
    ("sslcrldir", Some("PGSSLCRLDIR"), Ours),
    ("sslcert", Some("PGSSLCERT"), Ours),
    ("sslkey", Some("PGSSLKEY"), Ours),
    // An encrypted key is refused when it is read, and any other needs no password.
    ("sslpassword", None, Unneeded),
    (
        "sslcertmode",
        Some("PGSSLCERTMODE"),
        OneOf(&["allow", "disable"], "it cannot be checked that the server asks for a certificate"),
    ),
    ("sslsni", Some("PGSSLSNI"), OneOf(&["0", "1"], "")),
    // No server since PostgreSQL 14 compresses, nor does TLS 1.3.
    ("sslcompression", Some("PGSSLCOMPRESSION"), Unneeded),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION"), OneOf(TLS_VERSIONS, "")),
    (
        "ssl_max_protocol_version",
        Some("PGSSLMAXPROTOCOLVERSION"),
        OneOf(&["TLSv1.2", "TLSv1.3"], "older versions of TLS are not spoken"),
    ),
    ("sslkeylogfile", None, Refused("TLS keys are never written out; leave it out")),
    ("gssencmode", Some("PGGSSENCMODE"), OneOf(&["disable", "prefer"], "GSSAPI is not supported, so use sslmode")),
    ("krbsrvname", Some("PGKRBSRVNAME"), Unneeded),
    ("gsslib", Some("PGGSSLIB"), Unneeded),
    ("gssdelegation", Some("PGGSSDELEGATION"), Unneeded),
    ("scram_client_key", None, NO_SCRAM_KEYS),
    ("scram_server_key", None, NO_SCRAM_KEYS),
    ("oauth_issuer", None, NO_OAUTH),
    ("oauth_client_id", None, NO_OAUTH),
    ("oauth_client_secret", None, NO_OAUTH),
    ("oauth_scope", None, NO_OAUTH),
];

/// A machine that vanishes sends no goodbye, so these notice it within half a minute.
const DEFAULTS: &[(&str, &str)] = &[
    ("application_name", "onceward"),
    ("connect_timeout", "10"),
    ("keepalives_idle", "10"),
    ("keepalives_interval", "5"),
    ("keepalives_count", "3"),
    ("tcp_user_timeout", "25000"),
    ("sslmode", "prefer"),
];

/// The settings that a variable can give, and the variable for each.
pub(super) fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    SETTINGS.iter().filter_map(|(key, variable, _)| Some((*key, (*variable)?)))
}

/// Adds what the name leaves out: first from the variables, and then the defaults.
pub(super) fn fill_in(settings: &mut Settings, variable: impl Fn(&str) -> Option<String>) {
    let is = |settings: &Settings, key: &str, value: &str| settings.get(key).is_some_and(|it| it == value);
    if is(settings, "requiressl", "1") {
        settings.entry("sslmode".to_owned()).or_insert("require".to_owned());
    }
    // A name that has its own host does not rest on the service that the environment names for other programs.
    let has_host = settings.contains_key("host") || settings.contains_key("hostaddr");
    for (key, name) in variables().filter(|(key, _)| !(*key == "service" && has_host)) {
        if let Some(value) = variable(name) {
            settings.entry(key.to_owned()).or_insert(value);
        }
    }
    let implied = [
        ("sslmode", is(settings, "requiressl", "1").then(|| "require".to_owned())),
        ("sslmode", is(settings, "sslrootcert", "system").then(|| "verify-full".to_owned())),
        ("application_name", settings.get("fallback_application_name").cloned()),
    ];
    let implied = implied.into_iter().filter_map(|(key, value)| Some((key, value?)));
    for (key, value) in implied.chain(DEFAULTS.iter().map(|(key, value)| (*key, (*value).to_owned()))) {
        settings.entry(key.to_owned()).or_insert(value);
    }
}

/// Checks every setting, and gives the driver those that are its business.
pub(super) fn configure(settings: &Settings) -> Result<Config> {
    let mut text = String::new();
    for (key, value) in settings {
        let Some((_, variable, usage)) = SETTINGS.iter().find(|(known, ..)| known == key) else {
            let is_word = key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'_'));
            let key = if is_word { key.as_str() } else { "with an odd name" };
            return Err(invalid(format_args!("its setting {key} is unknown to PostgreSQL; leave it out")));
        };
        let source = variable.map(|name| format!(" (or {name})")).unwrap_or_default();
        let refused = |why: &str| Err(invalid(format_args!("its setting {key}{source} {why}")));
        let pair = format!("{key}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
        match usage {
            Driver if value.contains('\0') || pair.parse::<Config>().is_err() => {
                return refused("has a value that it cannot take");
            }
            Driver => text += &pair,
            OneOf(values, why) if !values.iter().any(|it| it.eq_ignore_ascii_case(value) && is_exact(it, value)) => {
                let colon = if why.is_empty() { "" } else { ": " };
                return refused(&format!("must be {}{colon}{why}", values.join(" or ")));
            }
            Refused(why) => return refused(&format!("is refused: {why}")),
            Ours | Unneeded | OneOf(..) => {}
        }
    }
    let get = |key: &str| settings.get(key).map_or("", String::as_str);
    if get("sslrootcert") == "system" && get("sslmode") != "verify-full" {
        return Err(invalid("anybody can get a certificate that sslrootcert=system trusts; use sslmode=verify-full"));
    }
    // The driver does not say how it signed in. But channel binding is only ever done with SCRAM.
    let allows_scram = get("require_auth").split(',').any(|method| method == "scram-sha-256");
    if settings.contains_key("require_auth") && !(allows_scram && get("channel_binding") == "require") {
        return Err(invalid(
            "its setting require_auth (or PGREQUIREAUTH) can be kept only as scram-sha-256, together with \
             channel_binding=require",
        ));
    }
    // As with libpq, there is no TLS on a Unix socket, whatever the mode.
    let is_socket = get("hostaddr").is_empty() && get("host").split(',').all(|host| host.starts_with('/'));
    let mode = match get("sslmode") {
        _ if is_socket => "disable",
        "disable" => "disable",
        "allow" | "prefer" => "prefer",
        _ => "require",
    };
    // A standby's answers may be old, so of several hosts only the primary will do.
    let config = format!("{text} sslmode={mode} target_session_attrs=read-write").parse::<Config>();
    let mut config = config.map_err(|_| invalid("its settings do not fit together"))?;
    let probes = get("keepalives_count").parse();
    // Zero asks for the system's own number.
    if let probes @ 1.. = probes.map_err(|_| invalid("its setting keepalives_count must be a whole number"))? {
        config.keepalives_retries(probes);
    }
    Ok(config)
}

/// libpq reads only versions of TLS without regard to case.
fn is_exact(known: &str, value: &str) -> bool {
    known == value || TLS_VERSIONS.contains(&known)
}
