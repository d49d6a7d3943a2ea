//! Following an election without standing in it.

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Participant;
use crate::guard::next_event;
use crate::locks::{Contender, NodeKind, Roll, participants};
use crate::{Curator, ErrorKind, Node, Result, Watch, ZPath, unless};

/// Tells who leads a [`LeaderLatch`](super::LeaderLatch) or a
/// [`LeaderSelector`](super::LeaderSelector), be that a Rust or a Java process.
///
/// ```no_run
/// # use curator_recipes::{Curator, Result, leader::LeaderObserver};
/// # use futures::StreamExt;
/// # async fn run(zk: Curator) -> Result<()> {
/// let mut leaders = LeaderObserver::new(&zk, "/leaders/scheduler")?.changes();
/// while let Some(leader) = leaders.next().await {
///     match leader? {
///         Some(leader) => println!("send jobs to {}", leader.id()),
///         None => println!("nobody leads"),
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// # Layout
/// It creates nothing, and watches the leader's node alone, so other candidates come and go unheard.
///
/// # Suspension and expiry
/// It says nothing during an outage and catches up afterwards, in a new session too. What it
/// reports is the first node in the queue: that node's owner may have stopped leading already.
#[derive(Clone, Debug)]
pub struct LeaderObserver {
    zk: Curator,
    path: ZPath,
}

impl LeaderObserver {
    /// An observer of the election at `path`, which need not exist. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self { zk: zk.clone(), path: ZPath::new(path.as_ref())? })
    }

    pub(super) fn of(candidate: &Contender) -> Self {
        Self { zk: candidate.zk.clone(), path: candidate.path.clone() }
    }

    /// The leader, if there is any candidate.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        let (zk, deadline) = (&self.zk, self.zk.default_deadline());
        let listing = zk.after_sync(|| Roll::call(zk, &self.path, deadline)).await?;
        for (node, kind) in listing.in_order()? {
            let read = unless(ErrorKind::NoNode, zk.get(&node).deadline(deadline).await)?;
            if let Some(leader) = read.and_then(|read| as_leader(node, kind, read)) {
                return Ok(Some(leader));
            }
        }
        Ok(None)
    }

    /// The leader, and then the other candidates in the order in which they would succeed it.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(&self.zk, &self.path).await
    }

    /// The leader now, and then whenever it or its id changes. A term that is over before it could
    /// be read is skipped.
    ///
    /// The stream ends when the client closes, and after an error, which is never one that waiting
    /// could mend. Dropping it removes its watch.
    pub fn changes(&self) -> BoxStream<'static, Result<Option<Participant>>> {
        let changes = stream::try_unfold((self.clone(), None), async |(this, seen)| {
            match this.next(seen).await {
                Ok(seen) => Ok(Some((seen.leader.clone(), (this, Some(seen))))),
                Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
                Err(error) => Err(error),
            }
        });
        changes.boxed()
    }

    async fn next(&self, seen: Option<Observation>) -> Result<Observation> {
        let Some(Observation { leader, mut changed }) = seen else { return self.observe().await };
        loop {
            next_event(&self.zk, changed).await;
            let now = self.observe().await?;
            if now.leader != leader {
                return Ok(now);
            }
            changed = now.changed;
        }
    }

    async fn observe(&self) -> Result<Observation> {
        let mut outage = self.zk.outage();
        loop {
            match self.try_observe(&self.zk.pinned()).await {
                Ok(Some(observation)) => return Ok(observation),
                Ok(None) => {}
                Err(error) => outage.wait(error).await?,
            }
        }
    }

    /// `None` if the election changed under our eyes.
    async fn try_observe(&self, zk: &Curator) -> Result<Option<Observation>> {
        let listed = unless(ErrorKind::NoNode, zk.children(&self.path).watched().patient().await)?;
        let Some((listed, joined)) = listed else {
            let (stat, changed) = zk.exists(&self.path).watched().patient().await?;
            return Ok(stat.is_none().then_some(Observation { leader: None, changed }));
        };
        for (node, kind) in (Roll { path: self.path.clone(), names: listed.names }).in_order()? {
            let read = unless(ErrorKind::NoNode, zk.get(&node).watched().patient().await)?;
            let Some((read, changed)) = read else { return Ok(None) };
            if let Some(leader) = as_leader(node, kind, read) {
                return Ok(Some(Observation { leader: Some(leader), changed }));
            }
        }
        Ok(Some(Observation { leader: None, changed: joined }))
    }
}

/// Describes the first node in the queue as the leader, unless that node is not a candidate's.
fn as_leader(node: ZPath, kind: NodeKind, read: Node) -> Option<Participant> {
    let Node { data, stat } = read;
    kind.contends(stat).then_some(Participant { node, kind, is_holder: true, data, stat })
}

/// Who led, and a watch that fires before that can have changed.
struct Observation {
    leader: Option<Participant>,
    changed: Watch,
}
