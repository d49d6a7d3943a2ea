//! The pause between two attempts of a compare-and-set loop.

use std::time::Duration;

/// Pauses a compare-and-set loop that has lost to other writers `conflicts` times in a row.
///
/// The pause is random, so that competing writers do not collide again at once. Its upper limit
/// doubles with each conflict, up to 256 ms.
pub async fn pause_after_conflict(conflicts: u32) {
    let most_millis = 1 << conflicts.min(8);
    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..most_millis))).await;
}
