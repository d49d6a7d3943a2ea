//! The states of a node that a process keeps in place.

use crate::{Error, Result, SessionId, ZPath};

/// What was last seen of a [`PersistentNode`](super::PersistentNode).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeState {
    /// It is being made, for the first time or again.
    Absent,
    /// It is at this path.
    Present(ZPath),
    /// Another node is in its place, with this ephemeral owner. It is made once that has gone.
    Blocked(Option<SessionId>),
    /// It could not be made or checked, which is tried again after a pause.
    Failed(Error),
    /// It is no longer kept. An error says why it could not be deleted.
    Closed(Result<()>),
}
