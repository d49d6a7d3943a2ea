//! Looking for the cluster that a mistyped root was meant to name.

use curator_framework::{Curator, ZPath};

use crate::Result;

/// The search lists no more nodes than this on each of its levels.
const MAX_WIDTH: usize = 500;
const MAX_DEPTH: usize = 4;
const MAX_ROOTS: usize = 5;

/// Some roots of clusters near the top of the tree.
pub(super) async fn find(zk: &Curator) -> Result<Vec<String>> {
    let (mut roots, mut level) = (Vec::new(), vec![ZPath::root()]);
    for _ in 0..MAX_DEPTH {
        let mut next = Vec::new();
        for (path, names) in level.iter().zip(zk.children_many(&level).await?) {
            let mut names = names.unwrap_or_default();
            names.sort_unstable();
            if names.iter().any(|name| name == "INSTANCEID") {
                roots.push(path.to_string());
            } else {
                let room = MAX_WIDTH - next.len();
                next.extend(names.iter().filter_map(|name| path.child(name).ok()).take(room));
            }
        }
        level = next;
    }
    roots.truncate(MAX_ROOTS);
    Ok(roots)
}
