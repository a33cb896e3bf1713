//! Where a database is, in the forms that libpq reads: a URL or `key=value` pairs, filled in from the `PG*` variables
//! and the password file. `settings` says what each setting means.
//!
//! No error here quotes what was given. In a name that cannot be read, any part may be a piece of the password.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use onceward_core::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_postgres::Config;

use super::settings::{self, Settings};

const DEFAULT_SCHEMA: &str = "onceward";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A schema in a database, and how to connect. It is shown as a URL with no password.
#[derive(Clone)]
pub struct Address {
    pub(super) config: Config,
    pub(super) schema: String,
    settings: Settings,
    shown: String,
}

pub(super) fn invalid(why: impl fmt::Display) -> Error {
    Error::Invalid(format!("the PostgreSQL store's name cannot be used: {why}"))
}

impl Address {
    /// Whether `store` is meant as the name of one.
    pub fn is_meant_by(store: &str) -> bool {
        let starts_with_a_key = store.split_once('=').is_some_and(|(key, _)| !key.contains(['/', '.']));
        let sets =
            |key: &str| store.split([' ', ';']).any(|word| word.to_ascii_lowercase().starts_with(&format!("{key}=")));
        after_scheme(store).is_some() || starts_with_a_key && settings::variables().any(|(key, _)| sets(key))
    }

    /// Reads `store`, with `variable` for the environment.
    pub fn parse(store: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut settings = after_scheme(store).map_or_else(|| read_pairs(store), read_url)?;
        settings.retain(|_, value| !value.is_empty());
        let shown = show(&settings);
        if shown.to_ascii_lowercase().contains("password%3d") {
            return Err(invalid("its password has run into another setting; check what separates them"));
        }
        settings::fill_in(&mut settings, &variable);
        if !settings.contains_key("host") {
            let socket = format!(".s.PGSQL.{}", settings.get("port").map_or("5432", String::as_str));
            let folder =
                ["/var/run/postgresql", "/tmp"].into_iter().find(|it| PathBuf::from(it).join(&socket).exists());
            let host = settings.get("hostaddr").cloned().unwrap_or(folder.unwrap_or("localhost").to_owned());
            settings.insert("host".to_owned(), host);
        }
        if let Some(password) = password_on_file(&settings, &variable).filter(|_| !settings.contains_key("password")) {
            settings.insert("password".to_owned(), password);
        }
        let schema = settings.get("schema").cloned().unwrap_or(DEFAULT_SCHEMA.to_owned());
        if schema.len() > 63 || !schema.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err(invalid("its schema must be up to 63 small letters, digits and underscores"));
        }
        Ok(Self { config: settings::configure(&settings)?, schema, settings, shown })
    }

    /// Which schema of which database it is, whoever connects and however.
    pub fn place(&self) -> String {
        let database = self.setting("dbname").or(self.setting("user"));
        let (host, port) = (self.setting("host").unwrap_or_default(), self.setting("port").unwrap_or("5432"));
        format!("{host}:{port}/{}/{}", database.unwrap_or_default(), self.schema)
    }

    pub(super) fn setting(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }

    /// Puts the schema in place of each `@`.
    pub(super) fn qualify(&self, sql: &str) -> String {
        sql.replace('@', &format!("\"{}\"", self.schema))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// A scheme such as SQLAlchemy's `postgresql+psycopg` is taken too.
fn after_scheme(store: &str) -> Option<&str> {
    let (scheme, rest) = store.trim().split_once("://")?;
    let scheme = scheme.split('+').next()?.to_ascii_lowercase();
    ["postgres", "postgresql"].contains(&scheme.as_str()).then_some(rest)
}

fn read_url(rest: &str) -> Result<Settings> {
    let garbled =
        || invalid("it is not postgres://USER:PASSWORD@HOST:PORT/DATABASE; in a password, write / ? % as %2F %3F %25");
    let decode = |text| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| garbled());
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (credentials, places) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for place in places.split(',') {
        let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, ""));
        if !port.is_empty() && port.parse::<u16>().is_err() {
            return Err(garbled());
        }
        hosts.push(decode(host.trim_start_matches('[').trim_end_matches(']'))?);
        ports.push(port);
    }
    let pairs: Vec<_> = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=')).collect();
    // An @ after the host is most likely the end of a password that had a / or a ? in it.
    let has_stray = |(key, value): &(&str, &str)| {
        key.contains('@') || value.contains('@') && !["user", "password", "sslpassword"].contains(key)
    };
    if database.contains('@') || pairs.iter().any(|pair| pair.as_ref().is_none_or(has_stray)) {
        return Err(garbled());
    }
    let ports = if ports.concat().is_empty() { String::new() } else { ports.join(",") };
    let fixed = [
        ("user", decode(user)?),
        ("password", decode(password)?),
        ("host", hosts.join(",")),
        ("port", ports),
        ("dbname", decode(database)?),
    ];
    let fixed = fixed.map(|(key, value)| Ok((key.to_owned(), value)));
    // libpq takes JDBC's way of asking for TLS too.
    let pairs =
        pairs.into_iter().flatten().map(|pair| if pair == ("ssl", "true") { ("sslmode", "require") } else { pair });
    fixed.into_iter().chain(pairs.map(|(key, value)| Ok((decode(key)?, decode(value)?)))).collect()
}

fn read_pairs(store: &str) -> Result<Settings> {
    let pair = |word: String| word.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    let settings = shlex::split(store).and_then(|words| words.into_iter().map(pair).collect());
    settings.ok_or_else(|| invalid("it is not KEY=VALUE pairs, with quotes round a value that has spaces"))
}

fn show(settings: &Settings) -> String {
    let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    let get = |key| settings.get(key).map_or("", String::as_str);
    let (hosts, ports): (Vec<_>, Vec<_>) = (get("host").split(',').collect(), get("port").split(',').collect());
    let place = |(index, host): (usize, &&str)| {
        let port = ports.get(index).or(ports.first()).filter(|port| !port.is_empty());
        let host = if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]") } else { escape(host) };
        port.map_or(host.clone(), |port| format!("{host}:{}", escape(port)))
    };
    let places: Vec<_> = hosts.iter().enumerate().map(place).collect();
    let user = settings.get("user").map(|user| escape(user) + "@").unwrap_or_default();
    let left_out = ["user", "password", "sslpassword", "host", "port", "dbname"];
    let others = settings.iter().filter(|(key, _)| !left_out.contains(&key.as_str()));
    let query: Vec<_> = others.map(|(key, value)| format!("{key}={}", escape(value).replace("%2F", "/"))).collect();
    let mark = if query.is_empty() { "" } else { "?" };
    format!("postgres://{user}{}/{}{mark}{}", places.join(","), escape(get("dbname")), query.join("&"))
}

/// Looks in `~/.pgpass`, whose lines are `host:port:database:user:password`, unless others can read it.
fn password_on_file(settings: &Settings, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let file = settings
        .get("passfile")
        .map(PathBuf::from)
        .or_else(|| Some(PathBuf::from(variable("HOME")?).join(".pgpass")))?;
    std::fs::metadata(&file).ok().filter(|it| it.is_file() && it.permissions().mode() & 0o077 == 0)?;
    let first = |key| settings.get(key).and_then(|list| list.split(',').next()).map(str::to_owned);
    let user = settings.get("user").cloned().or_else(|| variable("USER"))?;
    let host = first("host").filter(|host| !host.starts_with('/')).unwrap_or("localhost".to_owned());
    let wanted =
        [host, first("port").unwrap_or("5432".to_owned()), settings.get("dbname").unwrap_or(&user).clone(), user];
    std::fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let line = line.replace(r"\\", "\u{1}").replace(r"\:", "\u{2}");
        let mut fields = line.splitn(5, ':').map(|field| field.replace('\u{1}', r"\").replace('\u{2}', ":"));
        let fits = wanted.iter().all(|wanted| fields.next().is_some_and(|field| field == "*" || field == *wanted));
        fields.next().filter(|_| fits)
    })
}
