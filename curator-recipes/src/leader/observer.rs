//! Follows an election without being a candidate.

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Participant;
use crate::guard::next_event;
use crate::locks::{Contender, NodeKind, QueueListing, participants};
use crate::{Curator, ErrorKind, Node, Result, Watch, ZPath, unless};

/// Reports who leads a [`LeaderLatch`](super::LeaderLatch) or a
/// [`LeaderSelector`](super::LeaderSelector). The leader may be a Rust or a Java process.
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
/// It creates no node. It watches only the leader's node, so it gets no events when other
/// candidates join or leave.
///
/// # Suspension and expiry
/// It reports nothing during an outage, and catches up afterwards, even in a new session. It
/// reports the first node in the queue, whose owner may already have stopped leading.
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

    /// The leader, or `None` if there is no candidate. It takes two round trips, however many
    /// candidates there are.
    ///
    /// # Errors
    /// Those of any read.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        let (zk, deadline) = (&self.zk, self.zk.default_deadline());
        let listing = zk.after_sync(|| QueueListing::fetch(zk, &self.path, deadline)).await?;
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

    /// Yields the present leader, and yields again whenever the leader or its id changes. A term
    /// that ends before it can be read is skipped.
    ///
    /// The stream waits through outages. It ends when the client closes, and after any other error.
    /// Dropping it removes its watch.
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

    /// Reads the leader and sets a watch. `None` means that the election changed between two reads,
    /// so the caller must try again.
    async fn try_observe(&self, zk: &Curator) -> Result<Option<Observation>> {
        let listed = unless(ErrorKind::NoNode, zk.children(&self.path).watched().patient().await)?;
        let Some((listed, joined)) = listed else {
            let (stat, changed) = zk.exists(&self.path).watched().patient().await?;
            return Ok(stat.is_none().then_some(Observation { leader: None, changed }));
        };
        for (node, kind) in
            (QueueListing { path: self.path.clone(), names: listed.names }).in_order()?
        {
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

/// The leader that was read, and a watch that fires when the leader may have changed.
struct Observation {
    leader: Option<Participant>,
    changed: Watch,
}
