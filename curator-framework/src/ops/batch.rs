//! Reads of many nodes, in few round trips.

use std::collections::VecDeque;

use futures::StreamExt;
use futures::stream::FuturesOrdered;

use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::{Curator, ErrorKind, Node, Pending, ReadOp, ReadResult, Result, ZPath};

/// How many batches are on their way at once.
const WINDOW: usize = 4;

/// The number of reads in a batch before any reply has shown how large the nodes are, and at most.
const FIRST_BATCH: usize = 32;
const LARGEST_BATCH: usize = 512;

/// The size of reply to aim for. The server builds each in memory.
const TARGET_REPLY_BYTES: usize = 1 << 20;

impl Curator {
    /// Reads the data and metadata of many nodes, with one result for each path, in their order.
    ///
    /// The reads are split into requests under the size limits, so they are no snapshot.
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
    paths
        .into_iter()
        .map(|path| zk.allowed(ZPath::new(path.as_ref()), Access::Read).map(read))
        .collect()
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

/// How many of `paths`, one at least and `most` at most, fit one request.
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

pub(crate) async fn read_many(
    call: &Call,
    mut reads: &[ReadOp],
) -> Result<Vec<Result<ReadResult>>> {
    let target = TARGET_REPLY_BYTES.min(call.zk.client().settings().max_reply_bytes / 2);
    let mut results = Vec::with_capacity(reads.len());
    let mut in_flight = FuturesOrdered::new();
    let mut most = FIRST_BATCH;
    loop {
        while in_flight.len() < WINDOW && !reads.is_empty() {
            let len = batch_len(&call.zk, reads.iter().map(ReadOp::path), most);
            let batch = reads.split_off(..len).expect("a batch fits");
            in_flight.push_back(read_batch(call.fork(call.zk.clone()), batch));
        }
        let Some(batch) = in_flight.next().await.transpose()? else { return Ok(results) };
        let bytes: usize = batch.iter().map(reply_bytes).sum();
        most = (target.saturating_mul(batch.len()) / bytes.max(1)).clamp(1, LARGEST_BATCH);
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

/// Reads one batch, halving any part whose reply is too large.
async fn read_batch(mut call: Call, batch: &[ReadOp]) -> Result<Vec<Result<ReadResult>>> {
    let mut results = Vec::with_capacity(batch.len());
    let mut parts = VecDeque::from([batch]);
    while let Some(part) = parts.pop_front() {
        match (call.repeat(|session| session.multi_read(part)).await, part) {
            (Ok(found), _) => results.extend(found),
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
