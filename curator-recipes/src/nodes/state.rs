//! The states of a node that a process keeps in place.

use crate::{Error, Result, SessionId, ZPath};

/// The last known state of a [`PersistentNode`](super::PersistentNode).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeState {
    /// The node is being created, for the first time or again.
    Absent,
    /// The node exists at this path.
    Present(ZPath),
    /// Another node has the path. This is the session that owns it, or `None` if it is persistent.
    /// Our node is created once that node has gone.
    Blocked(Option<SessionId>),
    /// The node could not be created or read. Another attempt follows after a pause.
    Failed(Error),
    /// The node is no longer kept in place. An error says why it could not be deleted.
    Closed(Result<()>),
}
