//! Under-replicated ledgers.
//!
//! Java's auditor creates a znode, called a *mark* here, for each ledger that lacks copies. The
//! mark names the bookies whose copies are missing, and tells the replication workers to repair the
//! ledger.

use std::time::{Duration, SystemTime};

use curator_framework::{Curator, ErrorKind};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::Admin;
use crate::metadata::children_or_none;
use crate::metadata::text::{Message, Printer};
use crate::{BookieId, Error, LedgerId, Result};

const MARKS: &str = "underreplication/ledgers";
/// A mark has four parent znodes, one for each 16 bits of its ledger's id.
const LEVELS: usize = 4;
const READS_IN_FLIGHT: usize = 64;

/// A ledger that the auditor has marked for repair.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnderReplicated {
    /// The ledger.
    pub ledger: LedgerId,
    /// The bookies whose copies are missing.
    pub missing: Vec<BookieId>,
    /// When it was marked, if the auditor recorded that.
    pub since: Option<SystemTime>,
    /// Who is repairing it now.
    pub worker: Option<String>,
}

struct Mark {
    missing: Vec<BookieId>,
    millis: Option<u64>,
    version: i32,
}

/// The name of a ledger's mark, and of its replication lock.
pub(super) fn node_name(ledger: LedgerId) -> String {
    format!("urL{:010}", ledger.0)
}

impl Admin {
    /// The ledgers that are marked as under-replicated, by rising id. Only a running auditor marks
    /// any.
    #[doc(alias = "listunderreplicated", alias = "queryautorecoverystatus")]
    pub fn under_replicated(
        &self,
    ) -> impl Stream<Item = Result<UnderReplicated>> + Send + Unpin + use<> {
        let admin = self.clone();
        let start = async move {
            admin.cluster.zk.sync(&admin.cluster.root).await?;
            let marks = nodes(admin.cluster.zk.clone(), &admin.cluster.root);
            let describe = move |(_, ledger)| admin.clone().describe_mark(ledger);
            let marks = marks.map_ok(describe).try_buffered(READS_IN_FLIGHT);
            Ok::<_, Error>(marks.try_filter_map(futures::future::ok))
        };
        stream::once(start).try_flatten().boxed()
    }

    async fn describe_mark(self, ledger: Option<LedgerId>) -> Result<Option<UnderReplicated>> {
        let Some(ledger) = ledger else { return Ok(None) };
        let Some(Mark { missing, millis, .. }) = self.mark(ledger).await? else { return Ok(None) };
        let since =
            millis.and_then(|ms| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(ms)));
        let lock = self.lock_path(ledger);
        let worker = self.read_text(lock, |lock, _| lock.optional("bookieId")).await?;
        // A bookie also takes this lock to collect garbage, and may then leave its name out.
        Ok(Some(UnderReplicated {
            ledger,
            missing,
            since,
            worker: worker.map(Option::unwrap_or_default),
        }))
    }

    /// Removes the `repaired` bookies from the ledger's mark. If no bookie is left, it deletes the
    /// mark.
    pub(super) async fn unmark(&self, ledger: LedgerId, repaired: &[BookieId]) -> Result<()> {
        let Some(mut mark) = self.mark(ledger).await? else { return Ok(()) };
        if mark.missing.extract_if(.., |bookie| repaired.contains(bookie)).count() == 0 {
            return Ok(());
        }
        let (zk, path) = (&self.cluster.zk, self.mark_path(ledger));
        let outcome = if mark.missing.is_empty() {
            let mut outcome = zk.delete(&path).version(mark.version).quiet().await;
            for (end, _) in path.rmatch_indices('/').take(LEVELS) {
                if outcome.is_ok() {
                    outcome = zk.delete(&path[..end]).quiet().await;
                }
            }
            outcome
        } else {
            let mut text = Printer::default();
            mark.missing.iter().for_each(|bookie| text.quoted("replica", bookie.as_str()));
            mark.millis.into_iter().for_each(|millis| text.plain("ctime", millis));
            zk.set(path, text.finish())
                .uncompressed()
                .version(mark.version)
                .idempotent()
                .await
                .map(drop)
        };
        // If the auditor has just changed the mark, leave it for the replication workers.
        let harmless = [ErrorKind::BadVersion, ErrorKind::NoNode, ErrorKind::NotEmpty];
        outcome.or_else(
            |error| if harmless.contains(&error.kind()) { Ok(()) } else { Err(error.into()) },
        )
    }

    fn mark_path(&self, ledger: LedgerId) -> String {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| ledger.0 >> shift & 0xffff);
        self.path(format_args!("{MARKS}/{a:04x}/{b:04x}/{c:04x}/{d:04x}/{}", node_name(ledger)))
    }

    async fn mark(&self, ledger: LedgerId) -> Result<Option<Mark>> {
        self.read_text(self.mark_path(ledger), |mark, version| {
            Ok(Mark { missing: mark.all("replica")?, millis: mark.optional("ctime")?, version })
        })
        .await
    }

    /// Reads a znode in protobuf's text format, and passes it and its version to `read`. `None` if
    /// the znode does not exist.
    pub(super) async fn read_text<T>(
        &self,
        path: String,
        read: fn(&Message, i32) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let node = match self.cluster.zk.get(&path).uncompressed().await {
            Err(error) if error.kind() == ErrorKind::NoNode => return Ok(None),
            node => node?,
        };
        let value = Message::parse(&node.data).and_then(|text| read(&text, node.stat.version));
        value.map(Some).map_err(|reason| Error::BadMetadata { path, reason })
    }
}

/// Walks the tree of marks, children before parents. A mark comes with its ledger, and a parent
/// znode with `None`.
pub(super) fn nodes(
    zk: Curator,
    root: &str,
) -> BoxStream<'static, Result<(String, Option<LedgerId>)>> {
    below(zk, format!("{root}/{MARKS}"), LEVELS)
}

fn below(
    zk: Curator,
    path: String,
    levels: usize,
) -> BoxStream<'static, Result<(String, Option<LedgerId>)>> {
    let start = async move {
        let mut names = children_or_none(&zk, &path).await?;
        names.sort_unstable();
        // The lowest parents hold one mark each, so list several of them at a time.
        let in_flight = if levels == 1 { READS_IN_FLIGHT } else { 1 };
        let open = move |name: String| {
            let (zk, child) = (zk.clone(), format!("{path}/{name}"));
            async move {
                let Some(levels) = levels.checked_sub(1) else {
                    let ledger = name.strip_prefix("urL").and_then(|id| id.parse().ok());
                    return stream::iter(ledger.map(|id| Ok((child, Some(id))))).boxed();
                };
                let mut inner = below(zk, child.clone(), levels);
                let first = inner.next().await;
                stream::iter(first).chain(inner).chain(stream::iter([Ok((child, None))])).boxed()
            }
        };
        Ok::<_, Error>(stream::iter(names).map(open).buffered(in_flight).flatten())
    };
    stream::once(start).try_flatten().fuse().boxed()
}
