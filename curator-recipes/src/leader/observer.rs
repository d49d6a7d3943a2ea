//! Following an election without standing in it.

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::Participant;
use crate::guard::next_event;
use crate::locks::{Contender, Roll, participants};
use crate::{Curator, ErrorKind, Result, Watch, ZPath, unless};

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
        Ok(self.participants().await?.into_iter().next())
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

    async fn next(&self, seen: Option<Sighting>) -> Result<Sighting> {
        let Some(Sighting { leader, mut changed }) = seen else { return self.look().await };
        loop {
            next_event(&self.zk, changed).await;
            let now = self.look().await?;
            if now.leader != leader {
                return Ok(now);
            }
            changed = now.changed;
        }
    }

    async fn look(&self) -> Result<Sighting> {
        let mut outage = self.zk.outage();
        loop {
            match self.look_in(&self.zk.pinned()).await {
                Ok(Some(sighting)) => return Ok(sighting),
                Ok(None) => {}
                Err(error) => outage.wait(error).await?,
            }
        }
    }

    /// `None` if the election changed under our eyes.
    async fn look_in(&self, zk: &Curator) -> Result<Option<Sighting>> {
        let listed = unless(ErrorKind::NoNode, zk.children(&self.path).watched().patient().await)?;
        let Some((listed, joined)) = listed else {
            let (stat, changed) = zk.exists(&self.path).watched().patient().await?;
            return Ok(stat.is_none().then_some(Sighting { leader: None, changed }));
        };
        for (node, kind) in (Roll { path: self.path.clone(), names: listed.names }).in_order()? {
            let read = unless(ErrorKind::NoNode, zk.get(&node).watched().patient().await)?;
            let Some((read, changed)) = read else { return Ok(None) };
            if kind.contends(read.stat) {
                let leader =
                    Participant { node, kind, is_holder: true, data: read.data, stat: read.stat };
                return Ok(Some(Sighting { leader: Some(leader), changed }));
            }
        }
        Ok(Some(Sighting { leader: None, changed: joined }))
    }
}

/// Who led, and a watch that fires before that can have changed.
struct Sighting {
    leader: Option<Participant>,
    changed: Watch,
}
