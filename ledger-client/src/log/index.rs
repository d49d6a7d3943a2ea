//! A log's list of ledgers in ZooKeeper: reading it, searching it, and changing it atomically.

use curator_framework::{Curator, ErrorKind, Transaction, Version, Watcher};
use futures::future::try_join;

use super::Log;
use super::format::{Closed, Head, Mark, Page};
use crate::error::log::LogError;
use crate::metadata::{Draft, Folder, Versioned, fresh, get_or_none};
use crate::{Error, LedgerMetadata, Result};

/// The list as it was last read. It stays with one log, even if another takes over the path.
///
/// Only the head ever changes, by a transaction that names the version that was read. So of all
/// changes that start from one version, and of all their copies, at most one is applied.
#[derive(Clone)]
pub(super) struct Index {
    pub(super) log: Log,
    pub(super) head: Head,
    pub(super) version: i32,
    /// The full page that was read last, with its number.
    page: Option<(u64, Page)>,
}

/// What is at a log's path.
pub(super) enum Found {
    Log(Index),
    /// With the head that a new log there would start with.
    Nothing(Head),
}

impl Index {
    /// The list of a log that exists, and is neither being deleted nor being imported.
    pub(super) async fn open(log: &Log) -> Result<Self> {
        let Found::Log(index) = Self::load(log).await? else { return Err(log.missing()) };
        index.check_alive().map(|()| index)
    }

    /// The list as it is after every change that ended before this call.
    pub(super) async fn load(log: &Log) -> Result<Found> {
        let (zk, path) = (log.zk(), log.head_path());
        let instance = format!("{}/INSTANCEID", log.client.root());
        let read = || try_join(get_or_none(zk, &path), get_or_none(zk, &instance));
        let (node, instance) = fresh(zk, read).await?;
        let cluster = String::from_utf8_lossy(instance.as_ref().map_or(&[], |node| &node.data));
        let Some(node) = node else { return Ok(Found::Nothing(Head::new(cluster.into()))) };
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
        Ok(Found::Log(Self { log: log.clone(), head, version: node.stat.version, page: None }))
    }

    /// Makes an empty log, unless there is one.
    pub(super) async fn create(log: &Log) -> Result<()> {
        loop {
            match Self::load(log).await? {
                Found::Log(index) if index.head.deleting => index.destroy().await?,
                Found::Log(index) => return index.check_alive(),
                Found::Nothing(head) => {
                    let home = Folder::at(log.zk(), log.path()).await?;
                    match creation(log, &home, &head)?.commit_once().await {
                        Err(error) if is_rival(log, &home, &error) => {}
                        created => return Ok(created.map(drop)?),
                    }
                }
            }
        }
    }

    /// Makes a log in `home` together with its first ledger. `None` means that nothing has changed,
    /// and that the caller should look at the path again.
    pub(super) async fn create_with_ledger(
        log: &Log,
        home: &Folder,
        head: Head,
        (draft, template): (Draft, &LedgerMetadata),
    ) -> Result<Option<(Self, Versioned)>> {
        let head = Head { open: Some(draft.id().0), ..head };
        let store = &log.client.cluster.store;
        let ledger = match store.create_with(draft, template, creation(log, home, &head)?).await {
            Err(Error::ZooKeeper(error)) if is_rival(log, home, &error) => None,
            created => created?,
        };
        Ok(ledger.map(|ledger| (Self { log: log.clone(), head, version: 0, page: None }, ledger)))
    }

    pub(super) async fn reload(&mut self) -> Result<()> {
        match Self::load(&self.log).await? {
            Found::Log(fresh) if fresh.head.id == self.head.id => {
                (self.head, self.version) = (fresh.head, fresh.version);
                Ok(())
            }
            _ => Err(self.log.missing()),
        }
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
        if self.head.deleting {
            Err(self.log.missing())
        } else if self.head.importing {
            Err(Error::Log(LogError::Importing { path: self.log.path().to_string() }))
        } else {
            Ok(())
        }
    }

    /// A page by its number, the recent one included. `None` means that a truncation has removed
    /// it, and that the list has been reloaded.
    async fn page(&mut self, number: u64) -> Result<Option<&Page>> {
        if number == self.head.pages {
            return Ok(Some(&self.head.recent));
        }
        if self.page.as_ref().is_none_or(|(cached, _)| *cached != number) {
            let path = self.page_path(number);
            let Some(node) = get_or_none(self.log.zk(), &path).await? else {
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
    pub(super) async fn closed(&mut self, first: u64) -> Result<Option<Vec<Closed>>> {
        let skipped = first % self.head.page_size;
        let page = self.page(first / self.head.page_size).await?;
        Ok(page.map(|page| page.closed(first - skipped).skip(skipped as usize).collect()))
    }

    /// The log's first closed ledger whose end passes `test`, which all later marks must pass too.
    /// The list may be reloaded on the way.
    pub(super) async fn find(&mut self, test: impl Fn(Mark) -> bool) -> Result<Option<Closed>> {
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
            if let Some(ledgers) = self.closed(first).await? {
                return Ok(ledgers.into_iter().find(|ledger| test(ledger.end)));
            }
        }
    }

    /// Tries to replace the head that was last read.
    ///
    /// Success only means that `self.head` is current again. It may be the new head, or show a
    /// rival's change, so callers repeat until they see what they wanted.
    pub(super) async fn propose(&mut self, head: Head) -> Result<()> {
        self.propose_with(head, self.log.zk().transaction()).await
    }

    /// As [`propose`](Self::propose), together with the operations of `more`.
    pub(super) async fn propose_with(&mut self, mut head: Head, more: Transaction) -> Result<()> {
        let change = self.change(&mut head, more).await?;
        match commit(self.log.zk(), change).await {
            Ok(()) => self.advance(head),
            Err(error) => self.reconsider(error).await?,
        }
        Ok(())
    }

    /// As [`propose`](Self::propose), with a new open ledger. `None` means that it was not made.
    ///
    /// The ledger comes into being with its place in the list. So neither a crash, nor a writer that
    /// wakes up after it was replaced, can leave one that the list does not know.
    pub(super) async fn propose_ledger(
        &mut self,
        head: Head,
        (draft, template): (Draft, &LedgerMetadata),
    ) -> Result<Option<Versioned>> {
        let mut head = Head { open: Some(draft.id().0), ..head };
        let change = self.change(&mut head, self.log.zk().transaction()).await?;
        match self.log.client.cluster.store.create_with(draft, template, change).await {
            Ok(Some(ledger)) => {
                self.advance(head);
                Ok(Some(ledger))
            }
            Err(Error::ZooKeeper(error)) => self.reconsider(error).await.map(|()| None),
            other => other,
        }
    }

    /// Tries to remove the znodes of a log that has no ledgers left. As with
    /// [`propose`](Self::propose), callers repeat it: until the log is missing.
    pub(super) async fn propose_removal(&mut self) -> Result<()> {
        let zk = self.log.zk();
        let removal =
            zk.transaction().delete(self.folder()).delete_if(self.log.head_path(), self.version);
        match commit(zk, removal).await {
            Ok(()) => Err(self.log.missing()),
            Err(error) => self.reconsider(error).await,
        }
    }

    /// Adds the replacement of the head to `change`. It also stores a page that has filled up, and
    /// removes one whose ledgers are all deleted.
    async fn change(&self, head: &mut Head, change: Transaction) -> Result<Transaction> {
        let full = head.turn_page();
        // Versions start again in a new znode. The folder's name ties the change to this log.
        let mut change = (change.uncompressed()).check(self.folder(), Version::Any).set_if(
            self.log.head_path(),
            head.encode(),
            self.version,
        );
        if let Some(page) = full {
            let folder = Folder::at(self.log.zk(), &self.folder()).await?;
            change = change.op(folder.op(&self.page_path(self.head.pages), page.encode())?);
        }
        let oldest = self.head.deleted / head.page_size;
        if head.deleted / head.page_size > oldest {
            change = change.delete(self.page_path(oldest));
        }
        Ok(change)
    }

    fn advance(&mut self, head: Head) {
        (self.head, self.version) = (head, self.version.wrapping_add(1));
    }

    /// Reloads after a change was refused because the head had moved on, be it through a rival or
    /// through an earlier copy of that change.
    async fn reconsider(&mut self, refusal: curator_framework::Error) -> Result<()> {
        use ErrorKind::{BadVersion, NoNode, NodeExists};
        if !matches!(refusal.kind(), BadVersion | NoNode | NodeExists) {
            return Err(refusal.into());
        }
        self.reload_or(refusal.clone().into()).await.map_err(|error| match error {
            Error::ZooKeeper(error) => error.after(&Some(refusal)).into(),
            other => other,
        })
    }

    /// The znode that holds the log's pages and cursors.
    pub(super) fn folder(&self) -> String {
        format!("{}/{}", self.log.head_path(), self.head.id)
    }

    fn page_path(&self, number: u64) -> String {
        format!("{}/{number}", self.folder())
    }
}

/// Sends a transaction until it is answered. It must change a node at a named version, so that the
/// server refuses all copies but one. The refusal of a later copy is in doubt.
pub(crate) async fn commit(zk: &Curator, change: Transaction) -> curator_framework::Result<()> {
    let deadline = zk.default_deadline();
    let mut outage = zk.outage().deadline(deadline);
    while let Err(error) = change.clone().deadline(deadline).commit().await {
        outage.wait(error).await?;
    }
    Ok(())
}

/// The creation of a log's znodes in `home`, which is the node at its path.
fn creation(log: &Log, home: &Folder, head: &Head) -> Result<Transaction> {
    let path = log.head_path();
    let folder = format!("{path}/{}", head.id);
    Ok((home.make_in(log.zk().transaction().uncompressed())?)
        .op(home.op(&path, head.encode())?)
        .op(home.op(&folder, "")?)
        // Under an ACL that lets this client create and not write, the log would take records, and
        // could then be neither rolled nor recovered. This has it refused now.
        .set(&folder, ""))
}

/// Whether a creation was refused because of what another client did at the same time.
fn is_rival(log: &Log, home: &Folder, error: &curator_framework::Error) -> bool {
    error.kind() == ErrorKind::NodeExists || home.is_outdated_by(error, &log.head_path())
}
