//! Callbacks, for code that would rather be called than poll a stream.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::{FutureExt, Stream, StreamExt};
use tokio_util::task::AbortOnDropHandle;

use crate::{ConnectionState, Curator, Error, Event, Lagged, Pending, Result};

/// A function that is called with each item of a stream, on a task of its own. Dropping this
/// stops the calls and drops the stream; a call that is running finishes.
///
/// ```
/// # use curator_framework::Callback;
/// # use curator_framework::Curator;
/// # async fn run(zk: Curator) -> curator_framework::Result<()> {
/// let _states = zk.on_connection_state(|state| println!("{state:?}"));
/// let _changes = Callback::new(zk.watcher("/config").await?, |notice| println!("{notice:?}"));
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Calls are made one at a time, in order, and must not block the thread. If a call panics, the
/// panic is logged and the next item is still delivered.
#[doc(alias = "Listenable")]
#[derive(Debug)]
#[must_use = "dropping a callback stops it; `detach` keeps it"]
pub struct Callback(AbortOnDropHandle<()>);

impl Callback {
    /// Calls `callback` with each item of `stream`.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn new<S>(stream: S, mut callback: impl FnMut(S::Item) + Send + 'static) -> Self
    where
        S: Stream + Send + 'static,
    {
        let calls = stream.for_each(move |item| {
            if catch_unwind(AssertUnwindSafe(|| callback(item))).is_err() {
                tracing::error!("a callback panicked");
            }
            // Yield after each item. Otherwise a stream that is always ready would block the
            // thread, and the task could never be aborted.
            tokio::task::yield_now()
        });
        Self(AbortOnDropHandle::new(tokio::spawn(calls)))
    }

    /// Lets the calls go on until the stream ends. If the function holds a [`Curator`], the client
    /// then stays open until [`Curator::close`] is called.
    pub fn detach(self) {
        self.0.detach();
    }
}

impl Curator {
    /// Calls `callback` with each of the [`connection_states`](Self::connection_states).
    pub fn on_connection_state(
        &self,
        callback: impl FnMut(Result<ConnectionState, Lagged>) + Send + 'static,
    ) -> Callback {
        Callback::new(self.connection_states(), callback)
    }

    /// Calls `callback` with each of the [`events`](Self::events).
    pub fn on_event(
        &self,
        callback: impl FnMut(Result<Event, Lagged>) + Send + 'static,
    ) -> Callback {
        Callback::new(self.events(), callback)
    }

    /// Calls `callback` with each of the [`background_errors`](Self::background_errors).
    pub fn on_background_error(
        &self,
        callback: impl FnMut(Result<Error, Lagged>) + Send + 'static,
    ) -> Callback {
        Callback::new(self.background_errors(), callback)
    }
}

impl<T: 'static> Pending<T> {
    /// Runs the call on a task of its own, and calls `callback` with its result.
    #[doc(alias = "BackgroundCallback")]
    pub fn on_done(self, callback: impl FnOnce(Result<T>) + Send + 'static) -> Callback {
        Callback(AbortOnDropHandle::new(tokio::spawn(self.map(callback))))
    }
}
