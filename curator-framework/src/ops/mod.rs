//! The builders that [`Curator`](crate::Curator)'s methods return. Await one to run it.

mod acl;
mod batch;
mod config;
mod create;
mod delete;
mod parents;
mod protection;
mod read;
mod set;
mod strays;
mod walk;
mod watches;

pub use acl::{GetAcl, SetAcl};
pub use batch::{ChildrenMany, GetMany};
pub(crate) use batch::{ReadBudget, read_many};
pub use config::{GetConfig, Reconfigure, WatchConfig};
pub use create::Create;
pub use delete::Delete;
pub use parents::EnsurePath;
pub(crate) use parents::{Lifetime, Parents, make_namespace};
pub use protection::unprotected_name;
pub use read::{Exists, Get, GetChildren, SyncPath, Watched};
pub use set::Set;
pub(crate) use strays::Strays;
pub use walk::{Visit, Walk};
pub use watches::RemoveWatches;

pub use crate::temporary::is_temporary;
