//! Somewhere for a new store.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use onceward_store::{Address, Postgres, Purpose, Sqlite, Store};
use tempfile::TempDir;

/// A PostgreSQL server and its URL. It stops when this process ends and so closes its input.
static SERVER: LazyLock<(Child, String)> = LazyLock::new(|| {
    let starter = concat!(env!("CARGO_MANIFEST_DIR"), "/../../sdks/python/tests/postgres.py");
    let mut child = Command::new("python3").arg(starter).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("PostgreSQL starts").unwrap();
    (child, url)
});

pub(crate) enum Place {
    Sqlite(TempDir),
    Postgres(String),
}

impl Place {
    pub(crate) fn sqlite() -> Self {
        Self::Sqlite(TempDir::new().unwrap())
    }

    pub(crate) fn postgres() -> Self {
        static SCHEMAS: AtomicU32 = AtomicU32::new(0);
        Self::Postgres(format!("{}?schema=s{}", SERVER.1, SCHEMAS.fetch_add(1, Ordering::SeqCst)))
    }

    /// Another handle on the store, as another process would have.
    pub(crate) async fn open(&self) -> Arc<dyn Store> {
        match self {
            Self::Sqlite(folder) => {
                Arc::new(Sqlite::open(&folder.path().join("new folder/store"), Purpose::Make).unwrap())
            }
            Self::Postgres(url) => {
                let address = Address::parse(url, |_| None).unwrap();
                Arc::new(
                    Postgres::open(address, Purpose::Make, Duration::from_secs(30), Arc::new(|_, _| ())).await.unwrap(),
                )
            }
        }
    }
}

/// Runs each test on both databases.
macro_rules! on_both {
    ($($test:ident,)*) => {
        $crate::place::on_both!(@sqlite $($test)*);
        $crate::place::on_both!(@postgres $($test)*);
    };
    (@$database:ident $($test:ident)*) => {
        mod $database {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test(super::Place::$database()).await;
            }
        )*}
    };
}
pub(crate) use on_both;
