//! The caller's end of a request.

use std::fmt;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::exchange::{Answer, Exchange, Progress};
use crate::request::{Request, Response};
use crate::{Deadline, Error, ErrorKind, Op, Outcome, Result, ZPath};

/// Turns an answer into what the caller asked for, with paths relative to the given root.
/// `None` means that the answer does not fit the request.
pub(super) type Convert<T> = fn(Answer, &ZPath) -> Option<T>;

/// The future answer to a request that is already queued.
///
/// # Cancel safety
/// If it is dropped before the request has left, the request is never sent. After that a write
/// may still be applied, and a watch that a read sets is removed again.
#[must_use = "dropping a reply cancels its request, unless that has already left"]
pub struct Reply<T> {
    exchange: Arc<Exchange>,
    convert: Convert<T>,
    /// Whether the request's progress is `Over`, so that dropping the reply has nothing to do.
    is_over: bool,
}

impl<T> Reply<T> {
    pub(super) fn new(exchange: Arc<Exchange>, convert: Convert<T>) -> Self {
        Self { exchange, convert, is_over: false }
    }

    /// Waits for the answer until `deadline`.
    ///
    /// # Errors
    /// The request's own, or [`ErrorKind::Timeout`] with an outcome that says whether it had left.
    pub async fn until(mut self, deadline: impl Into<Deadline>) -> Result<T> {
        match deadline.into().run(&mut self).await {
            Some(result) => result,
            None => self.time_out(),
        }
    }

    fn time_out(&mut self) -> Result<T> {
        let timeout = |outcome| Error::new(ErrorKind::Timeout, outcome);
        let (progress, Exchange { session, request, .. }) = (self.withdraw(), &*self.exchange);
        self.present(match progress {
            Progress::Answered(result) => result,
            Progress::Sent if request.is_write() => Err(timeout(Outcome::Unknown).in_doubt()),
            Progress::Sent | Progress::Over => Err(timeout(Outcome::Unknown)),
            Progress::Queued => Err(session.shared.explain(timeout(Outcome::NotSent))),
        })
    }

    /// Cancels the request if it has not left yet, and returns `None`. Otherwise it returns the reply
    /// unchanged, so that clean-up can await it and learn what the request did.
    pub fn cancel_unless_sent(self) -> Option<Self> {
        let mut state = self.exchange.state.lock();
        if !matches!(state.progress, Progress::Queued) {
            drop(state);
            return Some(self);
        }
        state.progress = Progress::Over;
        drop(state);
        self.exchange.session.core.outbox.cancelled(self.exchange.weight);
        None
    }

    /// Gives up the request, and returns how far it had got.
    fn withdraw(&mut self) -> Progress {
        self.is_over = true;
        let mut state = self.exchange.state.lock();
        let progress = mem::replace(&mut state.progress, Progress::Over);
        // A waker that stayed here would keep its task's memory for as long as the call is queued.
        let _caller = state.caller.take();
        drop(state);
        if matches!(progress, Progress::Queued) {
            self.exchange.session.core.outbox.cancelled(self.exchange.weight);
        }
        progress
    }

    /// Converts a result to the caller's type and the caller's paths.
    fn present(&self, result: Result<Answer>) -> Result<T> {
        let Exchange { session, request, .. } = &*self.exchange;
        let mut answer = result.map_err(|error| describe(&self.exchange, error))?;
        if let (Response::MultiRead(results), Request::MultiRead(reads)) = (&mut answer.0, request)
        {
            for (result, read) in results.iter_mut().zip(reads) {
                if let Err(error) = result
                    && let Some(path) = read.path().relative_to(&session.root)
                {
                    *error = error.clone().with_path(path);
                }
            }
        }
        (self.convert)(answer, &session.root).ok_or_else(|| {
            let error = Error::new(ErrorKind::InvalidData, Outcome::Unknown)
                .with_detail("the reply does not fit the request");
            describe(&self.exchange, if request.is_write() { error.in_doubt() } else { error })
        })
    }
}

/// Adds to `error` the path that the caller named, and other facts that the driver does not have.
fn describe(Exchange { session, request, .. }: &Exchange, mut error: Error) -> Error {
    // The connection of a closing client may break before the server has answered.
    if error.kind() == ErrorKind::ConnectionLoss && session.shared.closed.is_cancelled() {
        error = error.recast(ErrorKind::Closed);
    }
    let chroot = &session.shared.settings.chroot;
    if error.kind() == ErrorKind::NoNode && !chroot.is_root() && !session.root.is_root() {
        error = error.with_detail(format!("under the chroot {chroot}"));
    }
    let path = match (request, error.operation()) {
        (Request::Multi(ops), Some(index)) => ops.get(index).map(Op::path),
        _ => request.path(),
    };
    match path.and_then(|path| path.relative_to(&session.root)) {
        Some(path) => error.with_path(path),
        None => error,
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.exchange.state.lock();
        if !matches!(state.progress, Progress::Answered(_)) {
            if state.caller.as_ref().is_none_or(|caller| !caller.will_wake(cx.waker())) {
                state.caller = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        let Progress::Answered(result) = mem::replace(&mut state.progress, Progress::Over) else {
            unreachable!("the answer is there")
        };
        drop(state);
        self.is_over = true;
        Poll::Ready(self.present(result))
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if !self.is_over {
            self.withdraw();
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("session", &self.exchange.session).finish_non_exhaustive()
    }
}
