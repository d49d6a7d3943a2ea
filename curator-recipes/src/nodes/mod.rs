//! Nodes that a process keeps in place: its presence, its settings, its membership of a group.

mod group;
mod keeper;
mod persistent;
mod state;
mod ttl;

pub use group::GroupMember;
pub use persistent::{PersistentNode, PersistentNodeBuilder};
pub use state::NodeState;
pub use ttl::{TtlNode, TtlNodeBuilder};
