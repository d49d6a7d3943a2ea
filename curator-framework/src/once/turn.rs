//! Keeps exactly-once writes in the order of their calls while they wait for slots.

use tokio::sync::oneshot;

/// A place in the line: that of a write until it is sent, or of a slot until it is deleted. Its
/// holder must [`wait`](Self::wait) before dropping it, or those behind would overtake those ahead.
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
