//! Guards: what the holder of a lock, a permit or a leadership gets.
//!
//! A [`Guard`] is valid only while its session is provably alive. It is lost for good before the
//! servers can expire that session. So a holder that stops when its guard is lost has stopped
//! before the next holder starts.
//!
//! ```
//! # use curator_recipes::{Curator, Result, locks::Mutex};
//! # async fn send_invoices(token: i64) -> Result<()> { Ok(()) }
//! # async fn run(zk: Curator) -> Result<()> {
//! let guard = Mutex::new(&zk, "/locks/invoice")?.lock().await?;
//! guard.run_fallible(send_invoices(guard.fencing_token().get())).await?;
//! guard.transaction().set("/last-run", "today").commit().await?;
//! guard.release().await
//! # }
//! # let nodes = [("/last-run", "")];
//! # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
//! # curator_test::run_example(&nodes, start);
//! ```
//!
//! A process can be paused between checking its guard and acting on it. Only the system that
//! receives the late action can then refuse it. ZooKeeper does so for a [`Guard::transaction`], and
//! any other store can do so with a [`FencingToken`].

mod exclusive;
mod hold;
mod node;
mod telemetry;
mod wait;

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

pub(crate) use exclusive::guard_wrapper;
pub use exclusive::{ExclusiveGuard, FencingToken};
use futures::future::join_all;
use hold::Hold;
pub use hold::Lost;
pub(crate) use hold::REVOKE_MESSAGE;
pub use node::OwnedNode;
pub(crate) use telemetry::Purpose;
pub(crate) use wait::next_event;

use crate::{Bytes, Error, ErrorKind, Lease, Result, Transaction, ZPath};

/// A lock, permit or leadership that is held until it is released, dropped or [lost](Self::lost).
///
/// It keeps its client open. Put it in an `Arc` to share it between tasks.
///
/// # If somebody deletes its node
/// A guard watches its nodes, and is lost when the server reports that one was deleted. The watch
/// is set when the holder first waits on the guard, as [`run`](Self::run) and [`lost`](Self::lost)
/// do, and otherwise within 10 ms. So a shorter hold needs no request for it. A deletion
/// before then is noticed only once the watch is set, and the next holder may have started by then.
///
/// # Suspension and expiry
/// A broken connection changes nothing if it is restored before the guard's [`Lease`] runs out,
/// which takes up to half a session timeout. Otherwise the guard is lost, even if the session turns
/// out to be alive. Its nodes are then deleted when the guard is dropped, and at the latest half a
/// session timeout after the loss.
#[must_use = "dropping a guard releases it"]
pub struct Guard {
    hold: Arc<Hold>,
    /// Never empty. All nodes belong to one session and one view.
    nodes: Vec<OwnedNode>,
}

impl Guard {
    /// Makes a guard in your own recipe, once the recipe has found that `node` holds.
    ///
    /// `lease` must belong to the node's session, and must have been taken before the read that
    /// showed that the node holds.
    pub fn new(node: OwnedNode, lease: Lease) -> Self {
        Self::start(vec![node], lease, &Purpose::Other)
    }

    /// As [`new`](Self::new), for several nodes. The guard is lost as soon as any of them is.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if there is no node, or if they are not all of one session and
    /// namespace. They are then deleted.
    pub fn of_all(nodes: Vec<OwnedNode>, lease: Lease) -> Result<Self> {
        let are_alike = |pair: &[OwnedNode]| {
            let (one, other) = (pair[0].zk(), pair[1].zk());
            one.session().is_same(&other.session()) && one.namespace() == other.namespace()
        };
        if nodes.is_empty() || !nodes.windows(2).all(are_alike) {
            let detail = "a guard needs at least one node, and all of one session and namespace";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        Ok(Self::start(nodes, lease, &Purpose::Other))
    }

    pub(crate) fn start(nodes: Vec<OwnedNode>, lease: Lease, purpose: &Purpose) -> Self {
        let paths = nodes.iter().map(|node| node.path().clone()).collect();
        Self { hold: Hold::start(nodes[0].zk(), paths, lease, purpose.held()), nodes }
    }

    /// Whether the guard is valid now. Each call reads the clock, so the answer is right even if
    /// the process was just paused.
    #[doc(alias = "isAcquiredInThisProcess", alias = "hasLeadership")]
    pub fn is_held(&self) -> bool {
        self.time_left().is_ok()
    }

    /// How long the guard stays valid if the quorum confirms nothing more.
    ///
    /// On a healthy connection this stays between a quarter and two fifths of the session timeout.
    /// Work that is slow to stop, such as a child process, can be stopped early when it gets short.
    ///
    /// # Errors
    /// The reason, once the guard is lost.
    pub fn time_left(&self) -> Result<Duration, Lost> {
        self.hold.time_left()
    }

    /// Waits until the guard is lost, and says why.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lost(&self) -> Lost {
        self.hold.lost().await
    }

    /// Runs `work` while the guard is held. Once it is lost, `work` is dropped without being polled
    /// again. Tasks and threads that `work` has spawned are not stopped.
    ///
    /// For work that returns a `Result`, use [`run_fallible`](Self::run_fallible): here its error
    /// would come back inside an `Ok`.
    ///
    /// # Errors
    /// The reason, if the guard was lost before `work` had ended.
    pub async fn run<F: IntoFuture>(&self, work: F) -> Result<F::Output, Lost> {
        run_while_held(work, || self.time_left(), self.lost()).await
    }

    /// As [`run`](Self::run), for work that can fail. The result is `Ok` only if `work` has
    /// succeeded while the guard was held.
    ///
    /// # Errors
    /// The error of `work`, or the loss of the guard. A loss that is converted to an [`Error`] says
    /// that the outcome is unknown, because the interrupted work may already have had effects.
    pub async fn run_fallible<T, E: From<Lost>>(
        &self,
        work: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.run(work).await?
    }

    /// Starts a transaction that commits only while the guard's nodes exist, as the server checks.
    /// Otherwise it fails with [`GuardLost`](ErrorKind::GuardLost).
    ///
    /// It is applied exactly once, even if its reply is lost. That needs a write slot. If the
    /// client is not allowed to create one, the guard's own node
    /// [serves as the slot](Transaction::spare_slot), unless it belongs to a leader latch or to a
    /// leader that publishes a value.
    ///
    /// Its paths are in the namespace of the client that the recipe was made with.
    pub fn transaction(&self) -> Transaction {
        let mut transaction = self.nodes[0].zk().transaction();
        if let Some(data) = self.nodes[0].stored_data() {
            transaction = transaction.spare_slot(self.nodes[0].path().clone(), data);
        }
        self.nodes().fold(transaction, |transaction, node| {
            let hold = Arc::downgrade(&self.hold);
            let is_held = move || hold.upgrade().is_some_and(|hold| hold.time_left().is_ok());
            transaction.guarded_by(node.clone(), is_held)
        })
    }

    /// Waits until somebody [asks](crate::locks::revoke) for the guard to be released. Nothing is
    /// forced: it stays valid.
    ///
    /// # Errors
    /// The reason, if the guard is lost first.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    #[doc(alias = "makeRevocable", alias = "RevocationListener")]
    pub async fn revocation_requested(&self) -> Result<(), Lost> {
        self.run(self.hold.revocation_requested()).await
    }

    /// The guard's nodes: one, except for a multi-lock or several permits.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &ZPath> {
        self.nodes.iter().map(OwnedNode::path)
    }

    /// Releases the guard, and waits until its nodes are gone or their session has ended. It is no
    /// error if the guard was lost.
    ///
    /// # Errors
    /// If the server refuses, or cannot be reached within [five seconds](crate::Curator::brief_deadline).
    ///
    /// # Cancel safety
    /// If the future fails or is dropped, the release goes on in the background.
    pub async fn release(self) -> Result<()> {
        self.release_shared().await
    }

    /// Releases a guard that other tasks may still refer to. They see it as lost before its nodes
    /// are deleted.
    pub(crate) async fn release_shared(&self) -> Result<()> {
        struct Finish<'a>(&'a Guard);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.abandon();
            }
        }
        let _even_if_cancelled = Finish(self);
        self.give_up();
        match self.nodes.as_slice() {
            [only] => only.delete().await,
            all => {
                let deletes = Box::pin(join_all(all.iter().rev().map(OwnedNode::delete)));
                deletes.await.into_iter().collect()
            }
        }
    }

    /// Sets the data of the guard's first node exactly once, and waits out any outage.
    ///
    /// Each attempt names the node's version. The node's name is never used again, so that is
    /// enough to make the server refuse late copies of this write and of earlier ones.
    pub(crate) async fn set_own_data(&self, data: Bytes) -> Result<()> {
        let (zk, node) = (self.nodes[0].zk(), self.nodes[0].path());
        let (mut outage, mut first_version, mut doubt) = (zk.outage(), None, None);
        loop {
            let attempt = async {
                let found = zk.get(node).await?;
                let version = found.stat.version;
                if version != *first_version.get_or_insert(version) && found.data == data {
                    return Ok(());
                }
                self.hold.note_data(&found.data);
                zk.set(node, data.clone()).version(version).await.map(drop)
            };
            let Err(error) = attempt.await else { return Ok(()) };
            let error = error.after(&doubt);
            doubt = Some(error.clone());
            match error.kind() {
                ErrorKind::BadVersion => {}
                ErrorKind::NoNode | ErrorKind::SessionLost => {
                    return Err(error.recast(ErrorKind::GuardLost));
                }
                _ => outage.wait(error).await?,
            }
        }
    }

    /// Makes the guard invalid, ahead of the deletion of its nodes.
    pub(crate) fn give_up(&self) {
        self.hold.lose(Lost::Released);
    }

    /// Does what dropping does, to a guard that others may still refer to.
    pub(crate) fn abandon(&self) {
        self.hold.end();
        self.nodes.iter().rev().for_each(OwnedNode::delete_in_background);
    }

    /// Waits for the time that the holder of a lost guard gets to stop its work, before its nodes
    /// are deleted.
    pub(crate) async fn time_to_stop(&self) {
        hold::time_to_stop(self.nodes[0].zk()).await;
    }

    pub(crate) fn owned_nodes(&self) -> &[OwnedNode] {
        &self.nodes
    }
}

/// Runs `work` until `lost` ends. It checks `time_left` before each poll, and once more before it
/// returns the output.
pub(crate) async fn run_while_held<F: IntoFuture>(
    work: F,
    time_left: impl Fn() -> Result<Duration, Lost>,
    lost: impl Future<Output = Lost>,
) -> Result<F::Output, Lost> {
    let (mut work, mut lost) = (pin!(work.into_future()), pin!(lost));
    poll_fn(|cx| {
        // After the process was paused, the work may be woken before the lease's timer fires. So
        // the clock is read here.
        time_left()?;
        if let Poll::Ready(lost) = lost.as_mut().poll(cx) {
            return Poll::Ready(Err(lost));
        }
        let output = ready!(work.as_mut().poll(cx));
        Poll::Ready(time_left().map(|_| output))
    })
    .await
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("nodes", &self.nodes)
            .field("time_left", &self.time_left())
            .finish()
    }
}
