//! One call from start to end: its deadline, its retries, and what it knows about its write.

use std::sync::Arc;

use tracing::Instrument;

use crate::lookup::{Lookup, Verdict, Write};
use crate::retry::{Retries, RetryPolicy};
use crate::schema::Access;
use crate::{
    Curator, Deadline, Error, ErrorKind, Event, Lifecycle, NewNode, Outage, Outcome, Pending,
    Reply, Result, Session, Version, ZPath, Zxid, unless,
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

pub(crate) use {awaitable, call_options};

pub(crate) struct Call {
    pub(crate) zk: Curator,
    pub(crate) deadline: Deadline,
    policy: Arc<dyn RetryPolicy>,
    retries: Retries,
    /// Set while an attempt at the call's write may have been applied, to a zxid before it.
    doubt: Option<Zxid>,
}

impl Call {
    pub(crate) fn new(Options { zk, deadline, policy }: Options) -> Self {
        let deadline = deadline.unwrap_or_else(|| zk.default_deadline());
        let policy = policy.unwrap_or_else(|| match zk.is_background() {
            true => Arc::new(Outage::BACKOFF),
            false => zk.client().retry_policy().clone(),
        });
        Self { zk, deadline, retries: Retries::new(policy.clone(), deadline), policy, doubt: None }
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
        Self::new(Options { zk, deadline: Some(self.deadline), policy: Some(self.policy.clone()) })
    }

    /// Marks `error` if the call's write may have been applied all the same.
    pub(crate) fn qualify(&self, error: Error) -> Error {
        if self.doubt.is_some() { error.in_doubt() } else { error }
    }

    /// Sends a request that is harmless to repeat, until it is answered.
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

    /// Deletes whichever node is at `path`, if any.
    pub(crate) async fn discard(&mut self, path: &ZPath) -> Result<()> {
        let deleted = self.repeat(|session| session.delete(path, Version::Any)).await;
        unless(ErrorKind::NoNode, deleted).map(drop)
    }

    /// Whether an earlier attempt at the call's write may have been applied, or may still be.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Sends a write until it is answered, or has turned out to be applied.
    pub(crate) async fn write<W: Write>(&mut self, write: &W) -> Result<W::Output> {
        loop {
            let session = self.session()?;
            let after = self.zk.client().last_zxid();
            let mut error = match write.send(&session).until(self.deadline).await {
                Ok(output) => return Ok(write.output(output)),
                Err(error) => error,
            };
            if error.may_have_written() {
                let (earlier, after) = (self.doubt, self.doubt.unwrap_or(after));
                let verdict = match error.kind().is_transient() {
                    true => self.look_up(write, &session, after).await,
                    false => Ok(Verdict::Unclear),
                };
                self.doubt = match verdict {
                    Ok(Verdict::Applied(_) | Verdict::NotApplied) => earlier,
                    Ok(Verdict::Harmless | Verdict::Unclear) | Err(_) => Some(after),
                };
                match verdict {
                    Ok(Verdict::Applied(output)) => return Ok(output),
                    Ok(Verdict::NotApplied) => error = restate(&error, error.kind()),
                    Ok(Verdict::Harmless) => {}
                    Ok(Verdict::Unclear) => return Err(self.qualify(error)),
                    Err(cause) => {
                        if matches!(cause.kind(), ErrorKind::Timeout | ErrorKind::Closed) {
                            error = restate(&error, cause.kind());
                        }
                        return Err(self.qualify(error.with_source(cause)));
                    }
                }
            }
            self.pause(&session, error).await?;
        }
    }

    /// Finds out what became of a write that got no reply. That is done in whichever session is
    /// current, even for a pinned view.
    async fn look_up<W: Write>(
        &mut self,
        write: &W,
        sent_in: &Session,
        after: Zxid,
    ) -> Result<Verdict<W::Output>> {
        loop {
            let session = self.zk.client().session();
            let is_same_session = session.is_same(sent_in);
            if write.ends_with_session() && !is_same_session {
                return Ok(Verdict::Harmless);
            }
            let is_final = is_same_session && !self.is_in_doubt();
            let lookup = Lookup { session, deadline: self.deadline, after, is_final };
            match lookup.settle(write).await {
                Err(error) => self.retries.pause(&lookup.session, wait_for_quorum(error)).await?,
                verdict => return verdict,
            }
        }
    }

    fn session(&self) -> Result<Session> {
        match self.deadline.has_passed() {
            true => Err(self.qualify(Error::new(ErrorKind::Timeout, Outcome::NotSent))),
            false => Ok(self.zk.session()),
        }
    }

    /// Waits for the next attempt, unless `error` ends the call.
    async fn pause(&mut self, session: &Session, mut error: Error) -> Result<()> {
        if self.zk.is_pinned() && error.kind() == ErrorKind::SessionLost {
            return Err(self.qualify(error));
        }
        if self.zk.is_background() {
            error = wait_for_quorum(error);
        }
        self.retries.pause(session, error).await.map_err(|error| self.qualify(error))
    }
}

/// An error of `kind` about the same path, for a request that changed nothing.
pub(crate) fn restate(error: &Error, kind: ErrorKind) -> Error {
    error.path().cloned().into_iter().fold(Error::new(kind, Outcome::NotSent), Error::with_path)
}

/// Makes a read-only server's refusal a reason to wait.
fn wait_for_quorum(error: Error) -> Error {
    match error.kind() {
        ErrorKind::ReadOnly => {
            Error::new(ErrorKind::ConnectionLoss, Outcome::Refused).with_source(error)
        }
        _ => error,
    }
}
