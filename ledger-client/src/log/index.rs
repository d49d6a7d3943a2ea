//! A log's list of ledgers in ZooKeeper: reading it, searching it, and changing it atomically.

use curator_framework::{ErrorKind, Node, Transaction, Watcher, unless};
use futures::future::try_join;

use super::Log;
use super::format::{Head, Mark, Page, Segment};
use crate::{Error, LedgerMetadata, Result};

/// How many changes in a row may end with a lost reply before the error is passed on.
const MAX_DOUBTS: usize = 8;

/// The list as it was last read. It stays with one log, even if another takes over the path.
#[derive(Clone)]
pub(super) struct Index {
    pub(super) log: Log,
    pub(super) head: Head,
    version: i32,
    /// The full page that was read last, with its number.
    page: Option<(u64, Page)>,
    doubts: usize,
}

impl Index {
    /// The list of a log that exists and is not being deleted.
    pub(super) async fn open(log: &Log) -> Result<Self> {
        let index = Self::load(log).await?.ok_or_else(|| log.missing())?;
        index.check_alive().map(|()| index)
    }

    /// The list as it is after every change that ended before this call.
    pub(super) async fn load(log: &Log) -> Result<Option<Self>> {
        let path = log.head_path();
        log.zk().sync(&path).await?;
        let (node, cluster) = try_join(get(log, &path), instance_id(log)).await?;
        let Some(node) = node else { return Ok(None) };
        let head = Head::decode(&node.data).map_err(|error| error.at(path))?;
        // In another cluster the same ids name other people's ledgers, which we would delete.
        if head.cluster != cluster {
            let reason = format!(
                "the log's ledgers are in the BookKeeper cluster with the instance id {:?}, but \
                 {} has {cluster:?}; it is another cluster, or has been formatted since",
                head.cluster,
                log.client.root(),
            );
            return Err(Error::BadMetadata { path: log.path().to_string(), reason });
        }
        let version = node.stat.version;
        Ok(Some(Self { log: log.clone(), head, version, page: None, doubts: 0 }))
    }

    /// The list of the log at this path, which is made if there is none.
    pub(super) async fn create(log: &Log) -> Result<Self> {
        let mut doubts = 0;
        loop {
            match Self::load(log).await? {
                Some(index) if index.head.deleting => index.destroy().await?,
                Some(index) => return Ok(index),
                None => {
                    let head = Head::new(instance_id(log).await?);
                    log.zk().ensure_path(log.path()).await?;
                    let create = transaction(log)
                        .create(log.head_path(), head.encode())
                        .create(folder(log, &head), "");
                    if let Err(error) = create.commit().await
                        && !matches!(error.kind(), ErrorKind::NodeExists | ErrorKind::NoNode)
                    {
                        doubt(&mut doubts, error)?;
                    }
                }
            }
        }
    }

    pub(super) async fn reload(&mut self) -> Result<()> {
        let fresh = Self::load(&self.log).await?.filter(|fresh| fresh.head.id == self.head.id);
        Self { head: self.head, version: self.version, .. } =
            fresh.ok_or_else(|| self.log.missing())?;
        Ok(())
    }

    /// Reloads after something that the list names was not found. Unless the list has changed,
    /// that is damage, and `error` is returned.
    pub(super) async fn reload_or(&mut self, error: Error) -> Result<()> {
        let known = self.version;
        self.reload().await?;
        if self.version == known { Err(error) } else { Ok(()) }
    }

    /// Yields whenever the list may have changed since this call returned.
    pub(super) async fn watch(&self) -> Result<Watcher> {
        Ok(self.log.zk().watcher(self.log.head_path()).await?)
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        if self.head.deleting { Err(self.log.missing()) } else { Ok(()) }
    }

    /// A page by its number, the recent one included. `None` means that a truncation has removed
    /// it, and that the list has been reloaded.
    async fn page(&mut self, number: u64) -> Result<Option<&Page>> {
        if number == self.head.pages {
            return Ok(Some(&self.head.recent));
        }
        if self.page.as_ref().is_none_or(|(cached, _)| *cached != number) {
            let path = self.page_path(number);
            let Some(node) = get(&self.log, &path).await? else {
                let reason = "this page of the log's list is missing".into();
                return self.reload_or(Error::BadMetadata { path, reason }).await.map(|()| None);
            };
            let page = Page::decode(&node.data).map_err(|error| error.at(path.clone()))?;
            if page.ledgers.len() as u64 != self.head.page_size {
                let reason = "this page of the log's list is not full".into();
                return Err(Error::BadMetadata { path, reason });
            }
            self.page = Some((number, page));
        }
        Ok(self.page.as_ref().map(|(_, page)| page))
    }

    /// The closed ledgers from the number `first` to the end of its page, or `None` as for a page.
    pub(super) async fn segments(&mut self, first: u64) -> Result<Option<Vec<Segment>>> {
        let skipped = first % self.head.page_size;
        let page = self.page(first / self.head.page_size).await?;
        Ok(page.map(|page| page.segments(first - skipped).skip(skipped as usize).collect()))
    }

    /// The log's first closed ledger whose end passes `test`, which all later marks must pass too.
    /// The list may be reloaded on the way.
    pub(super) async fn find(&mut self, test: impl Fn(Mark) -> bool) -> Result<Option<Segment>> {
        'search: loop {
            let (mut low, mut high) = (self.head.first / self.head.page_size, self.head.pages);
            if !test(self.head.recent.start) {
                low = high;
            }
            // Readers go on in the page that they are in, and retention looks at the oldest.
            let mut guess = Some(self.page.as_ref().map_or(low, |(cached, _)| *cached));
            while low < high {
                let guess = guess.take().filter(|guess| (low..high).contains(guess));
                let probe = guess.unwrap_or(low.midpoint(high));
                let Some(page) = self.page(probe).await? else { continue 'search };
                match (test(page.start), test(page.end())) {
                    (_, false) => low = probe + 1,
                    (false, true) => (low, high) = (probe, probe),
                    (true, true) => high = probe,
                }
            }
            let first = self.head.first.max(low * self.head.page_size);
            if let Some(segments) = self.segments(first).await? {
                return Ok(segments.into_iter().find(|segment| test(segment.end)));
            }
        }
    }

    /// Tries to replace the head that was last read, and with it stores a page that has filled
    /// up, removes one whose ledgers are all deleted, and creates `ledger`.
    ///
    /// Success only means that `self.head` is current again. It may be the new head, or show a
    /// rival's change, so callers repeat until they see what they wanted. That also settles lost
    /// replies: of all attempts on one version, at most one is ever applied.
    pub(super) async fn propose(
        &mut self,
        mut head: Head,
        ledger: Option<&LedgerMetadata>,
    ) -> Result<()> {
        const CREATE_LEDGER: Option<usize> = Some(2);
        let full = head.turn_page();
        // Versions start again in a new znode. The folder's name ties the change to this log.
        let mut change = transaction(&self.log)
            .check(folder(&self.log, &head), curator_framework::Version::Any)
            .set_if(self.log.head_path(), head.encode(), self.version);
        // The ledger comes into being with its place in the list, so neither a crash nor a writer
        // that wakes up after it was replaced can leave one that the list does not know.
        let ledger = ledger.map(|ledger| self.ledger_path(ledger).map(|path| (ledger, path)));
        let ledger = ledger.transpose()?;
        if let Some((ledger, path)) = &ledger {
            change = change.create(path, ledger.encode());
        }
        if let Some(page) = full {
            change = change.create(self.page_path(self.head.pages), page.encode());
        }
        let oldest = self.head.deleted / head.page_size;
        if head.deleted / head.page_size > oldest {
            change = change.delete(self.page_path(oldest));
        }

        let Err(error) = change.commit().await else {
            (self.head, self.version, self.doubts) = (head, self.version.wrapping_add(1), 0);
            return Ok(());
        };
        match (error.kind(), ledger.filter(|_| error.operation() == CREATE_LEDGER)) {
            (ErrorKind::NodeExists, Some((ledger, _))) => {
                Err(Error::LedgerExists { ledger: ledger.id })
            }
            (ErrorKind::NoNode, Some((_, path))) => {
                let (parent, _) = path.rsplit_once('/').expect("a path has a slash");
                self.log.zk().ensure_path(parent).await?;
                Ok(())
            }
            _ => self.reconsider(error).await,
        }
    }

    /// Tries to remove the znodes of a log that has no ledgers left. As with
    /// [`propose`](Self::propose), callers repeat it: until the log is missing.
    pub(super) async fn propose_removal(&mut self) -> Result<()> {
        let removal = transaction(&self.log)
            .delete(folder(&self.log, &self.head))
            .delete_if(self.log.head_path(), self.version);
        match removal.commit().await {
            Ok(_) => Err(self.log.missing()),
            Err(error) => self.reconsider(error).await,
        }
    }

    async fn reconsider(&mut self, error: curator_framework::Error) -> Result<()> {
        if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NoNode) {
            return self.reload_or(error.into()).await;
        }
        doubt(&mut self.doubts, error)?;
        self.reload().await
    }

    fn page_path(&self, number: u64) -> String {
        format!("{}/{number}", folder(&self.log, &self.head))
    }

    fn ledger_path(&self, ledger: &LedgerMetadata) -> Result<String> {
        let cluster = &self.log.client.cluster;
        let path = cluster.layout.path(ledger.id);
        Ok(format!("{}{}", cluster.root, path.ok_or(Error::NoSuchLedger { ledger: ledger.id })?))
    }
}

/// Passes an error on, unless it is worth looking at what became of the change.
fn doubt(doubts: &mut usize, error: curator_framework::Error) -> Result<()> {
    *doubts += 1;
    if error.kind().is_outage() && *doubts <= MAX_DOUBTS { Ok(()) } else { Err(error.into()) }
}

fn folder(log: &Log, head: &Head) -> String {
    format!("{}/{}", log.head_path(), head.id)
}

fn transaction(log: &Log) -> Transaction {
    log.zk().transaction().uncompressed()
}

async fn get(log: &Log, path: &str) -> Result<Option<Node>> {
    Ok(unless(ErrorKind::NoNode, log.zk().get(path).uncompressed().await)?)
}

/// Empty for a cluster that has none.
async fn instance_id(log: &Log) -> Result<String> {
    let node = get(log, &format!("{}/INSTANCEID", log.client.cluster.root)).await?;
    Ok(node.map(|node| String::from_utf8_lossy(&node.data).into_owned()).unwrap_or_default())
}
