//! A session's watches, and what the server has been told about them.
//!
//! Servers before 3.9 remember only one watch mode for each path and connection. Setting or
//! removing one kind of watch there destroys the others (ZOOKEEPER-4466). Four rules work around
//! that.
//!
//! - We remove a path's watches from the server all together, once none of them has an owner.
//! - If a persistent watch on the path already brings the events, a one-shot watch is kept only
//!   here.
//! - If a path has both kinds of persistent watch, we set the recursive one last, so that it stays.
//! - A recursive watch reports no `ChildrenChanged`, so we derive that event from the `Created` and
//!   `Deleted` events of the children.

use std::collections::{BTreeMap, VecDeque};

use crate::protocol::encode::SetWatches;
use crate::request::{Request, Response};
use crate::watch::{WatchId, WatchSender};
use crate::{EventKind, Gap, Notice, WatchEvent, WatchMode, ZPath, Zxid};

/// How many bytes of paths one `SetWatches` request carries. It is far below any usual
/// `jute.maxbuffer`.
const RESTORE_BATCH_BYTES: usize = 64 << 10;

/// A kind of watch, numbered as the lists of [`SetWatches`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Data,
    /// A data watch on a node that does not exist.
    Absent,
    Children,
    Persistent,
    Recursive,
}

impl Kind {
    const ALL: [Self; 5] =
        [Self::Data, Self::Absent, Self::Children, Self::Persistent, Self::Recursive];

    /// The watch that `request` asks for.
    pub(super) fn of(request: &Request) -> Option<(&ZPath, Self)> {
        match request {
            Request::Exists { path, watch: true } | Request::Get { path, watch: true } => {
                Some((path, Self::Data))
            }
            Request::Children { path, watch: true } => Some((path, Self::Children)),
            Request::AddWatch { path, mode: WatchMode::Node } => Some((path, Self::Persistent)),
            Request::AddWatch { path, mode: WatchMode::Recursive } => Some((path, Self::Recursive)),
            _ => None,
        }
    }

    /// The kind of watch that the server has set, now that its `response` shows whether the node
    /// exists.
    pub(super) fn given(self, response: &Response) -> Self {
        if matches!(response, Response::Exists(None)) { Self::Absent } else { self }
    }

    pub(super) fn is_one_shot(self) -> bool {
        !matches!(self, Self::Persistent | Self::Recursive)
    }

    fn sees(self, event: EventKind) -> bool {
        match self {
            Self::Data | Self::Absent | Self::Recursive => event != EventKind::ChildrenChanged,
            Self::Children => matches!(event, EventKind::ChildrenChanged | EventKind::Deleted),
            Self::Persistent => true,
        }
    }
}

#[derive(Debug, Default)]
struct PathWatches {
    /// The watches that have an owner. They are sorted by id, since ids are given out in the order
    /// of replies.
    watchers: VecDeque<(Kind, WatchSender)>,
    /// How many requests for a watch on this path await their reply. While there are any, we must
    /// not send a removal, which would remove their watches too.
    requested: usize,
    /// The kinds that the server may hold on this connection.
    armed: [bool; 5],
}

impl PathWatches {
    fn is_armed(&self, kind: Kind) -> bool {
        self.armed[kind as usize]
    }

    fn is_unwanted(&self) -> bool {
        self.watchers.is_empty() && self.requested == 0
    }
}

/// How a request must be sent.
#[derive(Debug)]
pub(super) enum Plan {
    AsItIs,
    /// Send this read instead. It sets no watch, since a persistent watch already brings the
    /// events.
    Unwatched(Request),
    /// Send the request, and then set the recursive watch on this path again. On an old server the
    /// request replaces the recursive watch.
    ThenRecursive(ZPath),
}

/// Every watch of one session, by path. It outlives connections, and does no I/O.
///
/// For each path it knows two things: which watches have an owner here, and which kinds the server
/// holds (is *armed* with) on the current connection. The pipeline calls `request` when it sends a
/// request, `answered` at the reply, `dispatch` for each event, and `restore` on each new
/// connection.
#[derive(Debug, Default)]
pub(super) struct Watches {
    paths: BTreeMap<ZPath, PathWatches>,
    /// Paths whose watches the server holds and nobody wants. They must be removed before any
    /// further request is sent.
    pub(super) unwanted: Vec<ZPath>,
    /// `Some(zxid)` while watches are being restored: every change up to `zxid` has been reported.
    /// If the connection breaks halfway, the next restore must start from this zxid again. The
    /// replies to the first batches advance the client's zxid, although the later batches' watches
    /// were not set yet.
    restoring_since: Option<Zxid>,
}

impl Watches {
    /// Notes that `request` is being sent.
    pub(super) fn request(&mut self, request: &Request) -> Plan {
        if let Request::RemoveWatches { path } = request
            && let Some(entry) = self.paths.get_mut(path)
        {
            entry.armed = Default::default();
        }
        let Some((path, kind)) = Kind::of(request) else { return Plan::AsItIs };
        let entry = self.paths.entry(path.clone()).or_default();
        entry.requested += 1;
        let persistent = entry.is_armed(Kind::Persistent);
        let recursive = entry.is_armed(Kind::Recursive);
        if !kind.is_one_shot() {
            entry.armed[kind as usize] = true;
        }
        let (path, watch, covered) = (path.clone(), false, persistent || recursive);
        match request {
            Request::Exists { .. } if covered => Plan::Unwatched(Request::Exists { path, watch }),
            Request::Get { .. } if covered => Plan::Unwatched(Request::Get { path, watch }),
            Request::Children { .. } if persistent => {
                Plan::Unwatched(Request::Children { path, watch })
            }
            _ if kind == Kind::Persistent && recursive => Plan::ThenRecursive(path),
            _ => Plan::AsItIs,
        }
    }

    /// Notes the reply to a request for a watch. `set` is the kind of watch that the server has
    /// set, if any. `owner` is `None` if nobody wants the watch any more.
    pub(super) fn answered(&mut self, path: &ZPath, set: Option<Kind>, owner: Option<WatchSender>) {
        let Some(entry) = self.paths.get_mut(path) else { return };
        entry.requested -= 1;
        if let Some(kind) = set {
            entry.armed[kind as usize] |= kind.is_one_shot();
            entry.watchers.extend(owner.map(|owner| (kind, owner)));
        }
        self.tidy(path);
    }

    /// Notes that the server has no persistent watches, so none on `path` covers a one-shot one.
    pub(super) fn persistent_refused(&mut self, path: &ZPath) {
        if let Some(entry) = self.paths.get_mut(path) {
            entry.armed[Kind::Persistent as usize] = false;
            entry.armed[Kind::Recursive as usize] = false;
        }
    }

    /// Ends every persistent watch, before a [`restore`](Self::restore) that could not set them.
    pub(super) fn end_persistent(&mut self) {
        for entry in self.paths.values_mut() {
            entry.watchers.retain(|(kind, _)| kind.is_one_shot());
        }
    }

    pub(super) fn unwatch(&mut self, path: &ZPath, id: WatchId) {
        if let Some(entry) = self.paths.get_mut(path)
            && let Ok(index) = entry.watchers.binary_search_by_key(&id.0, |(_, owner)| owner.id().0)
        {
            entry.watchers.remove(index);
            self.tidy(path);
        }
    }

    /// Ends every watch on `path`, because the server has answered a user's request to remove them
    /// all.
    pub(super) fn removed_all(&mut self, path: &ZPath) {
        if let Some(entry) = self.paths.get_mut(path) {
            entry.watchers.clear();
            self.tidy(path);
        }
    }

    /// Forgets `path` if no watch on it has an owner, and queues the removal of those that the
    /// server holds.
    fn tidy(&mut self, path: &ZPath) {
        if self.paths.get(path).is_some_and(PathWatches::is_unwanted)
            && self.paths.remove(path).is_some_and(|entry| entry.armed.contains(&true))
        {
            self.unwanted.push(path.clone());
        }
    }

    pub(super) fn dispatch(&mut self, event: &WatchEvent) {
        let tell = |owner: &WatchSender| owner.send(Notice::Event(event.clone()));
        if let Some(entry) = self.paths.get_mut(&event.path) {
            for kind in Kind::ALL {
                entry.armed[kind as usize] &= !(kind.is_one_shot() && kind.sees(event.kind));
            }
            entry.watchers.retain(|(kind, owner)| {
                let sees = kind.sees(event.kind);
                sees.then(|| tell(owner));
                !(sees && kind.is_one_shot())
            });
            self.tidy(&event.path);
        }
        if Kind::Recursive.sees(event.kind) && !event.path.is_root() {
            for (slash, _) in event.path.match_indices('/') {
                self.recursive_at(&event.path[..slash.max(1)]).for_each(tell);
            }
        }
        // An event without a zxid comes from a server before 3.9, where the recursive watch has
        // replaced the others. So we derive the parent's `ChildrenChanged` ourselves.
        if event.zxid.is_none()
            && matches!(event.kind, EventKind::Created | EventKind::Deleted)
            && let Some(path) = event.path.parent()
            && self.paths.get(&path).is_some_and(|parent| parent.is_armed(Kind::Recursive))
        {
            self.dispatch(&WatchEvent { kind: EventKind::ChildrenChanged, path, zxid: None });
        }
    }

    pub(super) fn recursive_at(&self, path: &str) -> impl Iterator<Item = &WatchSender> {
        let watchers = self.paths.get(path).into_iter().flat_map(|entry| &entry.watchers);
        watchers.filter(|(kind, _)| *kind == Kind::Recursive).map(|(_, owner)| owner)
    }

    /// Returns the requests that set all watches again on a new connection. They must be sent
    /// before the user's requests.
    pub(super) fn restore(&mut self, last_zxid: Zxid, request_limit: usize) -> Vec<SetWatches> {
        let since = *self.restoring_since.get_or_insert(last_zxid);
        let batch_limit = RESTORE_BATCH_BYTES.min(request_limit / 2);
        let (mut batches, mut batch_bytes) = (Vec::<SetWatches>::new(), 0);
        self.unwanted.clear();
        self.paths.retain(|path, entry| {
            entry.watchers.retain(|(_, owner)| !owner.is_closed());
            (entry.requested, entry.armed) = Default::default();
            for (kind, owner) in &entry.watchers {
                entry.armed[*kind as usize] = true;
                if !kind.is_one_shot() {
                    owner.send(Notice::Missed(Gap::Rearmed));
                }
            }
            // The persistent kinds come last, so on an old server theirs is the mode that stays.
            for kind in Kind::ALL.into_iter().filter(|&kind| entry.is_armed(kind)) {
                let bytes = size_of::<i32>() + path.len();
                batch_bytes += bytes;
                if batches.is_empty() || batch_bytes > batch_limit {
                    batches.push(SetWatches { since, ..SetWatches::default() });
                    batch_bytes = bytes;
                }
                let batch = batches.last_mut().expect("there is a batch by now");
                batch.paths[kind as usize].push(path.clone());
            }
            !entry.is_unwanted()
        });
        if batches.is_empty() {
            self.restored();
        }
        batches
    }

    /// Notes that the server has answered every request of [`restore`](Self::restore).
    pub(super) fn restored(&mut self) {
        self.restoring_since = None;
    }
}
