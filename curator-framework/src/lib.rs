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
//! - **Dropping it leaves no watch and no protected node.** A request that has not been sent yet is
//!   never sent. A write that has been sent may still be applied.
//! - **Calls start in order.** `send()` queues a call's first request at once, to be awaited later.
//!   Later calls can overtake a call that has to retry. They can also overtake an exactly-once
//!   write that waits for a slot, but exactly-once writes keep their order among themselves.
//!
//! # Writes and lost replies
//!
//! When the reply to a write is lost, the client cannot tell whether the write was applied. Sending
//! it again could apply it twice. So a plain write then fails with [`Outcome::Unknown`].
//!
//! With `once()`, or [`commit_once`](Transaction::commit_once), the client finds out. The write
//! goes into one transaction with a change to a *write slot*: a small node in `/_receipts` that
//! only this client writes to. After a lost reply, the slot's version shows whether the write was
//! applied. If it was not, the client changes the version so that the lost copy can never be
//! applied, and sends the write again. When no reply is lost, this costs no extra commit.
//!
//! If ACLs, a quota or the driver prevent the client from making a slot, the write is sent as a
//! plain one. [`Receipts`] says where slots are kept.

mod acl;
mod after_sync;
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
