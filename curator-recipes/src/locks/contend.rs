//! The loop around every acquisition. It makes attempts until one succeeds or the deadline passes.
//!
//! Each attempt runs in one session. A new attempt starts if that session ends or the attempt's
//! node is deleted.

use std::pin::pin;
use std::sync::LazyLock;

use crate::guard::{Guard, OwnedNode, Purpose};
use crate::outage::until;
use crate::{
    Bytes, ConnectionState, Curator, Deadline, Error, ErrorKind, IntoData, Lease, Result, ZPath,
};

/// The settings of a lock or an election: where it is, and what its nodes say. Every such recipe
/// wraps one.
#[derive(Clone, Debug)]
pub(crate) struct Contender {
    pub(crate) zk: Curator,
    pub(crate) path: ZPath,
    /// What its nodes say about it.
    pub(crate) data: Bytes,
    pub(crate) role: Role,
}

/// What a contender queues for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Locker,
    Candidate,
    /// A candidate that may change its node's data while it leads.
    Publisher,
}

/// What an attempt does if others are in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfBusy {
    Wait,
    GiveUp,
}

/// The result of a successful attempt: its nodes, and a lease that was taken before the read which
/// showed that they hold.
pub(super) struct Grant {
    pub(super) nodes: Vec<OwnedNode>,
    pub(super) lease: Lease,
}

/// Why an attempt ended without a [`Grant`].
pub(super) enum Miss {
    /// Others are in the way, and the attempt was told not to wait.
    Busy,
    /// The attempt has lost its place, and must start again.
    Displaced,
    Failed(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One try at a lock, within one session.
pub(super) trait Attempt: Future<Output = Result<Grant, Miss>> + Send {}

impl<F: Future<Output = Result<Grant, Miss>> + Send> Attempt for F {}

impl Contender {
    pub(crate) fn new(zk: &Curator, path: &str) -> Result<Self> {
        Ok(Self::at_path(zk, ZPath::new(path)?))
    }

    pub(super) fn at_path(zk: &Curator, path: ZPath) -> Self {
        static THIS_PROCESS: LazyLock<Bytes> = LazyLock::new(|| {
            format!("{}@{}", std::process::id(), gethostname::gethostname().display()).into()
        });
        let data = Some(zk.default_data()).filter(|data| !data.is_empty());
        Self {
            zk: zk.clone(),
            path,
            data: data.unwrap_or(&THIS_PROCESS).clone(),
            role: Role::Locker,
        }
    }

    pub(crate) fn with_data(self, data: impl IntoData) -> Self {
        Self { data: data.into_data(), ..self }
    }

    pub(crate) fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The same contender, at another path.
    pub(super) fn at(&self, path: ZPath) -> Self {
        Self { path, ..self.clone() }
    }

    /// Makes attempts that wait, each on a copy of `self` that is pinned to a session.
    pub(super) async fn wait<A: Attempt>(
        &self,
        purpose: Purpose,
        deadline: Deadline,
        attempt: impl Fn(Self, IfBusy) -> A,
    ) -> Result<Guard> {
        let guard = self.contend(purpose, deadline, |pinned| attempt(pinned, IfBusy::Wait)).await?;
        Ok(guard.expect("an attempt that waits does not give up"))
    }

    /// As [`wait`](Self::wait), with attempts that give up.
    pub(super) async fn try_once<A: Attempt>(
        &self,
        purpose: Purpose,
        attempt: impl Fn(Self, IfBusy) -> A,
    ) -> Result<Option<Guard>> {
        self.contend(purpose, self.zk.brief_deadline(), |pinned| attempt(pinned, IfBusy::GiveUp))
            .await
    }

    async fn contend<A: Attempt>(
        &self,
        purpose: Purpose,
        deadline: Deadline,
        attempt: impl Fn(Self) -> A,
    ) -> Result<Option<Guard>> {
        let waiting = purpose.waiting();
        let attempts = pin!(async {
            let mut outage = None;
            loop {
                match attempt(Self { zk: self.zk.pinned(), ..self.clone() }).await {
                    Ok(Grant { nodes, lease }) => {
                        waiting.acquired();
                        return Ok(Some(Guard::start(nodes, lease, &purpose)));
                    }
                    Err(Miss::Busy) => return Ok(None),
                    Err(Miss::Displaced) => tracing::debug!(path = %self.path, "queueing again"),
                    Err(Miss::Failed(error)) => {
                        Box::pin(outage.get_or_insert_with(|| self.zk.outage()).wait(error))
                            .await?;
                    }
                }
            }
        });
        until(deadline, &self.path, attempts).await.map_err(|error| {
            let is_connected =
                self.zk.connection_state().is_some_and(ConnectionState::is_connected);
            match error.kind() {
                ErrorKind::Timeout if !is_connected => {
                    error.with_detail("no ZooKeeper server is connected")
                }
                _ => error,
            }
        })
    }
}
