//! Changes to the tree that are applied once and in order, whichever process starts first.

use std::fmt::{self, Write};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::locks::SemaphoreMutex;
use crate::{
    CreateMode, Curator, Error, ErrorKind, Op, Result, Transaction, Version, ZPath, unless,
};

const PREFIX: &str = "meta-";

type Migration = Arc<dyn Fn(Transaction) -> Transaction + Send + Sync>;

/// A list of transactions, each of which is applied once and in order. Later releases of a program
/// may add to the end of the list, but must not change the earlier entries.
///
/// ```
/// # use curator_recipes::{Curator, Result, migrations::Migrations};
/// # async fn run(zk: Curator) -> Result<()> {
/// let migrations = Migrations::new(&zk, "/migrations/locks", "/migrations/done", "billing")?
///     .then(|tree| tree.create("/billing", "").create("/billing/rate", "5"))
///     .then(|tree| tree.set("/billing/rate", "6"));
/// assert_eq!(migrations.apply().await?, 2);
/// assert_eq!(migrations.apply().await?, 0);
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// # Layout
/// The layout is that of Java's `MigrationManager`. The lock is a [`SemaphoreMutex`] at
/// `<locks>/<id>`. Each applied migration leaves a record, `<done>/<id>/meta-<number>`, that holds
/// a SHA-256 hash of its operations: their paths (with the namespace), data, modes and ACLs. So a
/// Java and a Rust program can share a list, unless they compress the data.
#[doc(alias = "MigrationManager", alias = "MigrationSet")]
#[derive(Clone)]
#[must_use = "migrations do nothing until `apply`"]
pub struct Migrations {
    zk: Curator,
    lock: ZPath,
    done: ZPath,
    migrations: Vec<Migration>,
}

impl Migrations {
    /// An empty list called `id`. `locks` and `done` are folders that many lists can share.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(
        zk: &Curator,
        locks: impl AsRef<str>,
        done: impl AsRef<str>,
        id: impl AsRef<str>,
    ) -> Result<Self> {
        let below = |folder: &str| ZPath::new(folder)?.child(id.as_ref());
        let (lock, done) = (below(locks.as_ref())?, below(done.as_ref())?);
        Ok(Self { zk: zk.clone(), lock, done, migrations: Vec::new() })
    }

    /// Adds a migration, which puts its operations into the transaction that it is given. It must give
    /// the same operations each time, in every release of the program.
    pub fn then(
        mut self,
        migration: impl Fn(Transaction) -> Transaction + Send + Sync + 'static,
    ) -> Self {
        self.migrations.push(Arc::new(migration));
        self
    }

    /// Applies the migrations that no process has applied yet, and returns how many it applied. If
    /// any is due, it first waits for the lock, up to the client's operation timeout.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if an applied migration differs from the one in this list, or if
    /// more were applied than this list has. If a migration fails, its error is returned, and the
    /// migrations before it stay applied.
    ///
    /// # Cancel safety
    /// Each migration is applied together with its record, or not at all.
    #[doc(alias = "migrate")]
    pub async fn apply(&self) -> Result<usize> {
        let hash = |migration: &Migration| Ok(self.hash(migration(self.zk.transaction()).ops()?));
        let hashes = self.migrations.iter().map(hash).collect::<Result<Vec<_>>>()?;
        // Records are only ever added, so a process that finds them all needs no lock.
        if self.zk.after_sync(|| self.check_applied(&hashes)).await? == hashes.len() {
            return Ok(0);
        }
        let lock = SemaphoreMutex::new(&self.zk, &self.lock)?;
        let guard = lock.lock_until(self.zk.default_deadline()).await?;
        let applied = self.check_applied(&hashes).await?;
        if applied < hashes.len() {
            self.zk.ensure_path(&self.done).await?;
        }
        for (index, migration) in self.migrations.iter().enumerate().skip(applied) {
            let (record, mode) = (self.done.child(PREFIX)?, CreateMode::PersistentSequential);
            let both =
                migration(guard.transaction()).create_as(record, hashes[index].clone(), mode);
            let committed = both.commit_once().await;
            committed.map_err(|error| error.with_detail(format!("in migration {}", index + 1)))?;
        }
        Ok(hashes.len() - applied)
    }

    /// Returns how many migrations have been applied. Fails unless their records match the start of
    /// `hashes`.
    async fn check_applied(&self, hashes: &[Vec<u8>]) -> Result<usize> {
        let listed = unless(ErrorKind::NoNode, self.zk.children(&self.done).await)?;
        let mut names = listed.map(|listed| listed.names).unwrap_or_default();
        names.sort();
        let paths = names.iter().map(|name| self.done.child(name)).collect::<Result<Vec<_>>>()?;
        let records = self.zk.get_many(&paths).uncompressed().await?;
        for (index, (path, record)) in paths.iter().zip(records).enumerate() {
            // A migration that compresses its data compresses its record too, so a record may be in
            // either form.
            let record = record?;
            let record = self.zk.decompress(path, record.clone()).unwrap_or(record);
            let problem = match hashes.get(index) {
                Some(hash) if record.data == *hash => continue,
                Some(_) => format!("migration {} has changed since it was applied", index + 1),
                None => {
                    format!("{} migrations were applied, but the list has {index}", names.len())
                }
            };
            return Err(
                Error::not_sent(ErrorKind::InvalidData, problem).with_path(self.done.clone())
            );
        }
        Ok(names.len())
    }

    /// Computes the hash that Java does. For each operation it covers the path, the opcode, and the
    /// text that ZooKeeper's Java classes print for the request.
    fn hash(&self, ops: &[Op]) -> Vec<u8> {
        let mut digest = Sha256::new();
        for op in ops {
            let mut path = self.zk.namespace().join(op.path()).to_string();
            let number = |version: &Version| match version {
                Version::Exactly(number) => *number,
                Version::Any => -1,
            };
            let (opcode, fields) = match op {
                Op::Create(node) => {
                    if node.name().is_empty() && path != "/" {
                        path.push('/');
                    }
                    let acl = node.acl.iter().map(|entry| {
                        let (scheme, id) = (text(&entry.identity.scheme), text(&entry.identity.id));
                        format!("s{{{},s{{{scheme},{id}}}}}", entry.permissions.bits())
                    });
                    let (opcode, flags) = opcode_and_flags(node.mode());
                    let ttl = node.mode().ttl().map(|ttl| format!(",{}", ttl.as_millis()));
                    let (acl, ttl) = (acl.collect::<Vec<_>>().join(","), ttl.unwrap_or_default());
                    (opcode, format!("{},v{{{acl}}},{flags}{ttl}", bytes(&node.data)))
                }
                Op::Delete(_, version) => (2, number(version).to_string()),
                Op::Set(_, data, version) => (5, format!("{},{}", bytes(data), number(version))),
                Op::Check(_, version) => (13, number(version).to_string()),
            };
            digest.update(format!("{path}{opcode}{},{fields}\n", text(&path)));
        }
        digest.finalize().to_vec()
    }
}

fn opcode_and_flags(mode: CreateMode) -> (i32, i32) {
    match mode {
        CreateMode::Persistent => (1, 0),
        CreateMode::Ephemeral => (1, 1),
        CreateMode::PersistentSequential => (1, 2),
        CreateMode::EphemeralSequential => (1, 3),
        CreateMode::Container => (19, 4),
        CreateMode::PersistentWithTtl(_) => (21, 5),
        CreateMode::PersistentSequentialWithTtl(_) => (21, 6),
    }
}

/// Prints a string as ZooKeeper's Java classes do: a quote, then the text with some characters
/// percent-encoded.
fn text(text: &str) -> String {
    text.chars().fold("'".to_owned(), |mut out, letter| {
        match letter {
            '\0' | '\n' | '\r' | ',' | '}' | '%' => _ = write!(out, "%{:02X}", u32::from(letter)),
            _ => out.push(letter),
        }
        out
    })
}

/// Java prints each byte as a signed 32-bit number in hexadecimal, with no padding.
fn bytes(data: &[u8]) -> String {
    let start = if data.is_empty() { "" } else { "#" };
    data.iter().fold(start.to_owned(), |mut out, byte| {
        _ = write!(out, "{:x}", i32::from(byte.cast_signed()));
        out
    })
}

impl fmt::Debug for Migrations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Migrations").field(&self.done).field(&self.migrations.len()).finish()
    }
}
