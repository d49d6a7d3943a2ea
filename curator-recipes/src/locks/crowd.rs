//! What the contenders of one session share at one path.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::NodeKind;
use super::line::{Line, Spot};
use crate::{Children, Curator, Deadline, ErrorKind, Result, Session, ZPath, unless};

/// How many contenders may be creating their nodes or setting their watches at once. The others wait
/// their turn here, where they do not delay the client's other calls.
const WINDOW: usize = 64;

/// Every crowd of this process, by its path with the namespace. A crowd leaves with its last member.
static CROWDS: Mutex<BTreeMap<ZPath, BySession>> = Mutex::new(BTreeMap::new());

type BySession = Vec<(Session, Weak<Crowd>)>;
type Listing = BoxFuture<'static, Result<Option<Arc<Children>>>>;

/// The contenders of one session at one path, whichever recipes and views they came through.
pub(super) struct Crowd {
    whole_path: ZPath,
    line: Mutex<Line>,
    /// The listing that is on its way. Whoever waits for it drives it.
    listing: Mutex<Option<WeakShared<Listing>>>,
    /// Lets contenders send their creates one by one, in the order in which they came.
    turnstile: tokio::sync::Mutex<u64>,
    window: Semaphore,
    /// The numbers of the [`Arrival`]s that are under way.
    arrivals: Mutex<BTreeSet<u64>>,
    arrived: Notify,
}

impl Crowd {
    /// `zk` is pinned.
    pub(super) fn at(zk: &Curator, path: &ZPath) -> Arc<Self> {
        let (session, whole_path) = (zk.session(), zk.namespace().join(path));
        let mut crowds = CROWDS.lock();
        let at_path = crowds.entry(whole_path.clone()).or_default();
        let mut ours = at_path.iter().filter(|(other, _)| other.is_same(&session));
        ours.find_map(|(_, crowd)| crowd.upgrade()).unwrap_or_else(|| {
            let crowd = Arc::new(Self {
                whole_path,
                line: Mutex::default(),
                listing: Mutex::default(),
                turnstile: tokio::sync::Mutex::default(),
                window: Semaphore::new(WINDOW),
                arrivals: Mutex::default(),
                arrived: Notify::new(),
            });
            at_path.push((session, Arc::downgrade(&crowd)));
            crowd
        })
    }

    pub(super) fn line(&self) -> MutexGuard<'_, Line> {
        self.line.lock()
    }

    /// Waits for a place in the [`WINDOW`].
    pub(super) async fn room(&self) -> SemaphorePermit<'_> {
        self.window.acquire().await.expect("the window is never closed")
    }

    /// Calls `send` once there is room, after that of every contender which came earlier.
    pub(super) async fn admit<T>(&self, send: impl FnOnce() -> T) -> (Arrival<'_>, T) {
        let mut count = self.turnstile.lock().await;
        let room = self.room().await;
        *count += 1;
        self.arrivals.lock().insert(*count);
        (Arrival { crowd: self, number: *count, _room: room }, send())
    }

    /// Whether a contender should send a listing with its create, which saves a round trip if the
    /// lock is free. In a crowd the listing is long, and what others have learnt is mostly enough.
    pub(super) fn lists_on_arrival(self: &Arc<Self>, kind: NodeKind) -> bool {
        let (members, mut line) = (Arc::strong_count(self), self.line());
        let is_among_few_readers = kind == NodeKind::Read && members <= 4 && line.len() <= 32;
        members == 1 || is_among_few_readers || line.take_need_for_listing()
    }

    /// The listing that is on its way, or else a new one, and whether it is new.
    pub(super) fn list(&self, zk: &Curator, path: &ZPath) -> (Shared<Listing>, bool) {
        let mut slot = self.listing.lock();
        let running = slot.as_ref().and_then(WeakShared::upgrade);
        if let Some(running) = running.filter(|running| running.peek().is_none()) {
            return (running, false);
        }
        let listed = zk.children(path).patient().send();
        let listing = listed.map(|listed| Ok(unless(ErrorKind::NoNode, listed)?.map(Arc::new)));
        let listing = listing.boxed().shared();
        *slot = listing.downgrade();
        (listing, true)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        let mut crowds = CROWDS.lock();
        if let Some(at_path) = crowds.get_mut(&self.whole_path) {
            at_path.retain(|(_, crowd)| crowd.strong_count() > 0);
            if at_path.is_empty() {
                crowds.remove(&self.whole_path);
            }
        }
    }
}

/// A contender whose create has been sent, and whose node is not yet in the line.
pub(super) struct Arrival<'a> {
    crowd: &'a Crowd,
    number: u64,
    _room: SemaphorePermit<'a>,
}

impl Arrival<'_> {
    /// Ends the arrival, and waits a moment for earlier ones to end. Their replies came before ours,
    /// but their tasks may run later, and their numbers would then look like another session's.
    pub(super) async fn end_after_earlier_ones(self) {
        let (crowd, number) = (self.crowd, self.number);
        drop(self);
        let earlier_have_ended = async {
            loop {
                let arrived = pin!(crowd.arrived.notified());
                if crowd.arrivals.lock().first().is_none_or(|first| *first > number) {
                    return;
                }
                arrived.await;
            }
        };
        Deadline::after(Duration::from_millis(100)).run(earlier_have_ended).await;
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        self.crowd.arrivals.lock().remove(&self.number);
        self.crowd.arrived.notify_waiters();
    }
}

/// A contender's membership of its crowd. It lasts as long as the contender holds or waits.
pub(crate) struct Seat {
    pub(super) crowd: Arc<Crowd>,
    pub(super) spot: Spot,
}

impl Seat {
    /// Tells the crowd that this writer is about to create its read node.
    pub(super) fn announce_downgrade(&self) {
        self.crowd.line().downgrade(&self.spot);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.crowd.line().abandon(&self.spot);
    }
}
