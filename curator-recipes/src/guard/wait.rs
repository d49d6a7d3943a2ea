//! Waiting on a watch, as locks, elections and barriers do.

use crate::{Curator, EventKind, Watch};

/// Waits for the event of `watch`. It gives `None` if the watch has failed, or has been silent
/// [for so long](Curator::watch_deadline) that the server may have dropped it. The caller must then
/// read the node again, and that read reports any failure.
pub(crate) async fn next_event(zk: &Curator, watch: Watch) -> Option<EventKind> {
    Some(zk.watch_deadline().run(watch).await?.ok()?.kind)
}
