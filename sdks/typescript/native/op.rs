//! Rust futures as promises.

use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use napi::bindgen_prelude::{Either, Object, ToNapiValue};
use napi::{Env, Result};
use napi_derive::napi;
use onceward::Error;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;

use crate::values::raise;

/// A value, or a promise of it. napi throws an error only if the signature itself says `Result`.
pub type Op<'env, T> = Either<T, Object<'env>>;

static THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let mut threads = Builder::new_multi_thread();
    threads.worker_threads(2).thread_name("onceward").on_thread_start(onceward::driver::lend_thread);
    threads.enable_all().build()
});

pub fn tasks() -> Result<&'static Handle> {
    let refusal = |error| raise(Error::Invalid(format!("threads cannot be started: {error}")));
    THREADS.as_ref().map(Runtime::handle).map_err(refusal)
}

/// Does all of `work` on our threads.
pub fn spawn<T>(env: &Env, work: impl Future<Output = onceward::Result<T>> + Send + 'static) -> Result<Op<'_, T>>
where
    T: ToNapiValue + Send + 'static,
{
    let (tasks, (deferred, promise)) = (tasks()?, env.create_deferred()?);
    tasks.spawn(async move {
        let result = work.await;
        deferred.resolve(move |_| result.map_err(raise));
    });
    Ok(Either::B(promise))
}

/// Begins `work` here and now, so that the driver hears of calls in the order in which the agent made them.
pub fn begin<T>(env: &Env, work: impl Future<Output = onceward::Result<T>> + Send + 'static) -> Result<Op<'_, T>>
where
    T: ToNapiValue + Send + 'static,
{
    let (mut work, _inside) = (Box::pin(work), tasks()?.enter());
    match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result.map(Either::A).map_err(raise),
        Poll::Pending => spawn(env, work),
    }
}

/// Ends the wait for an operation that may take for ever.
#[napi]
pub struct Abort(watch::Sender<bool>);

#[napi]
impl Abort {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self(watch::Sender::new(false))
    }

    #[napi]
    pub fn fire(&self) {
        self.0.send_replace(true);
    }
}

impl Abort {
    pub fn guard<T, F>(&self, work: F) -> impl Future<Output = onceward::Result<T>> + use<T, F>
    where
        F: Future<Output = onceward::Result<T>>,
    {
        let mut fired = self.0.subscribe();
        let fired = async move { fired.wait_for(|fired| *fired).await.is_ok() };
        async move {
            tokio::select! {
                result = work => result,
                true = fired => Err(Error::Stopped),
            }
        }
    }
}
