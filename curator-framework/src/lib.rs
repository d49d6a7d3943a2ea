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
//! - **No write happens twice.** After a lost reply the call looks up what became of its write, and
//!   repeats it only if it was not applied or is harmless to repeat. Where that cannot be known, the
//!   error's [`outcome`](Error::outcome) is [`Outcome::Unknown`].
//! - **It ends by its deadline**, which covers all its steps and retries.
//! - **Dropping it leaves no watch and no protected node.** A request that has not left is never sent.
//!   Any other write may still be applied.
//! - **Calls start in order.** `send()` queues a call's first request at once, to be awaited later.
//!   A call that must retry can be overtaken.

mod acl;
mod background;
#[cfg(feature = "blocking")]
pub mod blocking;
mod breaker;
mod builder;
mod call;
mod callback;
pub mod cas;
mod codec;
mod compression;
mod curator;
mod data;
mod events;
mod lookup;
pub mod ops;
mod outage;
mod pending;
pub mod schema;
mod tracker;
mod transaction;
mod typed;
mod watcher;

pub use acl::AclProvider;
pub use builder::CuratorBuilder;
pub use callback::Callback;
pub use codec::{Codec, Json};
pub use compression::{Compression, Gzip};
pub use curator::{Curator, Lifecycle};
pub use curator_client::{
    Acl, Auth, BoxError, Bytes, Children, Client, ClientBuilder, ConnectString, ConnectionState,
    Continuity, CreateMode, Created, Deadline, EnsembleProvider, Error, ErrorKind, EventKind, Feed,
    Gap, Identity, Lagged, Lease, LeaseLoss, Listener, NewNode, Node, Notice, Op, OpResult,
    Outcome, Permissions, PersistentWatch, ReadOp, ReadResult, Reconfig, Reply, Result,
    ServerAddress, Session, SessionEnd, SessionId, Stat, Version, Watch, WatchEvent, WatchMode,
    ZPath, Zxid, async_trait, driver, host, retry, security, unless,
};
pub use data::IntoData;
pub use events::{Event, Events};
pub use outage::Outage;
pub use pending::Pending;
pub use transaction::Transaction;
pub use typed::{TypedNode, Versioned};
pub use watcher::{AddWatcher, Watcher};
