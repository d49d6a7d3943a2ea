//! Opening a stream for writing.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use curator_framework::Deadline;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::catalogue::{LedgerSettings, LockedStream, SegmentList};
use super::lock::{DEFAULT_WAIT, Lock};
use super::{LogStream, StreamWriter};
use crate::log::engine::Limits;
use crate::{Error, Quorum, Result};

/// A writer to be opened. Awaiting it makes the stream if there is none, waits for its lock, and
/// recovers the segments that an earlier writer has left in progress.
///
/// Once the open has succeeded, earlier writers can get no further record into the stream. Every
/// record that they acknowledge is already in it, and readers see them all.
///
/// # Errors
///
/// [`DlogError::Locked`](super::DlogError::Locked) if another writer still holds the lock at the
/// [deadline](Self::deadline). If a recovery fails, nothing is lost and the open can be repeated.
///
/// # Cancel safety
///
/// An open that is dropped leaves the lock's queue.
#[derive(Clone)]
#[must_use = "builders do nothing unless awaited"]
pub struct OpenStreamWriter {
    stream: LogStream,
    quorum: Result<Quorum>,
    password: Bytes,
    limits: Limits,
    deadline: Option<Deadline>,
}

impl LogStream {
    /// Becomes the stream's one writer when awaited.
    #[doc(alias = "openAsyncLogWriter")]
    pub fn writer(&self) -> OpenStreamWriter {
        OpenStreamWriter::new(self.clone())
    }
}

impl OpenStreamWriter {
    fn new(stream: LogStream) -> Self {
        let limits = Limits::new(&stream.namespace.client.cluster.settings);
        let (quorum, password) = (Ok(Quorum::default()), Bytes::new());
        Self { stream, quorum, password, limits, deadline: None }
    }

    /// The [quorum](crate::CreateLedger::quorum) of this writer's ledgers. The default is 3, 2, 2.
    pub fn quorum(mut self, ensemble: usize, write: usize, ack: usize) -> Self {
        self.quorum = Quorum::new(ensemble, write, ack);
        self
    }

    /// The password of the stream's ledgers, which is Java's setting `digestPw`. The default is
    /// empty. Java could not read a stream with two passwords, so the open fails with
    /// [`Error::WrongPassword`] if the newest segment has another.
    pub fn password(mut self, password: impl AsRef<[u8]>) -> Self {
        self.password = Bytes::copy_from_slice(password.as_ref());
        self
    }

    /// When to stop waiting for another writer to close, or for its session to end. The default is
    /// after 30 s. The limit covers the wait for the lock, and not the recovery that follows.
    pub fn deadline(mut self, limit: impl Into<Deadline>) -> Self {
        self.deadline = Some(limit.into());
        self
    }

    /// Completes a segment once it holds this many bytes. The default is 256 MiB.
    pub fn roll_bytes(mut self, bytes: u64) -> Self {
        self.limits.roll_bytes = bytes;
        self
    }

    /// Completes a segment this long after its first record. The default is two hours.
    pub fn roll_age(mut self, age: Duration) -> Self {
        self.limits.roll_age = age;
        self
    }

    async fn open(self) -> Result<StreamWriter> {
        let Self { stream, quorum, password, limits, deadline } = self;
        let deadline = deadline.unwrap_or_else(|| DEFAULT_WAIT.into());
        let (quorum, limits, namespace) = (quorum?, limits.checked()?, &stream.namespace);
        namespace.client.cluster.new_ensemble(quorum).await?;
        let lock = loop {
            stream.create().await?;
            if let Some(lock) = Lock::acquire(&namespace.zk, &stream.node("lock"), deadline).await?
            {
                break lock;
            }
        };
        let mut hold = LockedStream::new(&stream, lock).await?;
        if let Some(newest) = hold.list.all.last() {
            let ledger = namespace.client.open_ledger(newest.ledger).password(&password).await;
            if let Err(error) = ledger
                && !matches!(error, Error::NoSuchLedger { .. })
            {
                return Err(stream.in_segment(newest, error));
            }
        }
        hold.settle().await?;
        hold.check_numbers()?;
        let settings = LedgerSettings { quorum, password };
        Ok(StreamWriter::start(SegmentList { hold, settings, draft: None }, limits))
    }
}

impl IntoFuture for OpenStreamWriter {
    type Output = Result<StreamWriter>;
    type IntoFuture = BoxFuture<'static, Result<StreamWriter>>;

    fn into_future(self) -> Self::IntoFuture {
        self.open().boxed()
    }
}

impl fmt::Debug for OpenStreamWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenStreamWriter").field("path", self.stream.path()).finish_non_exhaustive()
    }
}
