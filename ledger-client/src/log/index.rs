//! A log's list of ledgers in ZooKeeper: reading it, searching it, and changing it atomically.

use curator_framework::{Curator, ErrorKind, Transaction, Version, Watcher};
use futures::future::try_join;

use super::Log;
use super::format::{Closed, Head, Mark, Page};
use crate::error::log::LogError;
use crate::metadata::{Draft, Folder, Versioned, fresh, get_or_none};
use crate::{Error, LedgerMetadata, Result};

/// A copy of a log's list of ledgers, as it was last read.
///
/// The list is stored in a *head* znode and in *pages*. The head holds the newest ledgers, the
/// writer's token, and where the log starts. When the newest ledgers fill a page, that page moves
/// to a znode of its own, which never changes. So a change rewrites only the head, however long the
/// log is.
///
/// # Invariants
///
/// - Every change is a transaction that names the version of the head that was read. Of all changes
///   that start from one version, at most one is applied. That includes copies of a change that is
///   resent after a lost reply.
/// - A ledger is created in the same transaction that lists it, and stays listed until it has been
///   deleted. So no crash leaks a ledger.
/// - An `Index` stays with one log. If that log is deleted and another is created at its path, a
///   reload fails with `NoSuchLog`.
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
    /// There is no log. This is the head that a new log there would start with.
    Nothing(Head),
}

impl Index {
    /// The list of a log that exists, and is neither being deleted nor being imported.
    pub(super) async fn open(log: &Log) -> Result<Self> {
        let Found::Log(index) = Self::load(log).await? else { return Err(log.missing()) };
        index.check_alive().map(|()| index)
    }

    /// Loads the list. It reflects every change that finished before this call.
    pub(super) async fn load(log: &Log) -> Result<Found> {
        let (zk, path) = (log.zk(), log.head_path());
        let instance = format!("{}/INSTANCEID", log.client.root());
        let read = || try_join(get_or_none(zk, &path), get_or_none(zk, &instance));
        let (node, instance) = fresh(zk, read).await?;
        let cluster = String::from_utf8_lossy(instance.as_ref().map_or(&[], |node| &node.data));
        let Some(node) = node else { return Ok(Found::Nothing(Head::new(cluster.into()))) };
        let head = Head::decode(&node.data).map_err(|error| error.at(path))?;
        // In another cluster the same ledger ids belong to other people's ledgers, and a truncation
        // would delete those.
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

    /// Creates a log under the znode `home`, together with its first ledger. `None` means that
    /// another client interfered and nothing was created, so the caller should look at the path
    /// again.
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

    /// Reloads the list after something that it names was not found. If the list has changed, the
    /// caller should try again. If it has not, the log is damaged and `error` is returned.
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

    /// A page by its number, which may be the unfinished page in the head. `None` means that a
    /// truncation has removed the page, and that the list has been reloaded.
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

    /// The closed ledgers from number `first` to the end of its page. `None` means that a
    /// truncation has removed the page, and that the list has been reloaded.
    pub(super) async fn closed(&mut self, first: u64) -> Result<Option<Vec<Closed>>> {
        let skipped = first % self.head.page_size;
        let page = self.page(first / self.head.page_size).await?;
        Ok(page.map(|page| page.closed(first - skipped).skip(skipped as usize).collect()))
    }

    /// Finds the first closed ledger whose end satisfies `test`. This is a binary search, so `test`
    /// must also hold for all later ledgers. The list may be reloaded on the way.
    pub(super) async fn find(&mut self, test: impl Fn(Mark) -> bool) -> Result<Option<Closed>> {
        'search: loop {
            let (mut low, mut high) = (self.head.first / self.head.page_size, self.head.pages);
            if !test(self.head.recent.start) {
                low = high;
            }
            // Try the likeliest page first. A reader usually needs the cached page again, and
            // retention needs the oldest.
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
    /// `Ok` only means that `self.head` is up to date again. It may be the proposed head, or it may
    /// show another client's change. So callers repeat until they see the state that they want.
    pub(super) async fn propose(&mut self, head: Head) -> Result<()> {
        self.propose_with(head, self.log.zk().transaction()).await
    }

    /// As [`propose`](Self::propose), together with the operations of `more`.
    pub(super) async fn propose_with(&mut self, mut head: Head, more: Transaction) -> Result<()> {
        let change = self.change(&mut head, more).await?;
        match commit(self.log.zk(), change).await {
            Ok(()) => self.advance(head),
            Err(error) => self.reload_after_conflict(error).await?,
        }
        Ok(())
    }

    /// As [`propose`](Self::propose), with a new open ledger. `None` means that it was not made.
    ///
    /// One transaction creates the ledger and lists it. So neither a crash nor a replaced writer
    /// that wakes up late can leave a ledger that is not in the list.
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
            Err(Error::ZooKeeper(error)) => self.reload_after_conflict(error).await.map(|()| None),
            other => other,
        }
    }

    /// Tries to remove the znodes of a log that has no ledgers left. Callers repeat this until it
    /// fails with `NoSuchLog`, which means that the log is gone.
    pub(super) async fn propose_removal(&mut self) -> Result<()> {
        let zk = self.log.zk();
        let removal =
            zk.transaction().delete(self.folder()).delete_if(self.log.head_path(), self.version);
        match commit(zk, removal).await {
            Ok(()) => Err(self.log.missing()),
            Err(error) => self.reload_after_conflict(error).await,
        }
    }

    /// Adds the replacement of the head to `change`. It also stores a page that has filled up, and
    /// removes one whose ledgers are all deleted.
    async fn change(&self, head: &mut Head, change: Transaction) -> Result<Transaction> {
        let full = head.turn_page();
        // A new log at the same path could have a head with the same version. The folder's name
        // holds this log's id, so checking the folder keeps the change from applying to such a log.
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

    /// Reloads the list if a change was refused because the head is newer. Either another client
    /// changed the head, or an earlier copy of this same change was applied.
    async fn reload_after_conflict(&mut self, refusal: curator_framework::Error) -> Result<()> {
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

/// Sends a transaction, and resends it after a lost connection until it is answered or the deadline
/// passes.
///
/// The transaction must change a node at a given version, so that the server applies at most one
/// copy. If a resent copy is refused, an earlier copy may have been applied, and the error says so.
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
        // This write tests the ACL. If the client may create but not write, the log would accept
        // records and could then never be rolled or recovered. It is better to fail now.
        .set(&folder, ""))
}

/// Whether a creation was refused because of what another client did at the same time.
fn is_rival(log: &Log, home: &Folder, error: &curator_framework::Error) -> bool {
    error.kind() == ErrorKind::NodeExists || home.is_outdated_by(error, &log.head_path())
}
