//! The watches that users hold, and their events. Dropping a watch removes it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{Stream, StreamExt};

use crate::listener::{self, Sender};
use crate::{Error, ErrorKind, Listener, Outcome, Result, Session, ZPath, Zxid};

/// How many bytes of unread events a persistent watch keeps before it drops the oldest.
const BACKLOG_BYTES: usize = 16 << 20;

/// What happened to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EventKind {
    /// It was created.
    Created,
    /// It was deleted.
    Deleted,
    /// Its data was set.
    DataChanged,
    /// A child was created or deleted.
    ChildrenChanged,
}

/// A change that a watch saw.
#[doc(alias = "WatchedEvent")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchEvent {
    /// What happened.
    pub kind: EventKind,
    /// To which node.
    pub path: ZPath,
    /// The zxid of the change. It is `None` from servers before 3.9, and for a change that happened
    /// while the client was disconnected.
    pub zxid: Option<Zxid>,
}

impl WatchEvent {
    /// The event with its path made relative to `root`; `None` if the path is not within `root`.
    pub(crate) fn relative_to(&self, root: &ZPath) -> Option<Self> {
        Some(Self { path: self.path.relative_to(root)?, ..*self })
    }
}

/// What a persistent watch covers.
#[doc(alias = "AddWatchMode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatchMode {
    /// The node and its list of children.
    Node,
    /// The node and everything below it. It sees no [`EventKind::ChildrenChanged`].
    Recursive,
}

/// What a persistent watch reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A change.
    Event(WatchEvent),
    /// Changes may have gone unreported, so read the nodes again. The watch is already back in
    /// place, and reports every change after that read.
    Missed(Gap),
}

/// Why a persistent watch may have missed changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Gap {
    /// The watch had to be set again, as after every reconnect.
    Rearmed,
    /// The session ended, and the watch was set in a new one.
    NewSession,
    /// The watch's owner fell more than 16 MiB of events behind.
    Lagged,
}

/// Tells the watches of a session apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub(crate) u64);

/// A driver's end of a watch. Dropping it ends the watch.
pub struct WatchSender {
    id: WatchId,
    sender: Sender<Notice>,
}

impl WatchSender {
    /// The id under which [`Work::Unwatch`](crate::driver::Work::Unwatch) will name the watch.
    pub fn id(&self) -> WatchId {
        self.id
    }

    /// Passes a notice to the watch's owner, without waiting. Its path must be the server's, with
    /// any chroot and namespace.
    pub fn send(&self, notice: Notice) {
        let path_bytes = if let Notice::Event(event) = &notice { event.path.len() } else { 0 };
        self.sender.send(notice, size_of::<Notice>() + path_bytes);
    }

    /// Whether the owner has dropped the watch.
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

impl std::fmt::Debug for WatchSender {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("WatchSender").field(&self.id).finish()
    }
}

/// The receiving end inside a [`Watch`] or a [`PersistentWatch`]. Dropping it tells the driver to
/// remove the watch.
#[derive(Debug)]
pub(crate) struct Registration {
    id: WatchId,
    server_path: ZPath,
    notices: Listener<Notice>,
    session: Session,
}

impl Registration {
    pub(crate) fn new(session: Session, server_path: ZPath) -> (WatchSender, Self) {
        let id = session.core.next_watch_id();
        let (sender, notices) = listener::channel(BACKLOG_BYTES);
        (WatchSender { id, sender }, Self { id, server_path, notices, session })
    }

    fn poll_notice(&mut self, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        loop {
            let notice = match ready!(self.notices.poll_next_unpin(cx)) {
                Some(Ok(Notice::Event(event))) => match event.relative_to(&self.session.root) {
                    Some(event) => Some(Notice::Event(event)),
                    None => continue,
                },
                Some(Ok(missed)) => Some(missed),
                Some(Err(_)) => Some(Notice::Missed(Gap::Lagged)),
                None => None,
            };
            return Poll::Ready(notice);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.notices.close() {
            self.session.core.outbox.unwatch(self.server_path.clone(), self.id);
        }
    }
}

/// A watch that fires once. It is a future that resolves at the next change to what was read.
///
/// It survives reconnects, and fires for a change made during the outage. It fails with
/// [`ErrorKind::SessionLost`] or [`ErrorKind::Closed`] when its session ends.
///
/// # Cancel safety
/// Dropping the watch removes it from the server before any later request is sent. If the session
/// has other watches on the same path, the server keeps them all until the last is dropped. To wait
/// for a while without dropping the watch, await `&mut watch`.
#[derive(Debug)]
#[must_use = "dropping a watch removes it"]
pub struct Watch(pub(crate) Registration);

impl Future for Watch {
    type Output = Result<WatchEvent>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        while let Some(notice) = ready!(self.0.poll_notice(cx)) {
            if let Notice::Event(event) = notice {
                return Poll::Ready(Ok(event));
            }
        }
        let Registration { session, server_path, .. } = &self.0;
        let kind = session.end_reason().map_or(ErrorKind::NoWatch, |end| end.error_kind());
        let path = server_path.relative_to(&session.root).unwrap_or_else(|| server_path.clone());
        Poll::Ready(Err(Error::new(kind, Outcome::NotSent).with_path(path)))
    }
}

/// A stream of every change to a node or a tree, for the life of one session.
///
/// A change is in the stream before the reply to any read that shows it. Dropping the stream
/// removes the watch, as for a [`Watch`].
#[derive(Debug)]
#[must_use = "dropping a watch removes it"]
pub struct PersistentWatch(pub(crate) Registration);

impl Stream for PersistentWatch {
    type Item = Notice;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        self.0.poll_notice(cx)
    }
}
