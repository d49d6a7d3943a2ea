//! One typed and validated value that follows a node or a tree.
//!
//! ```
//! use curator_recipes::settings::Settings;
//!
//! #[derive(serde::Deserialize)]
//! struct Pool {
//!     min: u32,
//!     max: u32,
//! }
//!
//! # use curator_recipes::Curator;
//! # async fn run(zk: Curator) -> curator_recipes::Result<()> {
//! // From the nodes /pool/min and /pool/max.
//! let pool = Settings::<Pool>::tree(&zk, "/pool")
//!     .validate(|pool| if pool.min <= pool.max { Ok(()) } else { Err("min is above max") })
//!     .await?;
//! println!("at most {}", pool.get().max);
//! # Ok(())
//! # }
//! # let nodes = [("/pool/min", "1"), ("/pool/max", "8")];
//! # curator_test::run_example(&nodes, async |at| run(Curator::builder(at).connect().await?).await);
//! ```

mod builder;
mod deserializer;

use std::fmt;
use std::sync::Arc;

pub use builder::SettingsBuilder;
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::builder::Reader;
use crate::cache::{Cache, Snapshot, Status};
use crate::{Curator, Deadline, Error, ErrorKind, Result, ZPath, Zxid};

/// A value that changes while the program runs, and that a bad edit cannot break.
///
/// [The module](self) has an example. A [`Cache`] follows the nodes, and a task decodes and
/// validates a new value after each change. Clones share the cache and the task, which stop when
/// the last clone is dropped.
///
/// - There is always a value. Starting fails if there is no valid value, and after a bad edit the
///   last valid value stays.
/// - A value comes from a state that the server really had, so it shows all of a transaction or
///   none of it. Make edits that belong together in one transaction.
/// - The value never goes back to an earlier state. If edits come quickly, only the last may be
///   seen.
///
/// # Layout
/// It creates no node. [`node`](Self::node) and [`tree`](Self::tree) say what it reads.
///
/// # Suspension and expiry
/// It keeps its value through outages and expiries, and catches up afterwards.
pub struct Settings<T> {
    follower: Arc<Follower<T>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

struct Follower<T> {
    zk: Curator,
    cache: Cache,
    reader: Reader<T>,
    /// The fingerprint of the nodes that `latest` was decoded from. It stays locked during an
    /// update, so updates run one at a time.
    fingerprint: Mutex<Fingerprint>,
    latest: watch::Sender<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    /// Why the present nodes were refused, if they were.
    refusal: Option<Error>,
}

/// Identifies one state of the nodes, so that each state is decoded only once. It holds each node's
/// path, `mzxid` and `mtime`, and the first error that the cache has for any node.
#[derive(PartialEq)]
struct Fingerprint(Vec<(ZPath, Zxid, i64)>, Option<(Option<ZPath>, ErrorKind)>);

impl Fingerprint {
    fn of(nodes: &Snapshot) -> Self {
        let writes = nodes.iter().map(|it| (it.path().clone(), it.stat().mzxid, it.stat().mtime));
        Self(writes.collect(), nodes.faults().next().map(|it| (it.path().cloned(), it.kind())))
    }
}

impl<T: Send + Sync + 'static> Settings<T> {
    async fn start(zk: Curator, cache: Cache, reader: Reader<T>) -> Result<Self> {
        let first = cache.wait_until(zk.default_deadline(), Snapshot::is_point_in_time).await?;
        let latest = watch::Sender::new(State { value: reader.read(&first)?, refusal: None });
        let fingerprint = Mutex::new(Fingerprint::of(&first));
        let follower = Arc::new(Follower { zk, cache, reader, fingerprint, latest });
        let task = AbortOnDropHandle::new(tokio::spawn(follower.clone().follow()));
        Ok(Self { follower, _task: Arc::new(task) })
    }

    /// The last good value. This is a local read, cheap enough for every request.
    pub fn get(&self) -> Arc<T> {
        self.follower.latest.borrow().value.clone()
    }

    /// The reason why the latest edit was refused. While this is `Some`, [`get`](Self::get) returns
    /// an older value than the nodes hold.
    pub fn refusal(&self) -> Option<Error> {
        self.follower.latest.borrow().refusal.clone()
    }

    /// Whether the cache of the nodes is up to date.
    pub fn status(&self) -> Status {
        self.follower.cache.status()
    }

    /// Yields each new value from now on, or the reason why an edit was refused. The stream keeps
    /// the settings running, and ends when the client closes.
    pub fn changes(&self) -> BoxStream<'static, Result<Arc<T>>> {
        let start = (self.clone(), self.follower.latest.subscribe());
        let changes = stream::unfold(start, async |(this, mut latest)| {
            latest.changed().await.ok()?;
            let state = latest.borrow_and_update().result();
            Some((state, (this, latest)))
        });
        changes.take_until(self.follower.zk.closing()).boxed()
    }

    /// Returns the value once it includes every edit that any client has completed. That costs one
    /// quorum sync.
    ///
    /// # Errors
    /// The [`refusal`](Self::refusal), or those of [`Cache::sync`].
    pub async fn sync(&self) -> Result<Arc<T>> {
        let Follower { zk, cache, latest, .. } = &*self.follower;
        let deadline = zk.default_deadline();
        cache.sync().await?;
        cache.wait_until(deadline, |_| self.follower.update()).await?;
        latest.borrow().result()
    }
}

impl<T> State<T> {
    fn result(&self) -> Result<Arc<T>> {
        self.refusal.clone().map_or_else(|| Ok(self.value.clone()), Err)
    }
}

impl<T> Follower<T> {
    async fn follow(self: Arc<Self>) {
        let for_ever = |_: &Snapshot| {
            self.update();
            false
        };
        _ = self.cache.wait_until(Deadline::Never, for_ever).await;
    }

    /// Decodes the cache's present nodes, if they have changed. Returns `false` and does nothing if
    /// they may show only part of a transaction.
    fn update(&self) -> bool {
        let mut fingerprint = self.fingerprint.lock();
        let nodes = self.cache.snapshot();
        if !nodes.is_point_in_time() {
            return false;
        }
        let present = Fingerprint::of(&nodes);
        if *fingerprint != present {
            *fingerprint = present;
            match self.reader.read(&nodes) {
                Ok(value) => _ = self.latest.send_replace(State { value, refusal: None }),
                Err(error) => {
                    self.latest.send_modify(|state| state.refusal = Some(error.clone()));
                    // If the cause is a node that the cache could not read, the cache has already
                    // reported it.
                    if fingerprint.1.is_none() {
                        self.zk.report_background_error(error);
                    }
                }
            }
        }
        true
    }
}

impl<T> Clone for Settings<T> {
    fn clone(&self) -> Self {
        Self { follower: self.follower.clone(), _task: self._task.clone() }
    }
}

/// Leaves out the value, which may hold secrets.
impl<T> fmt::Debug for Settings<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Settings").field(self.follower.cache.path()).finish()
    }
}
