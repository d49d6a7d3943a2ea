//! One call from start to end: its deadline, its retries, and what it knows about its write.

mod methods;
mod options;

use std::sync::{Arc, LazyLock};

pub(crate) use methods::{awaitable, call_options, once_options};
pub(crate) use options::Options;

use crate::retry::{Retries, RetryPolicy};
use crate::schema::Access;
use crate::{
    Curator, Deadline, Error, ErrorKind, NewNode, Outage, Outcome, Reply, Result, Session, Version,
    ZPath, unless,
};

/// The retry policy of calls that go on for as long as an outage lasts.
pub(crate) fn patient_policy() -> Arc<dyn RetryPolicy> {
    static POLICY: LazyLock<Arc<dyn RetryPolicy>> = LazyLock::new(|| Arc::new(Outage::BACKOFF));
    POLICY.clone()
}

/// One running call. It may send several requests, which share one deadline and one budget of
/// retries.
///
/// Each step of a call picks the method that says when its request may be sent again:
///
/// | Method | For | After a lost reply |
/// |---|---|---|
/// | [`repeat`](Self::repeat) | reads, and writes that are harmless to repeat | sends again |
/// | [`write`](Self::write) | other writes | fails, unless its [`Fence`] allows a repeat |
/// | [`write_versioned`](Self::write_versioned) | writes that name a version | sends again to the same node |
/// | `once`, in `once/` | exactly-once writes | asks the write slot what happened |
///
/// # Invariants
/// - Each attempt runs in the session that is current when it starts. On a pinned view, the end of
///   the session ends the call.
/// - No attempt starts after the deadline.
/// - Once an attempt by `write` may have been applied, every later error of the call says that the
///   outcome is unknown.
pub(crate) struct Call {
    pub(crate) zk: Curator,
    pub(crate) deadline: Deadline,
    policy: Arc<dyn RetryPolicy>,
    retries: Retries,
    /// Whether an earlier attempt at the call's write may have been applied, or may still be.
    is_in_doubt: bool,
    /// Whether a read-only server's refusal is a reason to wait, rather than to fail.
    waits_for_quorum: bool,
    /// The write slot of an exactly-once attempt whose outcome is not known yet.
    pub(crate) open_slot: Option<ZPath>,
}

/// Why it is safe, if it is, to send a write again that has no write slot and whose reply was lost.
#[derive(Clone, Copy)]
pub(crate) enum Fence {
    /// It is not safe, so the write is not sent again.
    None,
    /// Everything that the write creates is ephemeral. Once its session has ended, it can be sent
    /// again in the next.
    Session,
}

impl Call {
    /// Starts a call. Without a `deadline` or a `policy`, it takes that of the view.
    fn with(zk: Curator, deadline: Option<Deadline>, policy: Option<Arc<dyn RetryPolicy>>) -> Self {
        let deadline = deadline.unwrap_or_else(|| zk.default_deadline());
        let policy = policy.unwrap_or_else(|| match zk.is_background() {
            true => patient_policy(),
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
        Self::with(zk.clone(), None, None)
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

    /// A call on `zk` with the same deadline and retry policy, for a step that runs beside others.
    pub(crate) fn fork(&self, zk: Curator) -> Self {
        let fork = Self::with(zk, Some(self.deadline), Some(self.policy.clone()));
        Self { waits_for_quorum: self.waits_for_quorum, ..fork }
    }

    /// Makes the call wait while its server is read-only.
    pub(crate) fn through_read_only(self) -> Self {
        Self { waits_for_quorum: true, ..self }
    }

    /// Makes `error` say that the outcome is unknown, if an earlier attempt may have been applied.
    pub(crate) fn qualify(&self, error: Error) -> Error {
        if self.is_in_doubt { error.in_doubt() } else { error }
    }

    /// Sends a request again and again until it is answered. It must be a read, or a write whose
    /// second copy is refused or does no harm.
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

    /// Sends a write, and retries while it is certain that the write was not applied. After a lost
    /// reply it fails, unless `fence` allows another attempt.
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

    /// Sends a write that names a version of `path`, until it is answered. That is safe because
    /// only one copy can find the node at that version.
    ///
    /// The exception is a node that was deleted and created again, since its versions start again.
    /// So the write is not repeated if the node is newer than the call.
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
        // The box keeps this rare path out of the future of every call, which is copied often.
        Box::pin(self.retries.pause(session, error)).await
    }
}
