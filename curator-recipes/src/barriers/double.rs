//! A barrier at both ends of a computation.
//!
//! # How it works
//! A round has two halves. Both follow Java's protocol, so Rust and Java members can share a round.
//!
//! 1. **Entering.** A member creates its ephemeral node and counts the members. If the quota is
//!    met, it creates the flag `ready`. Otherwise it waits for the flag to appear.
//! 2. **Leaving.** The member with the lowest name keeps its node and waits for the other nodes to
//!    go. Every other member deletes its node and waits for the lowest. The last to leave deletes
//!    the flag.
//!
//! # Invariants
//! - The flag is deleted only while there is no member, so every waiter gets to see it.
//! - A member keeps one name for a round, even across sessions, so it is never counted twice.
//! - A member that is leaving waits only for the members of its own round, and not for those that
//!   have already come back for the next.

use std::collections::BTreeSet;

use futures::future::try_join;

use crate::guard::next_event;
use crate::ops::is_temporary;
use crate::outage::until;
use crate::{
    CreateMode, Curator, Deadline, Error, ErrorKind, EventKind, Outcome, Receipts, Result, ZPath,
    Zxid, unless,
};

/// The name of the flag that opens the barrier, which Java's waiters watch too. Every other child
/// is a member.
const READY: &str = "ready";

/// Lets a group of processes start together, once enough have arrived, and finish together.
///
/// ```
/// use curator_recipes::barriers::DoubleBarrier;
///
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// # for _ in 0..2 {
/// #     let peer = DoubleBarrier::new(&zk, "/barriers/reindex", 3)?;
/// #     tokio::spawn(async move { peer.enter().await?.leave().await });
/// # }
/// let round = DoubleBarrier::new(&zk, "/barriers/reindex", 3)?;
/// let member = round.enter().await?; // Three have arrived.
/// println!("working");
/// member.leave().await?; // All have finished.
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// The quota is the number of members that opens the barrier. It is not stored in ZooKeeper, so all
/// processes must give the same number. A process that arrives while a round is under way joins
/// that round at once. The path can be used for one round after another.
///
/// # Layout
/// Each member is an ephemeral `<path>/<uuid>` under temporary parents. The member that fills the
/// quota creates the persistent `<path>/ready`, and the last member to leave deletes it. The same
/// transaction deletes `<path>` if that is a temporary parent, and otherwise increments its
/// version. If all members die and leave `ready` behind, the next process to arrive deletes it and
/// waits. Java would let that process through.
///
/// # Suspension and expiry
/// Waits continue through outages (GH-1290). If a process's session expires while it waits to
/// enter, it arrives again in the next session and is counted once. If a member's session expires
/// while it works, it counts as having left, and its [`leave`](Member::leave) fails.
#[doc(alias = "DistributedDoubleBarrier")]
#[derive(Clone, Debug)]
pub struct DoubleBarrier {
    zk: Curator,
    path: ZPath,
    quota: usize,
}

impl DoubleBarrier {
    /// The barrier at `path` that opens for `quota` members. Nothing is sent yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], or [`ErrorKind::InvalidArgument`] for a quota of zero.
    pub fn new(zk: &Curator, path: impl AsRef<str>, quota: usize) -> Result<Self> {
        if quota == 0 {
            return Err(Error::not_sent(
                ErrorKind::InvalidArgument,
                "the quota must be at least 1",
            ));
        }
        Ok(Self { zk: zk.clone(), path: ZPath::new(path.as_ref())?, quota })
    }

    /// Joins the round, and waits until the quota is met.
    ///
    /// # Cancel safety
    /// Dropping the future withdraws the arrival.
    pub async fn enter(&self) -> Result<Member> {
        self.enter_until(Deadline::Never).await
    }

    /// As [`enter`](Self::enter), but withdraws and fails with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn enter_until(&self, deadline: impl Into<Deadline>) -> Result<Member> {
        let node = self.path.child(curator_framework::host::unique_id())?;
        until(deadline.into(), &self.path, async {
            let member = Member { barrier: self.clone(), node, has_left: false };
            let mut outage = self.zk.outage();
            while let Err(error) = self.arrive(&member.node).await {
                outage.wait(error).await?;
            }
            Ok(member)
        })
        .await
    }

    async fn arrive(&self, node: &ZPath) -> Result<()> {
        let (zk, ready) = (self.zk.pinned(), self.path.child(READY)?);
        let earlier_node = zk.after_sync(|| zk.exists(node)).await?;
        // The write slots stay outside the path, where they would be counted as members.
        let (session, receipts) = (zk.session().id(), Receipts::near(&self.path)?);
        match earlier_node {
            Some(stat) if stat.ephemeral_owner == session => {}
            // This is our node from a session that the client has given up. The server may keep
            // that session alive for a while, and its node must not be counted.
            Some(_) => zk.delete(node).quiet().receipts(&receipts).await?,
            None => clear_finished_round(&zk, &self.path).await?,
        }
        let create = zk.create(node).mode(CreateMode::Ephemeral).with_temporary_parents();
        create.idempotent().receipts(&receipts).await?;
        loop {
            // The path's metadata gives the number of members, so a large round needs no listing.
            // That number includes `ready` only if the barrier has just opened anyway.
            let (flag, folder) = (zk.exists(&ready).watched().send(), zk.exists(&self.path).send());
            let ((flag, change), folder) = try_join(flag, folder).await?;
            if flag.is_some() {
                return Ok(());
            }
            if folder.is_some_and(|folder| folder.num_children as usize >= self.quota) {
                let created = zk.create(&ready).idempotent().receipts(&receipts).await;
                return unless(ErrorKind::NodeExists, created).map(drop);
            }
            if next_event(&zk, change).await == Some(EventKind::Created) {
                return Ok(());
            }
        }
    }
}

/// One process's place in a [`DoubleBarrier`]. Dropping it leaves without waiting for the others.
#[derive(Debug)]
#[must_use = "dropping a member leaves the barrier"]
pub struct Member {
    barrier: DoubleBarrier,
    node: ZPath,
    has_left: bool,
}

impl Member {
    /// Marks this member as finished, and waits until all members have finished.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`] if the member's node was gone before this call, as after an expiry.
    /// The others may then have left while this member was still at work.
    ///
    /// # Cancel safety
    /// Dropping the future leaves without waiting.
    pub async fn leave(self) -> Result<()> {
        self.leave_until(Deadline::Never).await
    }

    /// As [`leave`](Self::leave), but stops waiting with [`ErrorKind::Timeout`] at `deadline`.
    pub async fn leave_until(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let DoubleBarrier { zk, path, .. } = &self.barrier;
        until(deadline.into(), path, async {
            let (mut round, mut outage) = (None, zk.outage());
            while let Err(error) = self.wait_for_others(&mut round).await {
                outage.wait(error).await?;
            }
            Ok(())
        })
        .await?;
        self.has_left = true;
        Ok(())
    }

    /// Waits until the other members have left, by the protocol in the module's comment.
    ///
    /// `round` holds the members to wait for, and is kept across retries. The first listing fills
    /// it. Our node still exists then, so nobody can have left for the next round. Later listings
    /// add late arrivals, but only while the same `ready` node exists, because a new `ready`
    /// belongs to the next round.
    async fn wait_for_others(&self, round: &mut Option<Round>) -> Result<()> {
        let (DoubleBarrier { zk, path, .. }, name) = (&self.barrier, self.node.name());
        let (mut present, mut listed) = zk.after_sync(|| members(zk, path)).await?;
        loop {
            if round.is_none() && !present.contains(name) {
                let lost = Error::new(ErrorKind::GuardLost, Outcome::NotSent);
                return Err(lost.with_path(self.node.clone()));
            }
            let flag =
                async || Ok::<_, Error>(zk.exists(path.child(READY)?).await?.map(|it| it.czxid));
            let round = match round {
                Some(round) => round,
                None => {
                    round.insert(Round { flag: flag().await?, members: present.clone(), listed })
                }
            };
            if !present.is_subset(&round.members)
                && round.flag.is_some()
                && round.flag == flag().await?
            {
                round.members.extend(present.iter().cloned());
                round.listed = listed;
            }
            present.retain(|other| other != name && round.members.contains(other));
            let (Some(lowest), Some(highest)) = (present.first(), present.last()) else {
                return withdraw(zk, path, &self.node).await;
            };
            let is_lowest = name < lowest.as_str() && zk.exists(&self.node).await?.is_some();
            if !is_lowest {
                zk.delete(&self.node).unique().await?;
            }
            let awaited = if is_lowest { highest } else { lowest };
            match zk.exists(path.child(awaited)?).watched().await? {
                // A Java member keeps its name from round to round. A node that is newer than our
                // listing belongs to the next round.
                (Some(stat), _) if stat.czxid > round.listed => _ = round.members.remove(awaited),
                (Some(_), change) => _ = next_event(zk, change).await,
                (None, _) => {}
            }
            (present, listed) = members(zk, path).await?;
        }
    }
}

/// The members that a leaving member waits for.
struct Round {
    /// The zxid that created the round's `ready` node.
    flag: Option<Zxid>,
    members: BTreeSet<String>,
    /// The zxid of the last change to the listing that `members` came from. No member's node is
    /// newer.
    listed: Zxid,
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.has_left {
            let (path, node) = (self.barrier.path.clone(), self.node.clone());
            // The clean-up must work in any session, because the node may belong to an earlier
            // session and `ready` belongs to none.
            let zk = self.barrier.zk.unpinned();
            drop(zk.in_background(|zk| async move { withdraw(&zk, &path, &node).await }));
        }
    }
}

async fn withdraw(zk: &Curator, path: &ZPath, node: &ZPath) -> Result<()> {
    zk.delete(node).unique().await?;
    clear_finished_round(zk, path).await?;
    drop(zk.tidy(path));
    Ok(())
}

/// Deletes the flag if no member is left. Any member that was waiting for the flag has already seen
/// it.
///
/// Several processes may try this at once. A slow one must not delete the next round's flag,
/// because a waiter that had not seen that flag yet would wait for ever. So the transaction also
/// increments the path's version, which lets only one process succeed.
///
/// Writing to a temporary parent would make it permanent, so such a path is deleted instead. The
/// server refuses that deletion while the path has a member.
async fn clear_finished_round(zk: &Curator, path: &ZPath) -> Result<()> {
    let (ready, mut outage) = (path.child(READY)?, zk.outage());
    loop {
        let read = unless(ErrorKind::NoNode, zk.get(path).uncompressed().await)?;
        let Some(folder) = read.filter(|folder| folder.stat.num_children == 1) else {
            return Ok(());
        };
        if names(zk, path).await?.0 != [READY] {
            return Ok(());
        }
        let (clear, version) =
            (zk.transaction().uncompressed().delete(&ready), folder.stat.version);
        let clear = match is_temporary(&folder.stat) {
            true => clear.delete_if(path, version),
            false => clear.compare_and_set(path, folder.data, version),
        };
        let Err(error) = clear.commit().await else { return Ok(()) };
        match error.kind() {
            ErrorKind::BadVersion | ErrorKind::NoNode | ErrorKind::NotEmpty => {}
            // Java's protocol works without permission to write the path. Where we lack that
            // permission, we delete only the flag, as Java does.
            ErrorKind::NoAuth => {
                return zk.delete(ready).quiet().receipts(&Receipts::near(path)?).await;
            }
            _ => outage.wait(error).await?,
        }
    }
}

async fn members(zk: &Curator, path: &ZPath) -> Result<(BTreeSet<String>, Zxid)> {
    let (names, listed) = names(zk, path).await?;
    Ok((names.into_iter().filter(|name| name != READY).collect(), listed))
}

/// The names of the children, and the zxid at which a child was last created or deleted.
async fn names(zk: &Curator, path: &ZPath) -> Result<(Vec<String>, Zxid)> {
    let listed = unless(ErrorKind::NoNode, zk.children(path).await)?;
    Ok(listed.map(|children| (children.names, children.stat.pzxid)).unwrap_or_default())
}
