//! Work on a whole tree of nodes: export, import, copy, compare, measure, protect and delete it.
//!
//! ```
//! use curator_framework::Curator;
//! use curator_framework::tree::{self, Contents, Import};
//! use futures::TryStreamExt;
//!
//! # async fn run(zk: Curator) -> curator_framework::Result<()> {
//! let spool = std::io::Cursor::new(Vec::new());
//! let plan = Import::new(&zk, "/copy")?.plan_copy(&zk, "/config", spool).await?;
//! plan.apply(|_nodes_done| {}).await?;
//!
//! let mut differences = tree::diff(Contents::of(&zk, "/config"), Contents::of(&zk, "/copy"));
//! assert!(differences.try_next().await?.is_none());
//! # Ok(())
//! # }
//! # let nodes = [("/config/rate", "5")];
//! # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
//! # curator_test::run_example(&nodes, start);
//! ```
//!
//! Everything here reads in batches, so the data of a tree is never in memory all at once. The
//! result is not a snapshot: a node that changes meanwhile is seen either before or after the
//! change. Files are read and written with blocking calls.

mod acl;
mod apply;
mod contents;
mod delete;
mod diff;
mod export;
mod format;
mod import;
mod survey;
mod work;

use futures::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};

pub use self::acl::{format_acl, parse_acl, set_acl};
pub use self::contents::Contents;
pub use self::delete::delete;
pub use self::diff::{Difference, diff};
pub use self::export::export;
pub use self::import::{Import, Plan};
pub use self::survey::{Found, Usage, find, usage};
pub use self::work::Action;
use crate::{Curator, Result, ZPath};

/// How many nodes are asked about at once.
const BATCH_NODES: usize = 512;

/// How much data is read at once, unless a single node has more.
const BATCH_BYTES: usize = 4 << 20;

/// Runs `work` on batches of `items`. No request is in flight while the results of a batch are
/// being consumed. So a slow consumer cannot make a call miss its deadline.
fn in_batches<T: Send + 'static, U: Send + 'static, F>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
    work: impl FnMut(Vec<T>) -> F + Send + 'static,
) -> BoxStream<'static, Result<U>>
where
    F: Future<Output = Result<Vec<U>>> + Send + 'static,
{
    flatten(items.try_chunks(BATCH_NODES).map_err(|error| error.1).and_then(work))
}

fn flatten<U: Send + 'static>(
    batches: impl Stream<Item = Result<Vec<U>>> + Send + 'static,
) -> BoxStream<'static, Result<U>> {
    batches.map_ok(|batch| stream::iter(batch).map(Ok)).try_flatten().boxed()
}

/// Whether `path`, in a tree that starts at `top`, is in the servers' `/zookeeper` or in a folder
/// of write slots. Such nodes are not the user's data, so they are not copied and their ACLs are
/// not changed.
fn is_bookkeeping(zk: &Curator, top: &ZPath, path: &ZPath) -> bool {
    let sees_servers_root =
        top.is_root() && zk.namespace().is_root() && zk.client().settings().chroot.is_root();
    let below = path.relative_to(top).unwrap_or_else(ZPath::root);
    let mut names = below.split('/').skip(1).peekable();
    sees_servers_root && names.peek() == Some(&"zookeeper") || names.any(is_slot_folder)
}

/// Whether `name` is that of a folder for write slots: `_receipts`, `_receipts-2`, and so on.
fn is_slot_folder(name: &str) -> bool {
    let is_number = |rest: &str| rest.strip_prefix('-').is_some_and(|n| n.parse::<u8>().is_ok());
    name.strip_prefix("_receipts").is_some_and(|rest| rest.is_empty() || is_number(rest))
}

/// Orders paths as a walk visits them: parents first, and siblings by name.
fn walk_order(left: &ZPath, right: &ZPath) -> std::cmp::Ordering {
    left.split('/').cmp(right.split('/'))
}
