//! Rust futures, for blocking Python and for asyncio.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use onceward::Error;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::process::Owned;
use crate::values::raise;

/// How long a blocked thread goes without looking for Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);

/// A result that becomes a Python object once the interpreter asks for it.
type Answer = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Answer> + Send>>;

/// Work that Python has yet to wait for.
#[pyclass(frozen, generic)]
pub(crate) struct Op {
    tasks: Handle,
    stage: Owned<Arc<Mutex<Stage>>>,
    /// Whether it had its result as soon as it was made.
    #[pyo3(get)]
    is_immediate: bool,
}

#[derive(Default)]
enum Stage {
    New(Work),
    /// It is known to take a while, so there is no point in trying it on the interpreter's thread.
    Begun(Work),
    Running(AbortHandle),
    Done(Answer),
    #[default]
    Spent,
}

impl Op {
    pub(crate) fn new<T>(tasks: &Handle, work: impl Future<Output = onceward::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::at(tasks, Stage::New(Box::pin(async move { answer(work.await) })))
    }

    pub(crate) fn begun<T>(tasks: &Handle, work: impl Future<Output = onceward::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::at(tasks, Stage::Begun(Box::pin(async move { answer(work.await) })))
    }

    pub(crate) fn done<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        tasks: &Handle,
        it: onceward::Result<T>,
    ) -> Self {
        Self::at(tasks, Stage::Done(answer(it)))
    }

    fn at(tasks: &Handle, stage: Stage) -> Self {
        let is_immediate = matches!(stage, Stage::Done(_));
        Self { tasks: tasks.clone(), stage: Owned::new(Arc::new(Mutex::new(stage))), is_immediate }
    }

    fn take(&self) -> PyResult<Stage> {
        Ok(std::mem::take(&mut *self.stage.get().map_err(raise)?.lock()))
    }
}

fn answer<T: for<'py> IntoPyObject<'py> + Send + 'static>(result: onceward::Result<T>) -> Answer {
    Box::new(move |py| result.map_err(raise)?.into_py_any(py))
}

/// Something of the driver's, and the threads that its work runs on.
pub(crate) struct Shared<T> {
    pub(crate) thing: Owned<Arc<T>>,
    pub(crate) tasks: Handle,
}

impl<T> Shared<T> {
    pub(crate) fn new(thing: T, tasks: Handle) -> Self {
        Self { thing: Owned::new(Arc::new(thing)), tasks }
    }

    pub(crate) fn get(&self) -> PyResult<&Arc<T>> {
        self.thing.get().map_err(raise)
    }

    pub(crate) fn op<R, F>(&self, work: impl FnOnce(Arc<T>) -> F) -> PyResult<Op>
    where
        R: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = onceward::Result<R>> + Send + 'static,
    {
        Ok(Op::new(&self.tasks, work(Arc::clone(self.get()?))))
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Op {
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut work = match self.take()? {
            Stage::New(work) | Stage::Begun(work) => work,
            Stage::Done(answer) => return answer(py),
            Stage::Running(_) | Stage::Spent => return Err(raise(Error::Stopped)),
        };
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let poll = |work: &mut Work| {
            let _inside = self.tasks.enter();
            onceward::driver::while_blocked(|| work.as_mut().poll(&mut Context::from_waker(&waker)))
        };
        loop {
            let polled = py.detach(|| match poll(&mut work) {
                Poll::Pending => {
                    thread::park_timeout(SLICE);
                    poll(&mut work)
                }
                ready => ready,
            });
            match polled {
                Poll::Ready(answer) => return answer(py),
                Poll::Pending => py.check_signals()?,
            }
        }
    }

    fn start(&self, notifier: &Notifier, token: u64) -> PyResult<bool> {
        let shared = self.stage.get().map_err(raise)?;
        let mut stage = shared.lock();
        if let Stage::New(work) = &mut *stage {
            let _inside = self.tasks.enter();
            if let Poll::Ready(answer) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                *stage = Stage::Done(answer);
            }
        }
        let work = match std::mem::take(&mut *stage) {
            Stage::New(work) | Stage::Begun(work) => work,
            ended => {
                *stage = ended;
                return Ok(true);
            }
        };
        let (shared, notifier) = (Arc::clone(shared), Arc::clone(&notifier.0));
        let task = self.tasks.spawn(async move {
            let answer = work.await;
            *shared.lock() = Stage::Done(answer);
            notifier.notify(token);
        });
        *stage = Stage::Running(task.abort_handle());
        Ok(false)
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Stage::Done(answer) = self.take()? { answer(py) } else { Err(raise(Error::Stopped)) }
    }

    fn abort(&self) -> PyResult<()> {
        if let Stage::Running(task) = self.take()? {
            task.abort();
        }
        Ok(())
    }
}

/// Tells one event loop which of its operations have finished.
#[pyclass(frozen)]
pub(crate) struct Notifier(Arc<Wire>);

struct Wire {
    reading: UnixStream,
    writing: UnixStream,
    finished: Mutex<Vec<u64>>,
}

impl Wire {
    /// One byte is in the socket exactly while `finished` is not empty, so neither end ever blocks.
    fn notify(&self, token: u64) {
        let mut finished = self.finished.lock();
        if finished.is_empty() {
            (&self.writing).write_all(&[0]).ok();
        }
        finished.push(token);
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (reading, writing) = UnixStream::pair()?;
        Ok(Self(Arc::new(Wire { reading, writing, finished: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.reading.as_raw_fd()
    }

    fn drain(&self) -> PyResult<Vec<u64>> {
        let mut finished = self.0.finished.lock();
        if !finished.is_empty() {
            (&self.0.reading).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut finished))
    }
}
