//! Being asked to stop.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Takes over SIGINT and SIGTERM at once, and returns a future of the name of the first to come.
pub(crate) fn stop_requested() -> io::Result<impl Future<Output = &'static str>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => "SIGINT",
            _ = terminate.recv() => "SIGTERM",
        }
    })
}
