//! A lock for each of any number of keys.

use super::{Contender, ExclusiveGuard, MultiLock, Mutex, RwLock, escape_key};
use crate::{Curator, Deadline, IntoData, Result, ZPath};

/// A lock for any string or bytes, such as a user's name, a URL or a hash.
///
/// ```
/// # use curator_recipes::{Curator, Result, locks::KeyedLocks};
/// # async fn send_invoice() -> Result<()> { Ok(()) }
/// # async fn run(zk: Curator) -> Result<()> {
/// let customers = KeyedLocks::new(&zk, "/locks/customers")?;
/// let guard = customers.lock("acme/eu").await?;
/// guard.run_fallible(send_invoice()).await?;
/// guard.release().await
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Keys are compared byte by byte, and different keys never wait for each other. A key that is not
/// in use costs nothing, in this process or on the servers.
///
/// # Layout
/// A [`Mutex`] or an [`RwLock`] at `<folder>/<name>`, where the name is the
/// [escaped](escape_key) key. A plain key is its own name, so Java can lock the same path. The path
/// is a [temporary parent](crate::ops::Create::with_temporary_parents), which goes half a second
/// after its last release. A free key costs one round trip, even if it is new.
///
/// The whole key goes into the path. A key that is too long for a path fails with
/// [`TooLarge`](crate::ErrorKind::TooLarge), so hash such keys first.
///
/// The [module](super) lists the other errors, and what suspension, expiry and dropping a future do.
#[derive(Clone, Debug)]
pub struct KeyedLocks(Contender);

impl KeyedLocks {
    /// The locks in `folder`. Nothing is sent yet.
    ///
    /// # Errors
    /// [`InvalidPath`](crate::ErrorKind::InvalidPath).
    pub fn new(zk: &Curator, folder: impl AsRef<str>) -> Result<Self> {
        Contender::new(zk, folder.as_ref()).map(Self)
    }

    /// What this contender's nodes say, in place of `<process id>@<host>`.
    #[must_use]
    pub fn data(self, data: impl IntoData) -> Self {
        Self(self.0.with_data(data))
    }

    /// Waits for the lock of `key`, for as long as it takes.
    pub async fn lock(&self, key: impl AsRef<[u8]>) -> Result<ExclusiveGuard> {
        self.mutex(key).lock().await
    }

    /// Waits for the lock of `key` until `deadline`, which may be a `Duration` from now.
    pub async fn lock_until(
        &self,
        key: impl AsRef<[u8]>,
        deadline: impl Into<Deadline>,
    ) -> Result<ExclusiveGuard> {
        self.mutex(key).lock_until(deadline).await
    }

    /// Takes the lock of `key` if nobody holds it or waits for it.
    pub async fn try_lock(&self, key: impl AsRef<[u8]>) -> Result<Option<ExclusiveGuard>> {
        self.mutex(key).try_lock().await
    }

    /// The mutex of `key`, which is what [`lock`](Self::lock) takes.
    pub fn mutex(&self, key: impl AsRef<[u8]>) -> Mutex {
        Mutex(self.0.at(self.path(key)))
    }

    /// The read-write lock of `key`. Its readers and writers also wait for the key's mutex.
    pub fn rw_lock(&self, key: impl AsRef<[u8]>) -> RwLock {
        RwLock(self.0.at(self.path(key)))
    }

    /// The mutexes of all `keys`, to be taken together. Callers cannot deadlock each other, in
    /// whichever order they list their keys.
    pub fn all(&self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> MultiLock {
        let none = MultiLock::new(&self.0.zk).data(self.0.data.clone());
        let all = keys.into_iter().try_fold(none, |all, key| all.mutex(self.path(key)));
        all.expect("the paths are valid, and all members are mutexes")
    }

    /// Where the lock of `key` lives.
    pub fn path(&self, key: impl AsRef<[u8]>) -> ZPath {
        self.0.path.child(escape_key(key)).expect("an escaped key is a valid name")
    }
}
