//! Nodes that a process keeps in place: its presence, its settings, its membership of a group.

mod group;
mod keeper;
mod persistent;
mod ttl;

pub use group::GroupMember;
pub use persistent::{NodeState, PersistentNode, PersistentNodeBuilder};
pub use ttl::{TtlNode, TtlNodeBuilder};
