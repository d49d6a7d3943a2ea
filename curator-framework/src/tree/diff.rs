//! Compares two trees.

use std::cmp::Ordering;

use futures::future::try_join;
use futures::stream::{self, BoxStream, Fuse, StreamExt, TryStreamExt};

use super::contents::Contents;
use super::format::Entry;
use super::{acl, walk_order};
use crate::{Result, ZPath};

/// How the nodes at one path differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// Only the first tree has the node.
    OnlyInFirst,
    /// Only the second tree has the node.
    OnlyInSecond,
    /// The data differs.
    Data,
    /// The ACLs differ in more than the order of their entries.
    Acl,
    /// The ACLs look alike, but the server hides their `digest` hashes from this client.
    HiddenAcl,
}

/// The differences between two trees in the order of a walk, with paths relative to their tops.
///
/// A node whose data and ACL both differ is yielded twice. Versions and times are not compared.
pub fn diff(first: Contents, second: Contents) -> BoxStream<'static, Result<(ZPath, Difference)>> {
    let side = |contents: Contents| Side { entries: contents.0.fuse(), next: None };
    let steps = stream::try_unfold((side(first), side(second)), |(mut first, mut second)| async {
        try_join(first.fill(), second.fill()).await?;
        let order = match (&first.next, &second.next) {
            (Some(left), Some(right)) => walk_order(&left.path, &right.path),
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let pair = (first.next.take_if(|_| order.is_le()), second.next.take_if(|_| order.is_ge()));
        let found = match pair {
            (None, None) => return Ok(None),
            (Some(left), None) => vec![(left.path, Difference::OnlyInFirst)],
            (None, Some(right)) => vec![(right.path, Difference::OnlyInSecond)],
            (Some(left), Some(right)) => compare(&left, &right),
        };
        Ok(Some((found, (first, second))))
    });
    super::flatten(steps)
}

fn compare(left: &Entry, right: &Entry) -> Vec<(ZPath, Difference)> {
    let data = (left.data != right.data).then_some(Difference::Data);
    let acl = match acl::is_same(&left.acl, &right.acl) {
        Some(true) => None,
        Some(false) => Some(Difference::Acl),
        None => Some(Difference::HiddenAcl),
    };
    data.into_iter().chain(acl).map(|difference| (left.path.clone(), difference)).collect()
}

struct Side {
    entries: Fuse<BoxStream<'static, Result<Entry>>>,
    next: Option<Entry>,
}

impl Side {
    async fn fill(&mut self) -> Result<()> {
        if self.next.is_none() {
            self.next = self.entries.try_next().await?;
        }
        Ok(())
    }
}
