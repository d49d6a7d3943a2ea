//! The settings that every builder has, and how a builder turns into a call.

use std::sync::Arc;

use tracing::Instrument;

use super::Call;
use crate::retry::RetryPolicy;
use crate::{
    Curator, Deadline, Error, ErrorKind, Event, Lifecycle, Outcome, Pending, Result, ZPath,
};

/// The view, deadline and retry policy that every builder holds. `None` stands for the view's
/// default.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) zk: Curator,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) policy: Option<Arc<dyn RetryPolicy>>,
}

impl Options {
    pub(crate) fn new(zk: &Curator) -> Self {
        Self { zk: zk.clone(), deadline: None, policy: None }
    }

    /// The future that runs `body` as a call on `path`, and then reports the call to the client's
    /// event listeners. It fails at once if the path is invalid or the client is closing.
    pub(crate) fn run<T, F>(
        self,
        operation: &'static str,
        path: Result<ZPath>,
        body: impl FnOnce(Call, ZPath) -> F + Send + 'static,
    ) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        Pending::new(async move {
            let (zk, path) = (self.zk.clone(), path?);
            let result = if zk.is_background() || zk.lifecycle() == Lifecycle::Started {
                let span = tracing::debug_span!("curator", operation, %path);
                body(Call::new(self), path.clone()).instrument(span).await
            } else {
                Err(Error::new(ErrorKind::Closed, Outcome::NotSent).with_path(path.clone()))
            };
            zk.shared().operations.publish(|| Event::Operation {
                operation,
                path: zk.namespace().join(&path),
                failure: result.as_ref().err().map(|error| (error.kind(), error.outcome())),
            });
            result
        })
    }
}

impl Call {
    pub(crate) fn new(Options { zk, deadline, policy }: Options) -> Self {
        Self::with(zk, deadline, policy)
    }
}
