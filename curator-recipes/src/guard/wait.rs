//! Waiting on a watch, as locks, elections and barriers do.

use crate::{Curator, EventKind, Watch};

/// Waits until it is time to read a watched node again. `None` means that the watch has failed, in
/// which case that read says why, or that it has been silent for so long that it may be spent.
pub(crate) async fn next_event(zk: &Curator, watch: Watch) -> Option<EventKind> {
    Some(zk.watch_deadline().run(watch).await?.ok()?.kind)
}
