//! Where slots live, and how a new one is made.
//!
//! Slots go into `/_receipts` in the namespace, where they do not disturb clients that list or
//! cache a recipe's nodes. The folder's ACL is chosen by the client that creates it. A client that
//! this ACL shuts out uses `_receipts-2`, and so on. A client that may not create a folder there
//! tries one level further down the path that it writes to. The folders are containers, so the
//! server removes them once they are empty.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::receipts::{Choice, NAME};
use super::slot::{Idle, Kind, Slot, time_to_keep};
use super::{Once, acl, sweep};
use crate::call::Call;
use crate::ops::{Parents, make_namespace};
use crate::{Acl, Bytes, CreateMode, Error, ErrorKind, NewNode, Op, Result, ZPath};

/// How many clients with ACLs that exclude each other can have a folder under one node.
const MAX_NUMBER: u32 = 64;

/// After a slot was refused in some place, how long we wait before trying there again.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// Where a write's slot comes from, as far as the client knows.
pub(super) enum Place {
    Folder(Folder),
    /// No folder accepts a slot, so the caller's own node, which has this data, serves as one.
    Spare(ZPath, Bytes),
    Nowhere,
}

pub(super) struct Folder {
    path: ZPath,
    /// The key in [`Folders`]: the folder's path with the namespace, and without any `-2` or the
    /// like.
    key: ZPath,
    /// 1 for `_receipts`, 2 for `_receipts-2`, and so on; `None` if the user has named the folder.
    number: Option<u32>,
}

impl Place {
    /// Whether the write `once` may use the idle `slot`. Our own slot may be in any folder that the
    /// write allows, even a folder that accepts no new slots, as under a full quota.
    pub(super) fn serves(&self, namespace: &ZPath, once: &Once, slot: &Idle) -> bool {
        let is_here = match (self, &slot.kind) {
            (_, Kind::Own { .. }) => {
                slot.path.parent().is_some_and(|folder| once.receipts.allow(&folder))
            }
            (Self::Spare(node, _), Kind::Spare(_)) => slot.path == *node,
            _ => false,
        };
        is_here && slot.namespace == *namespace
    }
}

/// What a client has learnt about the places that it has tried.
#[derive(Default)]
pub(super) struct Folders(Mutex<BTreeMap<ZPath, Known>>);

#[derive(Clone, Default)]
struct Known {
    /// How many of `_receipts`, `_receipts-2` and so on have an ACL that shuts us out.
    closed: u32,
    refused: Option<Instant>,
    swept: Option<Instant>,
    /// The folder, with the namespace, if this client made it.
    made: Option<ZPath>,
}

impl Folders {
    /// The first place for `once` that has not refused us lately.
    pub(super) fn place(&self, namespace: &ZPath, once: &Once) -> Place {
        let known = self.0.lock();
        let open = |key: &ZPath| match known.get(key) {
            Some(Known { refused: Some(at), .. }) if at.elapsed() < REFUSAL_LASTS => None,
            other => Some(other.map_or(0, |known| known.closed) + 1),
        };
        let folder = match &once.receipts.0 {
            Choice::In(path) => {
                let key = namespace.join(path);
                open(&key).map(|_| Folder { path: path.clone(), key, number: None })
            }
            Choice::DownTo(deepest) => {
                let upwards: Vec<_> =
                    std::iter::successors(Some(deepest.clone()), ZPath::parent).collect();
                upwards.iter().rev().find_map(|parent| {
                    let first = parent.child(NAME).ok()?;
                    let key = namespace.join(&first);
                    let number = open(&key)?;
                    let path = match number {
                        1 => first,
                        _ => parent.child(format!("{NAME}-{number}")).ok()?,
                    };
                    Some(Folder { path, key, number: Some(number) })
                })
            }
        };
        match (folder, once.spare.clone()) {
            (Some(folder), _) => Place::Folder(folder),
            (None, Some((node, data))) => Place::Spare(node, data),
            (None, None) => Place::Nowhere,
        }
    }

    fn learn<T>(&self, folder: &Folder, change: impl FnOnce(&mut Known) -> T) -> T {
        /// The map is cleared at this size. It is only a cache, so that costs a few round trips at
        /// most.
        const MAX_KNOWN: usize = 4096;
        let mut known = self.0.lock();
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        change(known.entry(folder.key.clone()).or_default())
    }

    pub(super) fn take_made(&self) -> Vec<ZPath> {
        let mut made: Vec<_> = self.0.lock().values_mut().filter_map(|it| it.made.take()).collect();
        made.sort();
        made
    }
}

/// Creates a slot in `folder`. `None` means that the server refused, and the next place should be
/// tried.
pub(super) async fn make_slot(call: &mut Call, folder: &Folder) -> Result<Option<Slot>> {
    let zk = call.zk.clone();
    let folders = &zk.shared().slots.folders;
    let inherited = match folder.path.parent().filter(|_| folder.number.is_some()) {
        Some(parent) if zk.default_acl(&folder.path) == Acl::open() => {
            Some(acl::below(call, &parent).await?)
        }
        _ => None,
    };
    let create = |path: &ZPath, mode| {
        let mut node =
            NewNode::new(path, mode).expect("the path is valid, and the mode has no TTL");
        node.acl = inherited.clone().unwrap_or_else(|| zk.default_acl(path));
        Op::Create(node)
    };
    let mut makes_folder = false;
    loop {
        // Each attempt uses a new name. Otherwise a delayed copy of an earlier attempt could create
        // a slot again after it had been deleted, with its version back at the start.
        let path = folder.path.child(format!("{}{}", sweep::PREFIX, crate::host::unique_id()))?;
        let kind = Kind::Own { safe_until: Instant::now() };
        let idle = Idle { namespace: zk.namespace().clone(), path: path.clone(), version: 0, kind };
        let session = call.session()?;
        let mut slot = Slot::new(&zk, idle, time_to_keep(call));
        // The server never removes a container that has had no child, so the folder is created
        // together with its first slot. The final set proves that we may write to the slot, and its
        // result gives us the servers' time for the sweep.
        let ops = makes_folder.then(|| create(&folder.path, CreateMode::Container));
        let ops = ops.into_iter().chain([create(&path, CreateMode::Persistent), slot.step(0)]);
        let error = match session.multi(ops.collect()).until(call.deadline).await {
            Ok(results) => {
                let now = slot.note_written(&results)?.mtime;
                let is_ours_to_sweep = folders.learn(folder, |known| {
                    if makes_folder && folder.number.is_some() {
                        known.made = Some(zk.namespace().join(&folder.path));
                    }
                    let last = known.swept.take_if(|at| at.elapsed() <= SWEEP_INTERVAL);
                    known.swept = last.or(Some(Instant::now()));
                    last.is_none()
                });
                if is_ours_to_sweep && !makes_folder {
                    sweep::sweep(call, &folder.path, now).await;
                }
                return Ok(Some(slot));
            }
            Err(error) => error,
        };
        if !error.may_have_written() {
            slot.forget();
        }
        let is_about_folder = makes_folder && error.operation() == Some(0);
        match error.kind() {
            ErrorKind::NodeExists if is_about_folder => makes_folder = false,
            ErrorKind::NoNode if !makes_folder => makes_folder = true,
            ErrorKind::NoNode => match make_parent(call, folder, error).await {
                Err(error) if is_refusal(&error) => return refuse(folders, folder, error, false),
                made => made?,
            },
            _ if is_refusal(&error) => return refuse(folders, folder, error, !makes_folder),
            _ => call.pause(&session, error).await?,
        }
    }
}

/// Makes the parent of a folder that the user has named, or a missing namespace.
async fn make_parent(call: &Call, folder: &Folder, missing: Error) -> Result<()> {
    match folder.path.parent() {
        Some(parent) if parent.is_root() => make_namespace(call, missing).await,
        Some(parent) if folder.number.is_none() => Parents::TEMPORARY.make(call, &parent).await,
        _ => Err(missing),
    }
}

/// Whether `error` only rules out this place for a slot. Other errors concern the whole call.
fn is_refusal(error: &Error) -> bool {
    use ErrorKind::{
        InvalidAcl, NoAuth, NoChildrenForEphemerals, NoNode, QuotaExceeded, TooLarge, Unsupported,
    };
    matches!(
        error.kind(),
        NoAuth
            | NoNode
            | InvalidAcl
            | NoChildrenForEphemerals
            | QuotaExceeded
            | TooLarge { .. }
            | Unsupported
    )
}

/// Remembers that `folder` refused a slot, so that [`Folders::place`] moves on. `exists` says
/// whether the folder is there. Fails only if the user named this folder and may not write to it.
fn refuse(folders: &Folders, folder: &Folder, error: Error, exists: bool) -> Result<Option<Slot>> {
    tracing::debug!(folder = %folder.path, %error, "no slot for an exactly-once write");
    match (error.kind(), folder.number) {
        (ErrorKind::NoAuth, None) => {
            let error = error.with_operation(None).with_path(folder.path.clone());
            return Err(error.with_detail("the client cannot write to its folder for receipts"));
        }
        (ErrorKind::NoAuth, Some(number)) if exists && number < MAX_NUMBER => {
            folders.learn(folder, |known| (known.closed, known.swept) = (number, None));
        }
        _ => folders.learn(folder, |known| known.refused = Some(Instant::now())),
    }
    Ok(None)
}
