//! The future of a call.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};

use crate::Result;

/// The future of a call. If it came from `send()`, the call's first request is already queued. Any
/// further steps and retries run only while the future is polled.
#[must_use = "dropping a call cancels it"]
pub struct Pending<T>(BoxFuture<'static, Result<T>>);

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// Runs the call up to its first wait, which queues its first request.
    pub(crate) fn started(mut self) -> Self {
        match self.0.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => Self::new(ready(result)),
            Poll::Pending => self,
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.poll_unpin(cx)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
