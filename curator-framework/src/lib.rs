//! ZooKeeper with one builder for each operation, retries, namespaces, transactions and listeners.
//!
//! ```
//! use curator_framework::Curator;
//!
//! # async fn run(servers: &str) -> curator_framework::Result<()> {
//! // `servers` is a connect string, such as "zk1,zk2,zk3".
//! let zk = Curator::builder(servers).namespace("billing").connect().await?;
//! zk.create("/config/rate").data("5").with_parents().await?;
//!
//! let (rate, changed) = zk.get("/config/rate").watched().await?;
//! zk.set("/config/rate", "6").version(rate.stat.version).await?;
//! println!("{:?}", changed.await?);
//! zk.close().await;
//! # Ok(())
//! # }
//! # curator_test::run_example(&[], run);
//! ```
//!
//! # What every call promises
//!
//! - **No write happens twice.** See [below](#writes-and-lost-replies).
//! - **It ends by its deadline**, which covers all its steps and retries.
//! - **Dropping it leaves no watch and no protected node.** A request that has not left is never sent.
//!   Any other write may still be applied.
//! - **Calls start in order.** `send()` queues a call's first request at once, to be awaited later.
//!   A call that must retry can be overtaken, and so can an exactly-once write that waits for a slot,
//!   though not by another such write.
//!
//! # Writes and lost replies
//!
//! A write is sent again only if the server is sure to refuse all but one copy. So when the reply to a
//! plain write is lost, the call fails with [`Outcome::Unknown`].
//!
//! With `once()`, or [`commit_once`](Transaction::commit_once), the write also steps the version of a
//! *slot*, a node that the client keeps in `/_receipts`. After a lost reply the slot shows whether the
//! write was applied, and stops any copy that is still on its way. That costs no extra commit. Where
//! ACLs, a quota or the driver allow no slot, the write is sent as a plain one.

mod acl;
mod background;
#[cfg(feature = "blocking")]
pub mod blocking;
mod breaker;
mod builder;
mod call;
mod callback;
mod codec;
mod compression;
mod config;
mod conflict;
mod curator;
mod data;
mod events;
mod once;
pub mod ops;
mod outage;
mod pending;
pub mod schema;
pub mod servers;
mod template;
mod temporary;
mod tracker;
mod transaction;
pub mod tree;
mod typed;
mod watcher;

pub use acl::AclProvider;
pub use builder::CuratorBuilder;
pub use callback::Callback;
pub use codec::{Codec, Json};
pub use compression::{Compression, Gzip};
pub use conflict::pause_after_conflict;
pub use curator::{Curator, Lifecycle};
#[doc(hidden)]
pub use curator_client::internal;
pub use curator_client::{
    Acl, Auth, BoxError, Bytes, Children, Client, ClientBuilder, ConnectString, ConnectionState,
    Continuity, CreateMode, Created, Deadline, EnsembleProvider, Error, ErrorKind, EventKind, Gap,
    Identity, Lagged, Lease, LeaseLoss, Listener, NewNode, Node, Notice, Op, OpResult, Outcome,
    Permissions, PersistentWatch, ReadOp, ReadResult, Reconfig, Reply, Result, ServerAddress,
    Session, SessionEnd, SessionId, Stat, Version, Watch, WatchEvent, WatchMode, ZPath, Zxid,
    async_trait, driver, host, retry, security, unless,
};
pub use data::IntoData;
pub use events::{Event, Events};
use internal::Feed;
pub use once::Receipts;
pub use outage::Outage;
pub use pending::Pending;
pub use template::Template;
pub use transaction::{Draft, Transaction};
pub use typed::{TypedNode, Versioned};
pub use watcher::{AddWatcher, Watcher};
