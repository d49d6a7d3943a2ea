//! Deletes a tree without holding all of it.

use futures::stream::{self, BoxStream, StreamExt};

use super::in_batches;
use crate::{Curator, Error, ErrorKind, Receipts, Result, ZPath};

/// Deletes the tree at `path` from the leaves up, and yields each node once it is gone.
///
/// A [recursive delete](crate::ops::Delete::recursive) must finish within one deadline. Here only
/// each step has a deadline, so the tree can be of any size. Nodes that appear meanwhile are
/// deleted too, but are not yielded.
///
/// # Errors
/// [`ErrorKind::InvalidArgument`] if the tree includes the servers' own `/zookeeper`, where the
/// quotas are stored. Otherwise the errors of a delete.
pub fn delete(zk: &Curator, path: impl AsRef<str>) -> BoxStream<'static, Result<ZPath>> {
    let top = ZPath::new(path).and_then(|top| match zk.server_path(&top)?.as_str() {
        "/" | "/zookeeper" => {
            let why = "the servers' own /zookeeper cannot be deleted";
            Err(Error::not_sent(ErrorKind::InvalidArgument, why))
        }
        _ => Ok(top),
    });
    let top = match top {
        Ok(top) => top,
        Err(error) => return stream::iter([Err(error)]).boxed(),
    };
    let (visits, zk) = (zk.walk(&top).children_first().into_stream(), zk.clone());
    let receipts = Receipts::above(&top);
    in_batches(visits, move |visits| {
        let paths = visits.into_iter().map(|visit| visit.path).collect();
        delete_all(zk.clone(), receipts.clone(), paths)
    })
}

/// Deletes `paths` in one transaction. That fails if a node has gone or gained a child since it was
/// listed. The paths are then split in two and tried again, down to single nodes.
async fn delete_all(zk: Curator, receipts: Receipts, paths: Vec<ZPath>) -> Result<Vec<ZPath>> {
    let mut parts = vec![&paths[..]];
    while let Some(part) = parts.pop() {
        if let [only] = part {
            zk.delete(only).recursive().quiet().await?;
            continue;
        }
        let deletes = part.iter().fold(zk.transaction(), |all, path| all.delete(path));
        match receipts.commit(deletes).await {
            Ok(()) => {}
            Err(error) if error.may_have_written() || error.kind().is_outage() => {
                return Err(error);
            }
            Err(_) => {
                let (first, second) = part.split_at(part.len() / 2);
                parts.extend([second, first]);
            }
        }
    }
    Ok(paths)
}
