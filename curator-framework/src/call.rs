//! One call from start to end: its deadline, its retries, and what it knows about its write.

use std::sync::Arc;

use tracing::Instrument;

use crate::retry::{Retries, RetryPolicy};
use crate::schema::Access;
use crate::{
    Curator, Deadline, Error, ErrorKind, Event, Lifecycle, NewNode, Outage, Outcome, Pending,
    Reply, Result, Session, Version, ZPath, unless,
};

/// What every builder holds.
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

    /// The call that `body` carries out on `path`, unless that is invalid or the client is closed.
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

/// The methods that every builder has, given its field `options`.
macro_rules! call_options {
    () => {
        /// Ends the call at `deadline`, in place of the client's operation timeout.
        pub fn deadline(mut self, deadline: impl Into<$crate::Deadline>) -> Self {
            self.options.deadline = Some(deadline.into());
            self
        }

        /// Ends the call `timeout` from now, in place of the client's operation timeout.
        pub fn timeout(self, timeout: std::time::Duration) -> Self {
            self.deadline(timeout)
        }

        /// Retries by `policy`, in place of the client's.
        pub fn retry_policy(mut self, policy: impl $crate::retry::RetryPolicy) -> Self {
            self.options.policy = Some(std::sync::Arc::new(policy));
            self
        }

        /// Gives the call no deadline, and lets it retry for as long as an [outage](crate::Outage)
        /// lasts. This suits the steps of a wait that has a deadline of its own.
        pub fn patient(self) -> Self {
            self.deadline($crate::Deadline::Never).retry_policy($crate::Outage::BACKOFF)
        }
    };
}

/// Makes a builder awaitable, given its method `fn run(self) -> Pending<Output>`.
macro_rules! awaitable {
    ($builder:ty => $output:ty) => {
        impl $builder {
            $crate::call::call_options!();

            /// Queues the call's first request now. The answer can be awaited later.
            #[doc(alias = "inBackground")]
            pub fn send(self) -> $crate::Pending<$output> {
                self.run().started()
            }
        }

        impl IntoFuture for $builder {
            type Output = $crate::Result<$output>;
            type IntoFuture = $crate::Pending<$output>;

            fn into_future(self) -> Self::IntoFuture {
                self.run()
            }
        }
    };
}

/// The methods of a builder that can write exactly once, given its field `receipts`.
macro_rules! once_options {
    () => {
        /// Applies the write [exactly once](crate#writes-and-lost-replies), and reports what became
        /// of it even if its reply is lost.
        pub fn once(self) -> Self {
            Self { once: true, ..self }
        }

        /// As [`once`](Self::once), with the write's slot where `receipts` says.
        pub fn receipts(self, receipts: &$crate::Receipts) -> Self {
            Self { once: true, receipts: Some(receipts.clone()), ..self }
        }
    };
}

pub(crate) use {awaitable, call_options, once_options};

pub(crate) struct Call {
    pub(crate) zk: Curator,
    pub(crate) deadline: Deadline,
    policy: Arc<dyn RetryPolicy>,
    retries: Retries,
    /// Whether an earlier attempt at the call's write may have been applied, or may still be.
    is_in_doubt: bool,
    /// Whether a read-only server's refusal is a reason to wait, rather than to fail.
    waits_for_quorum: bool,
    /// The slot of an exactly-once attempt whose outcome is not known yet.
    pub(crate) open_slot: Option<ZPath>,
}

/// What keeps a second copy of a write without a slot from being applied beside the first.
#[derive(Clone, Copy)]
pub(crate) enum Fence {
    /// Nothing, so the write is not sent again.
    None,
    /// All that the write does ends with its session, so it is sent again in a later one.
    Session,
}

impl Call {
    pub(crate) fn new(Options { zk, deadline, policy }: Options) -> Self {
        let deadline = deadline.unwrap_or_else(|| zk.default_deadline());
        let policy = policy.unwrap_or_else(|| match zk.is_background() {
            true => Arc::new(Outage::BACKOFF),
            false => zk.client().retry_policy().clone(),
        });
        Self {
            waits_for_quorum: zk.is_background(),
            zk,
            deadline,
            retries: Retries::new(policy.clone(), deadline),
            policy,
            is_in_doubt: false,
            open_slot: None,
        }
    }

    /// A call on `zk` with that view's deadline and retries.
    pub(crate) fn on(zk: &Curator) -> Self {
        Self::new(Options::new(zk))
    }

    /// Refuses what the client's schemas forbid.
    pub(crate) fn check(&self, path: &ZPath, access: Access<'_>) -> Result<()> {
        self.zk.schemas().check(path, access)
    }

    /// As [`check`](Self::check), for a node whose data is not yet compressed.
    pub(crate) fn check_create(&self, node: &NewNode) -> Result<()> {
        let access = Access::Create(node.mode(), &node.data, &node.acl);
        self.zk.schemas().check_as(&node.path_text(), node.path(), access)
    }

    /// A part of this call that runs beside others, on `zk`.
    pub(crate) fn fork(&self, zk: Curator) -> Self {
        let options =
            Options { zk, deadline: Some(self.deadline), policy: Some(self.policy.clone()) };
        Self { waits_for_quorum: self.waits_for_quorum, ..Self::new(options) }
    }

    /// Makes the call wait while its server is read-only.
    pub(crate) fn through_read_only(self) -> Self {
        Self { waits_for_quorum: true, ..self }
    }

    /// Marks `error` if the call's write may have been applied all the same.
    pub(crate) fn qualify(&self, error: Error) -> Error {
        if self.is_in_doubt { error.in_doubt() } else { error }
    }

    /// Sends a request until it is answered. It must be a read, or a write of which a second copy
    /// is refused or does no harm.
    pub(crate) async fn repeat<T>(&mut self, send: impl Fn(&Session) -> Reply<T>) -> Result<T> {
        let mut last = None;
        loop {
            let session = self.session().map_err(|error| error.after(&last))?;
            match send(&session).until(self.deadline).await {
                Ok(value) => return Ok(value),
                Err(error) => {
                    let error = last.insert(error.after(&last)).clone();
                    self.pause(&session, error).await?;
                }
            }
        }
    }

    /// Deletes a node whose name is never used again, if it exists.
    pub(crate) async fn discard(&mut self, path: &ZPath) -> Result<()> {
        let deleted = self.repeat(|session| session.delete(path, Version::Any)).await;
        unless(ErrorKind::NoNode, deleted).map(drop)
    }

    /// Sends a write until it is answered, or until its reply is lost and `fence` allows no repeat.
    pub(crate) async fn write<T>(
        &mut self,
        fence: Fence,
        send: impl Fn(&Session) -> Reply<T>,
    ) -> Result<T> {
        loop {
            let session = self.session()?;
            let error = match send(&session).until(self.deadline).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if error.may_have_written() {
                self.is_in_doubt = true;
                if !matches!(fence, Fence::Session) || session.end_reason().is_none() {
                    return Err(error);
                }
            }
            self.pause(&session, error).await?;
        }
    }

    /// Sends a write that names a version of `path` until it is answered. Only one copy can find
    /// that version, unless the node is deleted and made again, so a newer node gets no repeat.
    pub(crate) async fn write_versioned<T>(
        &mut self,
        path: &ZPath,
        send: impl Fn(&Session) -> Reply<T>,
    ) -> Result<T> {
        let newest_seen = self.zk.client().last_zxid();
        loop {
            let error = match self.write(Fence::None, &send).await {
                Err(error) if error.may_have_written() && error.kind().is_transient() => error,
                result => return result,
            };
            self.pause(&self.zk.session(), error.clone()).await?;
            self.repeat(Session::barrier).await?;
            let found = self.repeat(|session| session.exists(path)).await?;
            if found.is_none_or(|node| node.czxid > newest_seen) {
                return Err(error);
            }
        }
    }

    /// The session for the next attempt, unless the deadline has passed.
    pub(crate) fn session(&self) -> Result<Session> {
        match self.deadline.has_passed() {
            true => Err(self.qualify(Error::new(ErrorKind::Timeout, Outcome::NotSent))),
            false => Ok(self.zk.session()),
        }
    }

    /// Waits for the next attempt, unless `error` ends the call.
    pub(crate) async fn pause(&mut self, session: &Session, error: Error) -> Result<()> {
        let error = self.qualify(match error.kind() {
            ErrorKind::ReadOnly if self.waits_for_quorum => error.recast(ErrorKind::ConnectionLoss),
            _ => error,
        });
        if self.zk.is_pinned() && error.kind() == ErrorKind::SessionLost {
            return Err(error);
        }
        self.retries.pause(session, error).await
    }
}
