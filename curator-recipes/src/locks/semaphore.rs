//! A limited number of permits.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{join, try_join_all};
use futures::stream::{self, BoxStream};

use super::contend::{Contender, Grant, IfBusy, Miss};
use super::{Guard, NodeKind, Participant, participants};
use crate::guard::{OwnedNode, Purpose, next_event};
use crate::{Curator, Deadline, Error, ErrorKind, IntoData, Lease, Outcome, Result, ZPath, unless};

/// The two children of a semaphore's path, as Java names them. The *gate* is a mutex that lets
/// contenders ask for permits one at a time. The other child has one node for each permit.
pub(super) const GATE: &str = "locks";
pub(super) const PERMITS: &str = "leases";

/// A fair semaphore: a limited number of permits, shared across processes.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::Semaphore};
/// # async fn call_the_partner() {}
/// # async fn run(zk: Curator) -> Result<()> {
/// let connections = Semaphore::new(&zk, "/limits/partner", 8)?;
/// let two = connections.acquire(2).await?;
/// two.run(call_the_partner()).await?;
/// two.release().await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Several permits are taken together or not at all, so callers that each take theirs in one call
/// cannot deadlock, as they can in Java. The limit is stored nowhere: all contenders must be given
/// the same one, or [read it from a count](Self::with_shared_limit).
///
/// # Layout
/// That of Java's `InterProcessSemaphoreV2`. A contender takes the mutex `<path>/locks`, creates one
/// ephemeral node `<path>/leases/_c_<uuid>-lease-<sequence number>` for each permit, and keeps the
/// mutex until there are no more such nodes than the limit. So free permits cost two round trips,
/// and returning them costs one and wakes the first waiter alone. Permits that are asked for
/// together have their count in their names, as in `3x-lease-`, for [`participants`]; Java ignores it.
///
/// # Suspension and expiry
/// As for a [`Mutex`](super::Mutex): holders are told before their session can expire, and waiters
/// queue again.
#[doc(alias = "InterProcessSemaphoreV2")]
#[derive(Clone, Debug)]
pub struct Semaphore {
    contender: Contender,
    limit: Limit,
}

#[derive(Clone, Debug)]
pub(super) enum Limit {
    Fixed(usize),
    Changing(Arc<dyn ChangingLimit>),
}

/// A number of permits that can change. The `values` module implements it for its shared count.
pub(crate) trait ChangingLimit: Debug + Send + Sync {
    fn permits(&self) -> Result<usize>;

    /// Gives an item at each change, and ends when the client closes.
    fn permit_changes(&self) -> BoxStream<'static, ()>;
}

impl Semaphore {
    /// The most permits that one call may ask for. Each is a node, and a check in every guarded
    /// transaction.
    pub const MAX_AT_ONCE: usize = 1000;

    /// The semaphore at `path`, with `limit` permits. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for a limit of 0.
    pub fn new(zk: &Curator, path: impl AsRef<str>, limit: usize) -> Result<Self> {
        if limit == 0 {
            return Err(Error::not_sent(ErrorKind::InvalidArgument, "a semaphore needs a permit"));
        }
        Ok(Self { contender: Contender::new(zk, path.as_ref())?, limit: Limit::Fixed(limit) })
    }

    pub(crate) fn with_changing_limit(
        zk: &Curator,
        path: &str,
        limit: Arc<dyn ChangingLimit>,
    ) -> Result<Self> {
        Ok(Self { contender: Contender::new(zk, path)?, limit: Limit::Changing(limit) })
    }

    /// What this contender's nodes say, in place of `<process id>@<host>`.
    #[doc(alias = "setNodeData")]
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self { contender: self.contender.with_data(data), ..self }
    }

    /// Waits for `permits` permits, for as long as it takes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for no permits, more than a fixed limit or more than
    /// [`MAX_AT_ONCE`](Self::MAX_AT_ONCE), and those of [the module](super).
    pub async fn acquire(&self, permits: usize) -> Result<Guard> {
        self.acquire_until(permits, Deadline::Never).await
    }

    /// As [`acquire`](Self::acquire), until `deadline`, which may be a `Duration` from now.
    pub async fn acquire_until(
        &self,
        permits: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<Guard> {
        self.check(permits)?;
        let attempt = |pinned, if_busy| take(pinned, &self.limit, permits, if_busy);
        self.contender.wait(Purpose::Semaphore, deadline.into(), attempt).await
    }

    /// Takes `permits` permits if they are free and nobody waits for them.
    ///
    /// It does not wait for holders. But if others are taking free permits at the same moment, it
    /// waits for its turn among them. That wait is limited to half of
    /// [the call's time limit](Curator::brief_deadline).
    pub async fn try_acquire(&self, permits: usize) -> Result<Option<Guard>> {
        self.check(permits)?;
        self.contender
            .try_once(Purpose::Semaphore, |pinned, if_busy| {
                take(pinned, &self.limit, permits, if_busy)
            })
            .await
    }

    /// The permits that are held, and then the waiters. See [`participants`].
    ///
    /// Right after a waiter has given up, up to two other waiters can briefly be listed as holders.
    #[doc(alias = "getParticipantNodes")]
    pub async fn participants(&self) -> Result<Vec<Participant>> {
        participants(&self.contender.zk, &self.contender.path).await
    }

    fn check(&self, permits: usize) -> Result<()> {
        let most = match self.limit {
            Limit::Fixed(limit) => limit.min(Self::MAX_AT_ONCE),
            Limit::Changing(_) => Self::MAX_AT_ONCE,
        };
        if (1..=most).contains(&permits) {
            return Ok(());
        }
        let detail = format!("asked for {permits} permits, but one call can take 1 to {most}");
        let error = Error::not_sent(ErrorKind::InvalidArgument, detail);
        Err(error.with_path(self.contender.path.clone()))
    }
}

impl Limit {
    fn now(&self) -> Result<usize> {
        match self {
            Self::Fixed(limit) => Ok(*limit),
            Self::Changing(limit) => limit.permits(),
        }
    }

    /// Waits until `is_awaited` is true of the limit.
    async fn until(&self, is_awaited: impl Fn(usize) -> bool) -> Result<()> {
        let mut changes: BoxStream<'_, ()> = match self {
            Self::Fixed(_) => stream::pending().boxed(),
            Self::Changing(limit) => limit.permit_changes(),
        };
        while !is_awaited(self.now()?) {
            if changes.next().await.is_none() {
                self.now()?;
                return Err(Error::new(ErrorKind::Closed, Outcome::NotSent));
            }
        }
        Ok(())
    }
}

/// One attempt at `count` permits.
///
/// We take the gate, create our nodes, and list the permits. The permits are ours once a listing
/// shows our nodes and no more nodes than the limit. That is safe even without the gate, because
/// whoever comes later counts our nodes too. The gate gives order and progress: without it, two
/// waiters could each count the other's nodes for ever.
pub(super) async fn take(
    pinned: Contender,
    limit: &Limit,
    count: usize,
    if_busy: IfBusy,
) -> Result<Grant, Miss> {
    if limit.now()? < count {
        if if_busy == IfBusy::GiveUp {
            return Err(Miss::Busy);
        }
        let session = pinned.zk.session();
        tokio::select! {
            biased;
            risen = limit.until(|limit| limit >= count) => risen?,
            end = session.ended() => {
                return Err(Error::new(end.error_kind(), Outcome::NotSent).into());
            }
        }
    }
    let (gate, permits) =
        (pinned.at(pinned.path.child(GATE)?), pinned.at(pinned.path.child(PERMITS)?));
    let (at_gate, created) = match if_busy {
        IfBusy::Wait => wait_at_gate(gate, &permits, count).await?,
        IfBusy::GiveUp => (try_gate(gate, &permits, limit, count).await?.nodes, None),
    };
    let (nodes, mut listing) = match created {
        Some(created) => created,
        None => create(&permits, count).await?,
    };
    let is_displaced = |taken: &[String], limit| limit < count || !are_listed(&nodes, taken);
    loop {
        let Listing { names, lease } = listing;
        let most = limit.now()?;
        if is_displaced(&names, most) {
            return Err(Miss::Displaced);
        } else if names.len() <= most {
            if lease.is_held() {
                return Ok(Grant { nodes, lease });
            }
        } else if if_busy == IfBusy::GiveUp {
            try_join_all(nodes.iter().chain(&at_gate).map(OwnedNode::delete)).await?;
            return Err(Miss::Busy);
        } else {
            drop(lease);
            let is_over =
                |taken: &[String], limit| taken.len() <= limit || is_displaced(taken, limit);
            tokio::select! {
                biased;
                over = until(&pinned.zk, &permits.path, limit, is_over) => over?,
                // Somebody has deleted our node at the gate, so the next waiter passes it. We must
                // start again, or each of us would wait for the other's permits.
                gone = at_gate[0].gone() => return Err(gone.map_or_else(Miss::Failed, |()| Miss::Displaced)),
            }
        }
        listing = list(&permits).await?;
    }
}

/// Waits for the gate, and returns our node there. If the permit has been created on the way, it also
/// returns the result of [`create`].
///
/// When the node directly ahead of ours goes, we are usually first, but must read the queue to be
/// sure. A single permit is created together with that read, which shortens each turn at a busy gate
/// from three round trips to two. If we are not first after all, the permit's node is deleted unused.
/// Until then it can only make others count one permit too many, which is safe.
async fn wait_at_gate(
    gate: Contender,
    permits: &Contender,
    count: usize,
) -> Result<(Vec<OwnedNode>, Option<(Vec<OwnedNode>, Listing)>), Miss> {
    let mut ticket = gate.join(NodeKind::Mutex).await?;
    if count == 1 && ticket.wait_for_known_nodes().await? {
        let (is_first, created) = join(ticket.is_first(), create(permits, count)).await;
        let created = created?;
        if is_first? {
            return Ok((vec![ticket.into_node()], Some(created)));
        }
    }
    Ok((ticket.into_grant(IfBusy::Wait).await?.nodes, None))
}

/// Takes the gate for a try.
///
/// If the gate is taken, its holder may be about to leave it, may be waiting because the semaphore is
/// full, or may have crashed. So we wait until we get the gate, see that the semaphore is full, or
/// run out of patience.
async fn try_gate(
    gate: Contender,
    permits: &Contender,
    limit: &Limit,
    count: usize,
) -> Result<Grant, Miss> {
    let is_full = |taken: &[String], limit| taken.len() + count > limit;
    match gate.clone().queue(NodeKind::Mutex, IfBusy::GiveUp).await {
        Err(Miss::Busy) => tokio::select! {
            biased;
            passed = gate.queue(NodeKind::Mutex, IfBusy::Wait) => passed,
            () = tokio::time::sleep(patience_at_the_gate(&permits.zk)) => Err(Miss::Busy),
            full = until(&permits.zk, &permits.path, limit, is_full) => {
                Err(full.map_or_else(Miss::Failed, |()| Miss::Busy))
            }
        },
        passed => passed,
    }
}

/// How long a try waits for others to pass the gate.
fn patience_at_the_gate(zk: &Curator) -> Duration {
    match zk.brief_deadline() {
        Deadline::At(end) => (end - tokio::time::Instant::now()) / 2,
        Deadline::Never => Duration::MAX,
    }
}

/// The names of all permits, read after the write that proved `lease`.
struct Listing {
    names: Vec<String>,
    lease: Lease,
}

fn are_listed(nodes: &[OwnedNode], names: &[String]) -> bool {
    let is_listed = |name| names.iter().any(|listed| listed == name);
    nodes.iter().all(|node| is_listed(node.path().name()))
}

/// Creates `count` permits and lists all, in one round trip if all goes well.
async fn create(permits: &Contender, count: usize) -> Result<(Vec<OwnedNode>, Listing)> {
    let prefix = permits.path.child(NodeKind::Permit.stem(count))?;
    let create = |_| OwnedNode::create(&permits.zk, &prefix, permits.data.clone());
    let creates: Vec<_> = (0..count).map(create).collect();
    let early = permits.read_path(true);
    let mut nodes = Vec::with_capacity(count);
    for created in creates {
        nodes.push(created.await?);
    }
    // If a create had to be repeated, it came after the listing, which then lacks its node.
    let listing = match (permits.lease_at_hand(), early.await) {
        (Some(lease), Ok(Some(listed))) if are_listed(&nodes, &listed.names) => {
            Listing { names: listed.names, lease }
        }
        _ => list(permits).await?,
    };
    Ok((nodes, listing))
}

async fn list(permits: &Contender) -> Result<Listing> {
    let (lease, listed) = permits.leased(|| Ok(permits.read_path(true))).await?;
    Ok(Listing { names: listed.map(|listed| listed.names).unwrap_or_default(), lease })
}

/// Waits until `is_awaited` is true of the names of the permits and the limit.
async fn until(
    zk: &Curator,
    permits: &ZPath,
    limit: &Limit,
    is_awaited: impl Fn(&[String], usize) -> bool,
) -> Result<()> {
    loop {
        let Some((listed, changed)) =
            unless(ErrorKind::NoNode, zk.children(permits).watched().patient().await)?
        else {
            if is_awaited(&[], limit.now()?) {
                return Ok(());
            }
            if let (None, created) = zk.exists(permits).watched().patient().await? {
                next_event(zk, created).await;
            }
            continue;
        };
        tokio::select! {
            biased;
            awaited = limit.until(|limit| is_awaited(&listed.names, limit)) => return awaited,
            _ = next_event(zk, changed) => {}
        }
    }
}
