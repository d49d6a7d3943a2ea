//! Keeps exactly-once writes in the order of their calls while they wait for slots.

use tokio::sync::oneshot;

/// A place in the pool's line. A write holds one until it is sent, and an abandoned slot holds one
/// until it is deleted.
///
/// Each turn waits only for the one before it. So the holder must [`wait`](Self::wait) before
/// dropping its turn, or the turns behind it could overtake those ahead of it.
pub(super) struct Turn {
    pub(super) previous: Option<oneshot::Receiver<()>>,
    pub(super) _end: oneshot::Sender<()>,
}

impl Turn {
    /// Waits until all earlier turns have ended.
    pub(super) async fn wait(&mut self) {
        if let Some(previous) = &mut self.previous {
            _ = previous.await;
            self.previous = None;
        }
    }
}
