//! A persistent watch that outlives sessions.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;

use crate::call::{Call, Options, awaitable};
use crate::schema::Access;
use crate::{
    Curator, Deadline, ErrorKind, Gap, Notice, Outage, Pending, PersistentWatch, Result, Session,
    WatchMode, ZPath,
};

impl Curator {
    /// Watches a node, which need not exist, and its list of children, until the watcher is dropped.
    #[doc(alias = "addWatch")]
    pub fn watcher(&self, path: impl AsRef<str>) -> AddWatcher {
        AddWatcher { options: Options::new(self), path: ZPath::new(path), mode: WatchMode::Node }
    }

    /// How long to wait for a watch that is set now before reading the node again: the session
    /// timeout, or 30 s if that is shorter.
    ///
    /// A watch can be lost silently. Since 3.8.4 and 3.9.2, a server sends no event if the client
    /// may not read the node at the moment of the change, but it still removes a one-shot watch.
    /// Without this deadline, an ACL that denied reading for a moment would leave the watcher
    /// waiting for ever.
    ///
    /// ```no_run
    /// # async fn run(zk: curator_framework::Curator) -> curator_framework::Result<()> {
    /// while let (None, created) = zk.exists("/ready").watched().await? {
    ///     zk.watch_deadline().run(created).await.transpose()?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn watch_deadline(&self) -> Deadline {
        const LONGEST: Duration = Duration::from_secs(30);
        Deadline::after(self.session().timeout().map_or(LONGEST, |timeout| timeout.min(LONGEST)))
    }
}

/// The builder of [`Curator::watcher`]. The watch is in place when it returns.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct AddWatcher {
    options: Options,
    path: Result<ZPath>,
    mode: WatchMode,
}

awaitable!(AddWatcher => Watcher);

impl AddWatcher {
    /// Watches the node and everything below it, in place of its list of children.
    pub fn recursive(self) -> Self {
        Self { mode: WatchMode::Recursive, ..self }
    }

    fn run(self) -> Pending<Watcher> {
        let Self { options, path, mode } = self;
        options.run("add_watch", path, move |mut call, path| async move {
            call.check(&path, Access::Watch)?;
            let state = arm(&mut call, &path, mode).await?;
            Ok(Watcher { zk: call.zk, path, mode, state })
        })
    }
}

async fn arm(call: &mut Call, path: &ZPath, mode: WatchMode) -> Result<State> {
    let used = Mutex::new(None);
    let watch =
        call.repeat(|session| used.lock().insert(session.clone()).add_watch(path, mode)).await?;
    Ok(State::Armed(watch, used.into_inner().expect("a session has set the watch")))
}

/// A stream of every change to a node or a tree, which says when changes may have been missed.
///
/// ```no_run
/// # use curator_framework::Notice;
/// # use futures::StreamExt;
/// # async fn run(zk: curator_framework::Curator) -> curator_framework::Result<()> {
/// let mut watcher = zk.watcher("/config").recursive().await?;
/// while let Some(notice) = watcher.next().await {
///     match notice {
///         Notice::Event(event) => println!("{:?} {}", event.kind, event.path),
///         Notice::Missed(_) => println!("read everything again"),
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
/// When its session ends, the next poll sets the watch in the new session, and the stream then
/// yields [`Notice::Missed`]. The stream ends when the client closes or, on a pinned view, when the
/// session ends. Dropping it removes the watch.
#[doc(alias = "PersistentWatcher")]
#[must_use = "dropping a watcher removes it"]
pub struct Watcher {
    zk: Curator,
    path: ZPath,
    mode: WatchMode,
    state: State,
}

enum State {
    Armed(PersistentWatch, Session),
    /// The mutex is never locked: it only makes the watcher `Sync`.
    Rearming(Mutex<Pending<State>>),
    Ended,
}

impl Watcher {
    fn rearm(&self) -> State {
        let (path, mode) = (self.path.clone(), self.mode);
        let options = Options {
            zk: self.zk.clone(),
            deadline: Some(Deadline::Never),
            policy: Some(std::sync::Arc::new(Outage::BACKOFF)),
        };
        let armed = async move { arm(&mut Call::new(options), &path, mode).await };
        State::Rearming(Mutex::new(Pending::new(armed)))
    }
}

impl Stream for Watcher {
    type Item = Notice;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        loop {
            self.state = match &mut self.state {
                State::Armed(watch, session) => match ready!(watch.poll_next_unpin(cx)) {
                    Some(notice) => return Poll::Ready(Some(notice)),
                    None if session.end_reason().is_some() => self.rearm(),
                    // Somebody removed every watch on the path.
                    None => State::Ended,
                },
                State::Rearming(armed) => match ready!(armed.get_mut().poll_unpin(cx)) {
                    Ok(state) => {
                        self.state = state;
                        return Poll::Ready(Some(Notice::Missed(Gap::NewSession)));
                    }
                    Err(error) => {
                        if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::SessionLost) {
                            self.zk.report_background_error(error);
                        }
                        State::Ended
                    }
                },
                State::Ended => return Poll::Ready(None),
            };
        }
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").field("path", &self.path).field("mode", &self.mode).finish()
    }
}
