//! The node that shows that a transaction was applied, and its clean-up.
//!
//! A receipt is an empty persistent node called `receipt-<lifetime in seconds>-<uuid>`. It must
//! outlive its session, since an expiry is when it is needed most.
//!
//! A receipt whose version is not 0 is a tombstone. It takes the name, so that a transaction that
//! is still on its way must fail, and it stays for the whole lifetime.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::call::{Call, Options};
use crate::ops::{Parents, read_many};
use crate::{
    Bytes, CreateMode, Curator, Deadline, ErrorKind, NewNode, Op, ReadOp, ReadResult, Result,
    Version, ZPath, unless,
};

const PREFIX: &str = "receipt-";

/// One call's receipt. Dropping it deletes the node, if there may be one.
pub(super) struct Receipt {
    path: Mutex<ZPath>,
    pub(super) folder: ZPath,
    zk: Curator,
    /// The first clock stands still while the machine sleeps, and the second can be set back.
    made: (Instant, SystemTime),
    pub(super) may_exist: bool,
}

impl Receipt {
    pub(super) fn new(zk: &Curator, folder: ZPath) -> Self {
        let (path, made) = (new_path(zk, &folder).into(), (Instant::now(), SystemTime::now()));
        Self { path, folder, zk: zk.unpinned(), made, may_exist: true }
    }

    pub(super) fn path(&self) -> ZPath {
        self.path.lock().clone()
    }

    /// The operation that leaves the receipt.
    pub(super) fn create(&self) -> Op {
        let path = self.path();
        let mut node = NewNode::new(&path, CreateMode::Persistent).expect("the path is valid");
        node.acl = self.zk.default_acl(&path);
        Op::Create(node)
    }

    /// Whether nobody can have swept it away yet, so that its absence means something.
    pub(super) fn is_fresh(&self) -> bool {
        let age = self.made.0.elapsed().max(self.made.1.elapsed().unwrap_or_default());
        age < self.zk.config().receipt_lifetime / 2
    }

    /// Puts a tombstone in the receipt's place, unless the receipt is there.
    pub(super) async fn fence(&self, deadline: Deadline) -> Result<()> {
        let mut call = Call::new(Options { deadline: Some(deadline), ..Options::new(&self.zk) });
        let ops = [self.create(), Op::Set(self.path(), Bytes::new(), Version::Any)];
        loop {
            match call.repeat(|session| session.multi(ops.to_vec())).await {
                Err(error) if error.kind() == ErrorKind::NoNode => {
                    Parents::CONTAINERS.make(&call, &self.folder).await?;
                }
                result => return unless(ErrorKind::NodeExists, result).map(drop),
            }
        }
    }

    /// Takes a new name, as a tombstone has the old one.
    pub(super) fn renew(&self) {
        *self.path.lock() = new_path(&self.zk, &self.folder);
    }
}

fn new_path(zk: &Curator, folder: &ZPath) -> ZPath {
    let seconds = zk.config().receipt_lifetime.as_secs().saturating_add(1);
    folder.child(&format!("{PREFIX}{seconds}-{}", Uuid::new_v4())).expect("the name is valid")
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if !self.may_exist {
            return;
        }
        let (path, folder) = (self.path(), self.folder.clone());
        drop(self.zk.in_background(|zk| async move {
            let mut call = Call::new(Options::new(&zk));
            let is_due = zk.shared().sweeps.is_due(zk.namespace().join(&folder));
            let expired = if is_due { expired(&mut call, &folder).await } else { Ok(Vec::new()) };
            let deleted = call.repeat(|session| session.delete(&path, Version::Exactly(0))).await;
            unless(ErrorKind::BadVersion, unless(ErrorKind::NoNode, deleted))?;
            for path in expired.iter().flatten() {
                call.discard(path).await?;
            }
            // Others' receipts may be closed to us; their owners' next calls will see to them.
            unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, expired))
        }));
    }
}

/// The receipts in `folder` whose lifetime is over. The newest, usually ours, tells the servers' time.
async fn expired(call: &mut Call, folder: &ZPath) -> Result<Vec<ZPath>> {
    let (mut reads, mut lifetimes) = (Vec::new(), Vec::new());
    for name in call.repeat(|session| session.children(folder)).await?.names {
        let lifetime = || name.strip_prefix(PREFIX)?.split_once('-')?.0.parse::<i64>().ok();
        if let Some(seconds) = lifetime() {
            reads.push(ReadOp::Get(folder.child(&name)?));
            lifetimes.push(seconds.saturating_mul(1000));
        }
    }
    let ctime = |result| match result {
        Ok(ReadResult::Node(node)) => Some(node.stat.ctime),
        Ok(ReadResult::Children(_)) | Err(_) => None,
    };
    let ctimes: Vec<_> = read_many(call, &reads).await?.into_iter().map(ctime).collect();
    let now = ctimes.iter().flatten().copied().max().unwrap_or_default();
    let ends = ctimes
        .into_iter()
        .zip(lifetimes)
        .map(|(ctime, lifetime)| Some(ctime?.saturating_add(lifetime)));
    let expired = reads.iter().zip(ends).filter(|(_, end)| end.is_some_and(|end| end < now));
    Ok(expired.map(|(read, _)| read.path().clone()).collect())
}

/// The folders that this client has swept lately.
#[derive(Default)]
pub(crate) struct Sweeps(Mutex<Option<(Instant, HashSet<ZPath>)>>);

impl Sweeps {
    fn is_due(&self, folder: ZPath) -> bool {
        const INTERVAL: Duration = Duration::from_secs(3600);
        const MAX_FOLDERS: usize = 1024;
        let mut swept = self.0.lock();
        swept.take_if(|(since, folders)| since.elapsed() > INTERVAL || folders.len() > MAX_FOLDERS);
        swept.get_or_insert_with(|| (Instant::now(), HashSet::new())).1.insert(folder)
    }
}
