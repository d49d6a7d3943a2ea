//! Reads of many nodes, in few round trips.
//!
//! A server builds the whole reply to a multi-read in its heap, and keeps it there until it has
//! been sent. Too many large replies at once would crash it. We cannot know a node's size before
//! reading it, and a run of small nodes does not show that the next ones are small. So we limit the
//! reads in flight as if every node had the largest size that a server accepts.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesOrdered;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::{Curator, Error, ErrorKind, Node, Outcome, Pending, ReadOp, ReadResult, Result, ZPath};

const MIB: usize = 1 << 20;

/// The size of the largest reply that one batch can get, in MiB.
const WORST_REPLY: usize = 32;

/// How many batches one call has in flight. All calls of a client together may have this many
/// batches of the worst size, which is about a tenth of a server's default heap.
const WINDOW: usize = 3;

/// The size of reply to aim for once nodes have turned out to be large.
const TARGET_REPLY_BYTES: usize = MIB;

/// What all the batched reads of one client share.
pub(crate) struct ReadBudget {
    /// One permit for each MiB that the replies in flight could take at worst.
    replies: Semaphore,
    /// How many reads would make a reply of the target size, going by the latest reply.
    fitting_reads: AtomicUsize,
}

impl Default for ReadBudget {
    fn default() -> Self {
        Self { replies: Semaphore::new(WINDOW * WORST_REPLY), fitting_reads: usize::MAX.into() }
    }
}

impl Curator {
    /// Reads the data and metadata of many nodes, with one result for each path, in their order.
    ///
    /// The reads are split into several requests, so they are not a snapshot. To protect the
    /// servers' memory, a request has at most 32 reads, and a client has at most 96 reads in
    /// flight. Both numbers shrink in proportion if `max_request_bytes` allows nodes of more than 1
    /// MiB. On ZooKeeper 3.5 each read is a separate request.
    pub fn get_many(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> GetMany {
        GetMany {
            options: Options::new(self),
            reads: reads(self, paths, ReadOp::Get),
            compressed: None,
        }
    }

    /// Lists the children of many nodes, as [`get_many`](Self::get_many) reads their data.
    pub fn children_many(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> ChildrenMany {
        ChildrenMany { options: Options::new(self), reads: reads(self, paths, ReadOp::Children) }
    }
}

fn reads(
    zk: &Curator,
    paths: impl IntoIterator<Item: AsRef<str>>,
    read: fn(ZPath) -> ReadOp,
) -> Result<Vec<ReadOp>> {
    paths.into_iter().map(|path| zk.allowed(ZPath::new(path), Access::Read).map(read)).collect()
}

/// The builder of [`Curator::get_many`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct GetMany {
    options: Options,
    reads: Result<Vec<ReadOp>>,
    compressed: Option<bool>,
}

/// The builder of [`Curator::children_many`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct ChildrenMany {
    options: Options,
    reads: Result<Vec<ReadOp>>,
}

awaitable!(GetMany => Vec<Result<Node>>);
awaitable!(ChildrenMany => Vec<Result<Vec<String>>>);

const FITS: &str = "a driver answers each read in kind";

impl GetMany {
    /// Decompresses the data.
    pub fn decompressed(self) -> Self {
        Self { compressed: Some(true), ..self }
    }

    /// Returns the data as it is stored, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        Self { compressed: Some(false), ..self }
    }

    fn run(self) -> Pending<Vec<Result<Node>>> {
        self.options.run("get_many", Ok(ZPath::root()), move |call, _| async move {
            let reads = self.reads?;
            let results = reads.iter().zip(read_many(&call, &reads).await?);
            let unpack = |(read, result): (&ReadOp, Result<_>)| match result? {
                ReadResult::Node(node) => call.zk.unpack(read.path(), node, self.compressed),
                ReadResult::Children(_) => unreachable!("{FITS}"),
            };
            Ok(results.map(unpack).collect())
        })
    }
}

impl ChildrenMany {
    fn run(self) -> Pending<Vec<Result<Vec<String>>>> {
        self.options.run("children_many", Ok(ZPath::root()), move |call, _| async move {
            let names = |result: Result<_>| match result? {
                ReadResult::Children(names) => Ok(names),
                ReadResult::Node(_) => unreachable!("{FITS}"),
            };
            Ok(read_many(&call, &self.reads?).await?.into_iter().map(names).collect())
        })
    }
}

/// How many of the first `paths` fit in one request. The result is at least 1 and at most `most`.
pub(super) fn batch_len<'a>(
    zk: &Curator,
    paths: impl Iterator<Item = &'a ZPath>,
    most: usize,
) -> usize {
    /// More than the protocol adds to an operation's path, or to a whole multi.
    const OVERHEAD: usize = 32;
    let settings = zk.client().settings();
    let prefix = settings.chroot.len() + zk.namespace().len() + OVERHEAD;
    let mut size = OVERHEAD;
    let fits = |path: &&ZPath| {
        size += prefix + path.len();
        size <= settings.max_request_bytes
    };
    paths.take(most).take_while(fits).count().max(1)
}

/// One result for each read, in their order.
pub(crate) async fn read_many(call: &Call, reads: &[ReadOp]) -> Result<Vec<Result<ReadResult>>> {
    // The reads run on their own task. Otherwise a call that was started with `send()` and is not
    // yet awaited would hold its permits, and block the client's other batched reads.
    let work = Pending::new(read_batches(call.fork(call.zk.clone()), reads.to_vec())).started();
    let ended = AbortOnDropHandle::new(tokio::spawn(work.in_current_span())).await;
    ended.unwrap_or_else(|end| match end.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::new(ErrorKind::Closed, Outcome::NotSent)),
    })
}

async fn read_batches(call: Call, reads: Vec<ReadOp>) -> Result<Vec<Result<ReadResult>>> {
    let (budget, settings) = (&call.zk.shared().read_budget, call.zk.client().settings());
    let target = TARGET_REPLY_BYTES.min(settings.max_reply_bytes / 2);
    // `max_request_bytes` follows the servers' `jute.maxbuffer`, which limits a node's data.
    let worst_node = settings.max_request_bytes.div_ceil(MIB).clamp(1, WORST_REPLY);
    let read = async |batch: &[ReadOp]| {
        let room = budget.replies.acquire_many((batch.len() * worst_node) as u32);
        let timeout = || Error::new(ErrorKind::Timeout, Outcome::NotSent);
        let _room = call.deadline.run(room).await.ok_or_else(timeout)?;
        read_batch(call.fork(call.zk.clone()), batch).await
    };
    let (mut unsent, mut results) = (&reads[..], Vec::with_capacity(reads.len()));
    let mut in_flight = FuturesOrdered::new();
    loop {
        let most = budget.fitting_reads.load(Ordering::Relaxed).clamp(1, WORST_REPLY / worst_node);
        while in_flight.len() < WINDOW && !unsent.is_empty() {
            let len = batch_len(&call.zk, unsent.iter().map(ReadOp::path), most);
            in_flight.push_back(read(unsent.split_off(..len).expect("a batch fits")));
        }
        let Some(batch) = in_flight.next().await.transpose()? else { return Ok(results) };
        let bytes: usize = batch.iter().map(reply_bytes).sum();
        budget.fitting_reads.store(target * batch.len() / bytes.max(1), Ordering::Relaxed);
        results.extend(batch);
    }
}

fn reply_bytes(result: &Result<ReadResult>) -> usize {
    const STAT_AND_HEADER: usize = 81;
    STAT_AND_HEADER
        + match result {
            Ok(ReadResult::Node(node)) => node.data.len(),
            Ok(ReadResult::Children(names)) => names.iter().map(|name| 4 + name.len()).sum(),
            Err(_) => 0,
        }
}

/// Reads one batch. If a reply is over `max_reply_bytes`, its reads are split in two and sent
/// again.
async fn read_batch(mut call: Call, batch: &[ReadOp]) -> Result<Vec<Result<ReadResult>>> {
    let mut results = Vec::with_capacity(batch.len());
    let mut parts = VecDeque::from([batch]);
    while let Some(part) = parts.pop_front() {
        match (call.repeat(|session| session.multi_read(part)).await, part) {
            (Ok(found), _) => results.extend(found),
            (Err(error), _) if error.kind() == ErrorKind::Unsupported => {
                let singles = part.iter().map(|read| read_alone(call.fork(call.zk.clone()), read));
                results.extend(try_join_all(singles).await?);
            }
            (Err(error), _) if !matches!(error.kind(), ErrorKind::TooLarge { .. }) => {
                return Err(error);
            }
            (Err(error), [only]) => results.push(Err(error.with_path(only.path().clone()))),
            (Err(_), _) => {
                let (first, second) = part.split_at(part.len() / 2);
                parts.push_front(second);
                parts.push_front(first);
            }
        }
    }
    Ok(results)
}

/// Does one read of a batch on a server that has no multi-read. The inner error concerns this node
/// alone, and the outer one the whole call.
async fn read_alone(mut call: Call, read: &ReadOp) -> Result<Result<ReadResult>> {
    use ErrorKind::{NoAuth, NoNode, TooLarge};
    let found = match read {
        ReadOp::Get(path) => call.repeat(|session| session.get(path)).await.map(ReadResult::Node),
        ReadOp::Children(path) => {
            let listed = call.repeat(|session| session.children(path)).await;
            listed.map(|listed| ReadResult::Children(listed.names))
        }
    };
    match found {
        Err(error) if !matches!(error.kind(), NoNode | NoAuth | TooLarge { .. }) => Err(error),
        found => Ok(found),
    }
}
