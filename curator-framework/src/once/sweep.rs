//! Removes the slots that dead clients have left.
//!
//! A slot's data is the number of seconds after its last write for which it must not be deleted.
//! The time of that write and the present time both come from the servers, so the clients' clocks
//! play no part.

use std::time::Duration;

use futures::future::join_all;

use crate::call::Call;
use crate::ops::read_many;
use crate::{Bytes, Node, ReadOp, ReadResult, Result, Version, ZPath};

pub(super) const PREFIX: &str = "slot-";

/// How many slots one sweep looks at.
const MOST: usize = 1000;

/// The data of a slot that must be kept for `time`. It always has ten digits, because a full quota
/// still allows a write that keeps the length.
pub(super) fn keep_for(time: Duration) -> Bytes {
    format!("{:010}", time.as_secs().saturating_add(1).min(9_999_999_999)).into()
}

/// When `slot` may be deleted, in the servers' milliseconds.
fn end_of(slot: &Node) -> Option<i64> {
    let seconds: i64 = std::str::from_utf8(&slot.data).ok()?.parse().ok()?;
    Some(slot.stat.mtime.saturating_add(seconds.saturating_mul(1000)))
}

/// Deletes the slots in `folder` whose time was over by `now`.
///
/// A client sweeps before its first exactly-once write, and not in the background, because a short
/// program may exit right after that write. Failures are ignored: an ACL may protect other users'
/// slots, and those users sweep them on their next run.
pub(super) async fn sweep(call: &Call, folder: &ZPath, now: i64) {
    let swept: Result<()> = async {
        let mut names = call.zk.session().children(folder).until(call.deadline).await?.names;
        names.retain(|name| name.starts_with(PREFIX));
        if names.len() <= 1 {
            return Ok(());
        }
        fastrand::shuffle(&mut names);
        let reads = names.iter().take(MOST).map(|name| folder.child(name).map(ReadOp::Get));
        let reads = reads.collect::<Result<Vec<_>>>()?;
        let (slots, session) = (read_many(call, &reads).await?, call.zk.session());
        let deletes = reads.iter().zip(slots).filter_map(|(read, slot)| match slot {
            // Naming the version makes the delete fail if the owner has just used the slot again.
            Ok(ReadResult::Node(slot)) if end_of(&slot)? < now => {
                Some(session.delete(read.path(), Version::Exactly(slot.stat.version)))
            }
            _ => None,
        });
        call.deadline.run(join_all(deletes)).await;
        Ok(())
    }
    .await;
    if let Err(error) = swept {
        tracing::debug!(%folder, %error, "could not sweep old slots");
    }
}
