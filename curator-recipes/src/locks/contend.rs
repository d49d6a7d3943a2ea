//! The loop around every acquisition: one attempt for each session, within one deadline.

use std::sync::LazyLock;

use crate::guard::{Guard, OwnedNode, RETRY_PAUSE};
use crate::{Bytes, Curator, Deadline, Error, ErrorKind, IntoData, Lease, Outcome, Result, ZPath};

/// What every lock and election is made of.
#[derive(Clone, Debug)]
pub(crate) struct Contender {
    pub(crate) zk: Curator,
    pub(crate) path: ZPath,
    /// What its nodes say about it.
    pub(crate) data: Bytes,
}

/// What an attempt does if others are in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfBusy {
    Wait,
    GiveUp,
}

/// Nodes that hold, and a lease that was taken before the listing which showed that.
pub(super) struct Grant {
    pub(super) nodes: Vec<OwnedNode>,
    pub(super) lease: Lease,
}

/// Why an attempt ended without a [`Grant`].
pub(super) enum Miss {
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
        Self { zk: zk.clone(), path, data: THIS_PROCESS.clone() }
    }

    pub(crate) fn with_data(self, data: impl IntoData) -> Self {
        Self { data: data.into_data(), ..self }
    }

    /// The same contender, at another path.
    pub(super) fn at(&self, path: ZPath) -> Self {
        Self { zk: self.zk.clone(), path, data: self.data.clone() }
    }

    /// Makes attempts that wait, each on a copy of `self` that is pinned to a session.
    pub(super) async fn wait<A: Attempt>(
        &self,
        deadline: Deadline,
        attempt: impl Fn(Self, IfBusy) -> A,
    ) -> Result<Guard> {
        let guard = self.contend(deadline, |pinned| attempt(pinned, IfBusy::Wait)).await?;
        Ok(guard.expect("an attempt that waits does not give up"))
    }

    /// As [`wait`](Self::wait), with attempts that give up.
    pub(super) async fn try_once<A: Attempt>(
        &self,
        attempt: impl Fn(Self, IfBusy) -> A,
    ) -> Result<Option<Guard>> {
        self.contend(self.zk.default_deadline(), |pinned| attempt(pinned, IfBusy::GiveUp)).await
    }

    async fn contend<A: Attempt>(
        &self,
        deadline: Deadline,
        attempt: impl Fn(Self) -> A,
    ) -> Result<Option<Guard>> {
        let attempts = async {
            loop {
                match attempt(Self { zk: self.zk.pinned(), ..self.clone() }).await {
                    Ok(Grant { nodes, lease }) => return Ok(Some(Guard::of_all(nodes, lease))),
                    Err(Miss::Busy) => return Ok(None),
                    Err(Miss::Displaced) => tracing::debug!(path = %self.path, "queueing again"),
                    Err(Miss::Failed(error)) => outlast(&self.zk, error).await?,
                }
            }
        };
        deadline.run(attempts).await.unwrap_or_else(|| {
            let detail = match self.zk.connection_state() {
                Some(state) if state.is_connected() => "not acquired in time",
                _ => "not acquired in time, and no ZooKeeper server is connected",
            };
            let error = Error::new(ErrorKind::Timeout, Outcome::NotSent);
            Err(error.with_path(self.path.clone()).with_detail(detail))
        })
    }
}

/// Pauses if `error` comes from an outage that `zk` can outlast, and returns it otherwise.
pub(crate) async fn outlast(zk: &Curator, error: Error) -> Result<()> {
    match error.kind() {
        ErrorKind::SessionLost if zk.is_pinned() => Err(error),
        ErrorKind::SessionLost | ErrorKind::ReadOnly => {
            tokio::time::sleep(RETRY_PAUSE).await;
            Ok(())
        }
        _ => Err(error),
    }
}
