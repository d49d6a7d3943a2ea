//! Naming, listing and creating streams, and the znodes that a stream has.
//!
//! | Znode under `NAME/<default>` | What it holds |
//! |---|---|
//! | `version` | The four bytes of -1 |
//! | `ledgers` | The highest segment number that was begun; its children are the segments |
//! | `maxtxid` | The highest transaction id of the completed segments |
//! | `allocation` | The id of a ledger that no segment lists, and that the next writer deletes |
//! | `lock`, `readLock` | The queues of writers, and of Java's readers that ask for a lock |
//! | `subscribers/ID` | A subscriber's position; its lock is `readLock` below it |

use curator_framework::{ErrorKind, ZPath, unless};
use futures::future::try_join;

use super::format::Segment;
use super::{DlogError, Namespace, lock};
use crate::error::log::LogError;
use crate::log::commit;
use crate::metadata::{Folder, children_or_none, fresh, get_fresh};
use crate::{Error, Result};

/// The child of a stream's znode that holds everything else.
const HOME: &str = "<default>";
pub(super) const LAYOUT_VERSION: &[u8] = &[0xff; 4];

const NODES: [(&str, &[u8]); 6] = [
    ("version", LAYOUT_VERSION),
    ("ledgers", b"0"),
    ("maxtxid", b"0"),
    ("allocation", b""),
    ("lock", b""),
    ("readLock", b""),
];

/// Whether DistributedLog keeps this child of a namespace for itself.
fn is_reserved(name: &str) -> bool {
    name.starts_with(['.', '<'])
}

/// A handle to the stream with one name. It holds nothing on any server and needs no closing.
///
/// Calls that do not make the stream fail with [`Error::NoSuchLog`] if there is none.
#[derive(Clone, Debug)]
#[doc(alias = "DistributedLogManager")]
pub struct LogStream {
    pub(super) namespace: Namespace,
    path: ZPath,
}

impl Namespace {
    /// The stream with this name, which need not exist yet. Nothing is sent.
    ///
    /// # Errors
    ///
    /// If Java would refuse the name. It may hold `/`, but no space, `<` or `>`, and may not start
    /// with `.`.
    #[doc(alias = "openLog")]
    pub fn stream(&self, name: impl AsRef<str>) -> Result<LogStream> {
        let name = name.as_ref();
        LogStream::new(self.clone(), name)
    }

    /// The names of all streams in order, those with a `/` included.
    #[doc(alias = "getLogs")]
    pub async fn streams(&self) -> Result<Vec<String>> {
        self.zk.sync("/").await?;
        let (mut level, mut streams) = (vec![self.path().to_string()], Vec::new());
        while !level.is_empty() {
            let listings = self.zk.children_many(&level).await?;
            for (path, listing) in std::mem::take(&mut level).into_iter().zip(listings) {
                let names = unless(ErrorKind::NoNode, listing)?;
                let stream = path.get(self.path().len() + 1..);
                for name in names.unwrap_or_default() {
                    if name == HOME {
                        streams.extend(stream.map(str::to_owned));
                    } else if !name.starts_with('<') && (stream.is_some() || !is_reserved(&name)) {
                        level.push(format!("{path}/{name}"));
                    }
                }
            }
        }
        streams.sort_unstable();
        Ok(streams)
    }
}

impl LogStream {
    fn new(namespace: Namespace, name: &str) -> Result<Self> {
        let name = name.strip_prefix('/').unwrap_or(name);
        if name.is_empty() || is_reserved(name) || name.contains([' ', '<', '>']) {
            return Err(Error::InvalidArgument(format!(
                "{name:?} cannot name a stream: a name is not empty, does not start with a dot, \
                 and has no space, < or >"
            )));
        }
        let path = ZPath::new(format!("{}/{name}", namespace.path()))?;
        Ok(Self { namespace, path })
    }

    /// The stream's name in its namespace.
    pub fn name(&self) -> &str {
        &self.path[self.namespace.path().len() + 1..]
    }

    /// The stream's znode, by which errors name it.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// Makes an empty stream unless there is one, so that readers can start before the first writer.
    #[doc(alias = "createLog")]
    pub async fn create(&self) -> Result<()> {
        let (zk, home) = (&self.namespace.zk, self.home());
        loop {
            let look = || try_join(Folder::at(zk, &home), children_or_none(zk, &home));
            let (folder, present) = fresh(zk, look).await?;
            let is_missing = |(name, _): &(&str, _)| !present.iter().any(|found| found == name);
            let missing: Vec<_> = NODES.into_iter().filter(is_missing).collect();
            let Some((first, _)) = missing.first() else { return Ok(()) };
            let mut change = folder.make_in(zk.transaction().uncompressed())?;
            for (name, data) in &missing {
                change = change.op(folder.op(&self.node(name), *data)?);
            }
            match commit(zk, change).await {
                Err(error) if error.kind() == ErrorKind::NodeExists => {}
                Err(error) if folder.is_outdated_by(&error, &self.node(first)) => {}
                created => return Ok(created?),
            }
        }
    }

    /// Whether the stream exists.
    #[doc(alias = "logExists")]
    pub async fn exists(&self) -> Result<bool> {
        Ok(get_fresh(&self.namespace.zk, &self.node("ledgers")).await?.is_some())
    }

    /// The id of the client that holds the writers' lock, if any does.
    pub async fn lock_holder(&self) -> Result<Option<String>> {
        lock::holder(&self.namespace.zk, &self.node("lock")).await
    }

    /// Waits until the stream exists, however long that takes.
    pub async fn created(&self) -> Result<()> {
        let (zk, path) = (&self.namespace.zk, self.node("ledgers"));
        let mut outage = zk.outage();
        loop {
            match zk.exists(&path).watched().await {
                Ok((Some(_), _)) => return Ok(()),
                // If the watch has failed, the next read says why.
                Ok((None, changed)) => _ = zk.watch_deadline().run(changed).await,
                Err(error) => outage.wait(error).await?,
            }
        }
    }

    pub(super) fn home(&self) -> String {
        format!("{}/{HOME}", self.path)
    }

    pub(super) fn node(&self, name: &str) -> String {
        format!("{}/{HOME}/{name}", self.path)
    }

    pub(super) fn segment_node(&self, name: &str) -> String {
        self.node(&format!("ledgers/{name}"))
    }

    pub(super) fn missing(&self) -> Error {
        Error::NoSuchLog { path: self.path.to_string() }
    }

    pub(super) fn taken_over(&self) -> Error {
        Error::Log(LogError::TakenOver { path: self.path.to_string() })
    }

    pub(super) fn damaged(&self, segment: &str, reason: String) -> Error {
        DlogError::Damaged { stream: self.path.to_string(), segment: segment.into(), reason }.into()
    }

    /// Adds the stream and the segment to an error about that segment's ledger.
    pub(super) fn in_segment(&self, segment: &Segment, error: Error) -> Error {
        match error {
            Error::Dlog(_) | Error::ZooKeeper(_) => error,
            Error::NoSuchLedger { ledger } => {
                self.damaged(&segment.name, format!("its ledger {ledger} does not exist"))
            }
            cause => Error::Dlog(DlogError::InSegment {
                stream: self.path.to_string(),
                segment: segment.name.clone(),
                cause: Box::new(cause),
            }),
        }
    }
}
