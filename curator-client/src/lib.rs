//! Keeps a ZooKeeper session alive: wire protocol, failover, expiry, leases and retries.
//!
//! Most programs want `curator-framework` or `curator-recipes`, which are built on this crate.
//!
//! A [`Client`] always has one current [`Session`], and opens another when that one ends. A request
//! is queued as soon as its method is called. Requests are sent in that order, and only in the
//! session that they were made in.
//!
//! ```
//! use curator_client::{Client, CreateMode, NewNode};
//!
//! # async fn run(servers: &str) -> curator_client::Result<()> {
//! // `servers` is a connect string, such as "zk1,zk2,zk3".
//! let client = Client::builder(servers).connect().await?;
//! let session = client.session();
//! let node = NewNode::new("/worker-", CreateMode::EphemeralSequential)?;
//! let created = session.create(node).await?;
//!
//! // The node cannot have expired for as long as the lease is valid.
//! let lease = session.lease().await?;
//! println!("{} is ours", created.path);
//! # client.close().await;
//! println!("it may not be any more: {}", lease.lost().await);
//! client.close().await;
//! # Ok(())
//! # }
//! # curator_test::run_example(&[], run);
//! ```

mod acl;
mod builder;
mod client;
mod client_core;
mod clock;
mod connect_string;
mod deadline;
pub mod driver;
mod ensemble;
mod error;
pub mod host;
mod lease;
mod link;
mod listener;
mod node;
mod path;
#[doc(hidden)]
pub mod protocol;
mod request;
pub mod retry;
pub mod security;
mod session;
mod settings;
mod state;
mod telemetry;
mod watch;
mod wire;
#[cfg(feature = "zookeeper-async")]
mod zookeeper_async;

pub use acl::{Acl, Auth, Identity, Permissions};
pub use async_trait::async_trait;
pub use builder::ClientBuilder;
pub use bytes::Bytes;
pub use client::Client;
pub use connect_string::{ConnectString, ServerAddress};
pub use deadline::Deadline;
pub use ensemble::EnsembleProvider;
pub use error::{BoxError, Error, ErrorKind, Outcome, Result, unless};
pub use lease::{Lease, LeaseLoss};
pub use listener::{Lagged, Listener};
pub use node::{Children, CreateMode, Created, NewNode, Node, SessionId, Stat, Version, Zxid};
pub use path::ZPath;
pub use request::{Op, OpResult, ReadOp, ReadResult, Reconfig};
pub use session::{Reply, Session, SessionEnd};
pub use state::{ConnectionState, Continuity};
pub use watch::{EventKind, Gap, Notice, PersistentWatch, Watch, WatchEvent, WatchMode};

/// What the other crates of this project need and users do not. It may change in any release, as
/// may `protocol` and `host::simulated`.
#[doc(hidden)]
pub mod internal {
    pub use crate::listener::Feed;
    #[cfg(feature = "sasl")]
    pub use crate::security::sasl::Conversation;
    #[cfg(feature = "sasl")]
    pub use crate::security::step::{Service, Step};
}
