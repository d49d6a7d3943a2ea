//! The task that finishes clean-up which nobody is waiting for, and then closes the client.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{Curator, Deadline, Error, ErrorKind, Feed, Listener, Outcome, Pending, Result};

/// How long closing the client waits for clean-up.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A [deferred](Curator::defer) action waits between once and twice this long.
const DEFERRAL: Duration = Duration::from_millis(5);

type Job = BoxFuture<'static, ()>;
type Action = Box<dyn FnOnce() + Send>;

/// The way to hand clean-up jobs to the client's own task, the [`Worker`].
pub(crate) struct Background {
    /// The queue has no limit, because jobs come from `Drop`, which could not handle a refusal.
    /// Each job belongs to a guard or a call, so their number bounds it.
    jobs: mpsc::UnboundedSender<Job>,
    /// Holds the actions of the last two [`DEFERRAL`]s.
    deferred: mpsc::UnboundedSender<Action>,
    errors: Feed<Error>,
    pub(crate) closing: CancellationToken,
    pub(crate) stopped: CancellationToken,
}

/// The client's own task. It runs all clean-up jobs side by side until the client starts to close.
/// It then gives them [`DRAIN_TIMEOUT`] to finish, and closes the session.
pub(crate) struct Worker(mpsc::UnboundedReceiver<Job>, mpsc::UnboundedReceiver<Action>);

impl Background {
    pub(crate) fn new() -> (Self, Worker) {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let (deferred, actions) = mpsc::unbounded_channel();
        let (closing, stopped) = Default::default();
        (Self { jobs, deferred, errors: Feed::default(), closing, stopped }, Worker(inbox, actions))
    }
}

/// Ends the client's streams when the worker ends. As this happens on drop, it also covers a
/// runtime that shuts down.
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
        let (Self(mut inbox, mut actions), on_stop) = (self, OnStop(zk));
        async move {
            let (zk, client) = (&on_stop.0, on_stop.0.client());
            let mut jobs = FuturesUnordered::new();
            let mut next_actions = Vec::new();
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
                () = run_deferred(&mut actions, &mut next_actions) => {}
            }
            actions.close();
            while actions.recv_many(&mut next_actions, usize::MAX).await > 0 {}
            next_actions.into_iter().for_each(run_action);
            let clean_up = async {
                drain(&mut inbox, &mut jobs).await;
                zk.shared().slots.close(zk).await;
                drain(&mut inbox, &mut jobs).await;
            };
            Deadline::after(DRAIN_TIMEOUT).run(clean_up).await;
            client.close().await;
            // The remaining jobs fail now that the client is closed. Running them lets them report
            // what they could not clean up.
            Deadline::after(DRAIN_TIMEOUT).run(drain(&mut inbox, &mut jobs)).await;
        }
    }
}

/// Runs deferred actions in batches, so that one timer serves however many there are.
async fn run_deferred(actions: &mut mpsc::UnboundedReceiver<Action>, batch: &mut Vec<Action>) {
    while actions.recv_many(batch, usize::MAX).await > 0 {
        tokio::time::sleep(DEFERRAL).await;
        batch.drain(..).for_each(run_action);
    }
}

fn run_action(action: Action) {
    if std::panic::catch_unwind(AssertUnwindSafe(action)).is_err() {
        tracing::error!("a deferred action panicked");
    }
}

/// Runs jobs until there is none left.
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
    /// Runs a clean-up job to its end, whether or not anybody waits for it. It is meant to be
    /// called from `Drop`.
    ///
    /// `job` gets a copy of this view. Calls on that copy have no deadline. They retry until the
    /// client closes or, if the view is [`pinned`](Self::pinned), until its session ends. The job
    /// must use no other view, because any other would keep the client open.
    ///
    /// The job's first request is queued before this returns. The rest runs on the client's own
    /// task, so the job must not block. [`close`](Self::close) waits for it.
    ///
    /// The result goes to the returned future. If that was dropped, an error goes to
    /// [`background_errors`](Self::background_errors) instead, unless it only says that a pinned
    /// session has ended.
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
        // If the worker has ended, the job is dropped and the receiver fails. A job that the worker
        // had accepted may have written something by then.
        let was_taken = self.shared().background.jobs.send(job.boxed()).is_ok();
        receiver.map(move |result| {
            let closed = || Error::new(ErrorKind::Closed, Outcome::NotSent);
            result.unwrap_or_else(|_| Err(if was_taken { closed().in_doubt() } else { closed() }))
        })
    }

    /// Runs `action` on the client's own task in 5 to 10 ms, or at once if the client is closing.
    ///
    /// It suits work that is often unnecessary a moment later, such as watching the node of a lock that
    /// may be released at once. It costs no task, timer or wake-up of its own. `action` must not block.
    pub fn defer(&self, action: impl FnOnce() + Send + 'static) {
        if let Err(refused) = self.shared().background.deferred.send(Box::new(action)) {
            (refused.0)();
        }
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
