//! The task that finishes clean-up which nobody is waiting for, and then closes the client.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{Curator, Deadline, Error, ErrorKind, Feed, Listener, Outcome, Pending, Result};

/// How long clean-up may hold up closing.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

type Job = BoxFuture<'static, ()>;

pub(crate) struct Background {
    /// Each job stands for a guard or a call that existed, which bounds the queue. A job cannot be
    /// refused, as `Drop` has nobody to tell.
    jobs: mpsc::UnboundedSender<Job>,
    errors: Feed<Error>,
    pub(crate) closing: CancellationToken,
    pub(crate) stopped: CancellationToken,
}

pub(crate) struct Worker(mpsc::UnboundedReceiver<Job>);

impl Background {
    pub(crate) fn new() -> (Self, Worker) {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let (closing, stopped) = Default::default();
        (Self { jobs, errors: Feed::default(), closing, stopped }, Worker(inbox))
    }
}

/// Ends the client's streams when its task ends, as it also does when the runtime shuts down.
struct OnStop(Curator);

impl Drop for OnStop {
    fn drop(&mut self) {
        let Background { errors, closing, stopped, .. } = &self.0.shared().background;
        self.0.shared().operations.close();
        errors.close();
        closing.cancel();
        stopped.cancel();
    }
}

impl Worker {
    pub(crate) fn run(self, zk: Curator) -> impl Future<Output = ()> {
        let (Self(mut inbox), on_stop) = (self, OnStop(zk));
        async move {
            let (zk, client) = (&on_stop.0, on_stop.0.client());
            let mut jobs = FuturesUnordered::new();
            let work = async {
                loop {
                    tokio::select! {
                        biased;
                        Some(()) = jobs.next() => {}
                        Some(job) = inbox.recv() => jobs.push(job),
                    }
                }
            };
            tokio::select! {
                biased;
                () = zk.closing() => {}
                () = client.closed() => {}
                () = work => {}
            }
            let clean_up = async {
                drain(&mut inbox, &mut jobs).await;
                zk.shared().slots.close(zk).await;
                drain(&mut inbox, &mut jobs).await;
            };
            Deadline::after(DRAIN_TIMEOUT).run(clean_up).await;
            client.close().await;
            // What is left fails now, and reports what it could not clean up.
            Deadline::after(DRAIN_TIMEOUT).run(drain(&mut inbox, &mut jobs)).await;
        }
    }
}

async fn drain(inbox: &mut mpsc::UnboundedReceiver<Job>, jobs: &mut FuturesUnordered<Job>) {
    while !(jobs.is_empty() && inbox.is_empty()) {
        tokio::select! {
            biased;
            Some(()) = jobs.next() => {}
            Some(job) = inbox.recv() => jobs.push(job),
        }
    }
}

impl Curator {
    /// Runs clean-up to its end, whether or not anybody waits for it. This is what `Drop` calls.
    ///
    /// `job` gets a copy of this view on which calls have no deadline and retry until the client
    /// closes or, on a [`pinned`](Self::pinned) view, until the session ends. It must use no other
    /// view, or it keeps the client open. Its first request is queued before this returns, and the
    /// rest runs on the client's own task, which it must not block. [`close`](Self::close) waits for it.
    ///
    /// The result goes to the returned future or, if that was dropped, an error goes to
    /// [`background_errors`](Self::background_errors). The end of a pinned session is no such error.
    pub fn in_background<T, F, J>(
        &self,
        job: J,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F, J>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
        J: FnOnce(Self) -> F,
    {
        let zk = self.for_background();
        let (sender, receiver) = oneshot::channel();
        let job = Pending::new(job(zk.clone())).started();
        let job = async move {
            match AssertUnwindSafe(job).catch_unwind().await.map(|result| sender.send(result)) {
                Ok(Err(Err(error))) => {
                    let has_ended =
                        matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::Closed);
                    if !(has_ended && zk.is_pinned()) {
                        zk.report_background_error(error);
                    }
                }
                Ok(_) => {}
                Err(_) => tracing::error!("a clean-up job panicked"),
            }
        };
        // Once the task is gone the job is dropped, which its receiver reports. A job that the
        // task took may have written by then.
        let was_taken = self.shared().background.jobs.send(job.boxed()).is_ok();
        receiver.map(move |result| {
            let closed = || Error::new(ErrorKind::Closed, Outcome::NotSent);
            result.unwrap_or_else(|_| Err(if was_taken { closed().in_doubt() } else { closed() }))
        })
    }

    /// Every failure of work that has no caller to tell, from now until the client closes.
    #[doc(alias = "UnhandledErrorListener")]
    pub fn background_errors(&self) -> Listener<Error> {
        self.shared().background.errors.subscribe(None, |error| Some(error.clone()))
    }

    /// Logs `error` and hands it to [`background_errors`](Self::background_errors).
    pub fn report_background_error(&self, error: Error) {
        tracing::warn!(%error, "background work failed");
        self.shared().background.errors.publish(|| error);
    }
}
