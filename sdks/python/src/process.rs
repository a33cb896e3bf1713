//! What belongs to one process, and must be left alone after `fork()`.
//!
//! A forked child has our memory and none of our threads. It also has SQLite's belief that it holds the parent's file
//! locks, which it does not. So a child may use a store only if its parent had none open.

use onceward::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

/// The process that started the threads, their handle, and how many stores are open.
static STARTED: Mutex<Option<(u32, Handle, usize)>> = Mutex::new(None);

fn forked() -> Error {
    Error::Invalid(
        "this process was forked while a Runtime was open, and cannot use Onceward; open the Runtime after the fork, \
         close it before, or start processes with multiprocessing's \"spawn\" method"
            .to_owned(),
    )
}

/// Counts as an open store until it is dropped.
pub(crate) struct Opening(pub(crate) Handle);

impl Opening {
    /// Starts this process's threads, if this is its first store. Callers hold the GIL, so no fork finds the lock held.
    pub(crate) fn new() -> Result<Self> {
        let mut started = STARTED.lock();
        let (handle, open) = match &*started {
            Some((pid, handle, open)) if *pid == std::process::id() => (handle.clone(), *open),
            Some((_, _, 1..)) => return Err(forked()),
            _ => {
                let runtime = Builder::new_multi_thread()
                    .worker_threads(2)
                    .thread_name("onceward")
                    .on_thread_start(onceward::driver::lend_thread)
                    .enable_all()
                    .build();
                let runtime = runtime.map_err(|error| Error::Invalid(format!("threads cannot be started: {error}")))?;
                (Box::leak(Box::new(runtime)).handle().clone(), 0)
            }
        };
        // Dropping a parent's handle could wait for threads that this process does not have.
        std::mem::forget(started.replace((std::process::id(), handle.clone(), open + 1)).filter(|_| open == 0));
        Ok(Self(handle))
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        if let Some((_, _, open)) = &mut *STARTED.lock() {
            *open -= 1;
        }
    }
}

/// A thing that only the process that made it may use or drop.
pub(crate) struct Owned<T> {
    made_in: forkguard::Guard,
    thing: Option<T>,
}

impl<T> Owned<T> {
    pub(crate) fn new(thing: T) -> Self {
        Self { made_in: forkguard::new(), thing: Some(thing) }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        self.thing.as_ref().filter(|_| !self.is_inherited()).ok_or_else(forked)
    }

    /// This is asked many times for each call, and so must not ask the kernel for the process's id.
    fn is_inherited(&self) -> bool {
        self.made_in.clone().detected_fork()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.thing.take());
        }
    }
}
