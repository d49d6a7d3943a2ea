//! What the contenders of one session share at one path.
//!
//! A *contender* is a task that holds or waits for a lock, a permit or a leadership. All contenders
//! of one session at one path form a [`Crowd`]. If each of them listed the queue at every turn, a
//! turn among a thousand waiters would cost a thousand names. So they pool what they learn, in a
//! [`Line`]. The line may still show nodes that have gone, which costs a read. It never grants a
//! lock wrongly, because it knows up to which sequence number it has missed no node.

mod line;
pub(crate) mod names;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use self::line::Line;
pub(crate) use self::line::QueueNode;
use self::names::NodeKind;
use crate::{Children, Curator, Deadline, ErrorKind, Result, Session, ZPath, unless};

/// How many contenders of a crowd may be creating their nodes or setting their watches at once. The
/// others wait in this process, where they do not delay the client's other calls.
const WINDOW: usize = 64;

/// Every crowd of this process, by its path including the namespace. A crowd is removed when its
/// last member goes.
static CROWDS: Mutex<BTreeMap<ZPath, BySession>> = Mutex::new(BTreeMap::new());

type BySession = Vec<(Session, Weak<Crowd>)>;
type Listing = BoxFuture<'static, Result<Option<Arc<Children>>>>;

/// The contenders of one session at one path, whichever recipes and views they came through.
///
/// A contender is [admitted](Self::admit), creates its node, and is an [`Arrival`] until it has
/// entered that node in the line. From then on it has a [`Membership`], until it no longer holds or
/// waits. Each member owns one `Arc` of the crowd, so the strong count is the number of members.
pub(crate) struct Crowd {
    whole_path: ZPath,
    line: Mutex<Line>,
    /// The listing that has been requested and not yet answered. Any member that awaits it polls
    /// it.
    listing: Mutex<Option<WeakShared<Listing>>>,
    /// Makes contenders send their creates in the order in which they came. It holds the number of
    /// the latest arrival.
    admissions: tokio::sync::Mutex<u64>,
    window: Semaphore,
    /// The numbers of the [`Arrival`]s that are under way, in rising order.
    arrivals: Mutex<VecDeque<u64>>,
    arrived: Notify,
}

impl Crowd {
    /// The crowd at `path` in the session to which `zk` is pinned. It is made if there is none.
    pub(crate) fn at(zk: &Curator, path: &ZPath) -> Arc<Self> {
        let (session, whole_path) = (zk.session(), zk.namespace().join(path));
        let mut crowds = CROWDS.lock();
        let at_path = crowds.entry(whole_path.clone()).or_default();
        let mut ours = at_path.iter().filter(|(other, _)| other.is_same(&session));
        ours.find_map(|(_, crowd)| crowd.upgrade()).unwrap_or_else(|| {
            let crowd = Arc::new(Self {
                whole_path,
                line: Mutex::default(),
                listing: Mutex::default(),
                admissions: tokio::sync::Mutex::default(),
                window: Semaphore::new(WINDOW),
                arrivals: Mutex::default(),
                arrived: Notify::new(),
            });
            at_path.push((session, Arc::downgrade(&crowd)));
            crowd
        })
    }

    pub(crate) fn line(&self) -> MutexGuard<'_, Line> {
        self.line.lock()
    }

    /// Waits for a place in the [`WINDOW`].
    pub(crate) async fn room(&self) -> SemaphorePermit<'_> {
        self.window.acquire().await.expect("the window is never closed")
    }

    /// Calls `send` once there is room in the window. Contenders that came earlier send first.
    pub(crate) async fn admit<T>(&self, send: impl FnOnce() -> T) -> (Arrival<'_>, T) {
        let mut count = self.admissions.lock().await;
        let room = self.room().await;
        *count += 1;
        self.arrivals.lock().push_back(*count);
        (Arrival { crowd: self, number: *count, _room: room }, send())
    }

    /// Whether a contender should send a listing together with its create, which saves a round trip
    /// if the lock is free. In a larger crowd it does not, because the listing is long and the
    /// other members mostly know enough already.
    pub(crate) fn lists_on_arrival(self: &Arc<Self>, kind: NodeKind) -> bool {
        let (members, mut line) = (Arc::strong_count(self), self.line());
        let is_among_few_readers = kind == NodeKind::Read && members <= 4 && line.len() <= 32;
        members == 1 || is_among_few_readers || line.take_need_for_listing()
    }

    /// Shares the listing that is on its way, or requests a new one. It also says whether the
    /// listing is new.
    pub(crate) fn list(&self, zk: &Curator, path: &ZPath) -> (Shared<Listing>, bool) {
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
        if let Entry::Occupied(mut at_path) = CROWDS.lock().entry(self.whole_path.clone()) {
            at_path.get_mut().retain(|(_, crowd)| crowd.strong_count() > 0);
            if at_path.get().is_empty() {
                at_path.remove();
            }
        }
    }
}

/// A contender whose create has been sent, and whose node is not yet in the line.
pub(crate) struct Arrival<'a> {
    crowd: &'a Crowd,
    number: u64,
    _room: SemaphorePermit<'a>,
}

impl Arrival<'_> {
    /// Ends the arrival, and waits briefly until the earlier arrivals have ended too.
    ///
    /// Their replies came before ours, but their tasks may run later. Until they have entered their
    /// nodes, their sequence numbers look like those of unknown nodes, and we would list the queue
    /// for nothing.
    pub(crate) async fn end_after_earlier_ones(self) {
        let (crowd, number) = (self.crowd, self.number);
        drop(self);
        let earlier_have_ended = async {
            loop {
                let arrived = pin!(crowd.arrived.notified());
                if crowd.arrivals.lock().front().is_none_or(|first| *first > number) {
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
        self.crowd.arrivals.lock().retain(|number| *number != self.number);
        self.crowd.arrived.notify_waiters();
    }
}

/// A contender's membership of its crowd. It lasts as long as the contender holds or waits.
pub(crate) struct Membership {
    pub(crate) crowd: Arc<Crowd>,
    pub(crate) node: QueueNode,
}

impl Membership {
    /// Tells the crowd that this writer is about to create its read node.
    pub(crate) fn announce_downgrade(&self) {
        self.crowd.line().downgrade(&self.node);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.crowd.line().abandon(&self.node);
    }
}
