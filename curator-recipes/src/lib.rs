//! Locks, elections, caches, queues and discovery on ZooKeeper, compatible with Apache Curator.
//!
//! Every recipe uses Java Curator's znode layout, so Rust and Java processes can share one. The
//! framework's API is re-exported, so this is the only crate that a program needs.

pub mod barriers;
#[cfg(feature = "blocking")]
pub mod blocking;
pub mod cache;
mod crowd;
pub mod discovery;
pub mod guard;
pub mod leader;
pub mod locks;
pub mod migrations;
pub mod nodes;
mod outage;
pub mod partitions;
pub mod queues;
pub mod schedule;
pub mod settings;
pub mod values;

pub use curator_framework::{
    Acl, AclProvider, AddWatcher, Auth, BoxError, Bytes, Callback, Children, Client, ClientBuilder,
    Codec, Compression, ConnectString, ConnectionState, Continuity, CreateMode, Created, Curator,
    CuratorBuilder, Deadline, Draft, EnsembleProvider, Error, ErrorKind, Event, EventKind, Events,
    Gap, Gzip, Identity, IntoData, Json, Lagged, Lease, LeaseLoss, Lifecycle, Listener, NewNode,
    Node, Notice, Op, OpResult, Outage, Outcome, Pending, Permissions, PersistentWatch, ReadOp,
    ReadResult, Receipts, Reconfig, Reply, Result, ServerAddress, Session, SessionEnd, SessionId,
    Stat, Template, Transaction, TypedNode, Version, Versioned, Watch, WatchEvent, WatchMode,
    Watcher, ZPath, Zxid, async_trait, driver, host, ops, pause_after_conflict, retry, schema,
    security, servers, tree, unless,
};
