//! ZooKeeper servers, bookies and injected faults for tests.
//!
//! [`ZooKeeper::embedded`] and [`BookKeeper::embedded`] run in memory inside the test's process,
//! and need only Rust. The other servers are the Apache ones, each in a JVM of its own on the
//! loopback interface. Maven fetches their jars on first use, so they need Unix, a JDK (17 or
//! later) and `mvn`.
//!
//! ```
//! use curator_test::{Match, Op, Probe, ZooKeeper};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> curator_test::Result<()> {
//! let zk = ZooKeeper::embedded();
//! let path = zk.unique_path();
//! let proxy = zk.proxy();
//! let mut client = Probe::connect(proxy.address()).await?;
//!
//! let lost = proxy.on(Match::request(Op::Create)).lose_reply();
//! assert!(client.create(&path, b"once").await.is_err());
//! lost.fired().await;
//! assert_eq!(zk.probe().await.data(&path).await?.as_deref(), Some(&b"once"[..]));
//! # Ok(())
//! # }
//! ```
//!
//! - [`ZooKeeper`] is one server or a cluster, and [`BookKeeper`] a cluster of bookies.
//! - [`Proxy`] sits on a link and cuts, silences or delays it, or acts on single frames.
//! - [`Login`], [`Kdc`] and, with the feature `tls`, `Authority` secure the servers.
//! - [`eventually`] waits for a condition, and [`Counts`] records metrics.
//!
//! The servers and proxies do not depend on the tokio runtime that made them, so tests can share
//! them through statics. JVMs and data folders are cleaned up when the process that owns them ends,
//! even if it is killed.
//!
//! # Panics
//!
//! This is test equipment, so a method that cannot do its job panics. Where it helps, the message
//! includes the end of the server's log. To get an [`Error`] instead when starting servers, use
//! `try_start` on the builders.

mod bookie;
mod bookkeeper;
#[cfg(feature = "tls")]
mod certificates;
mod counts;
mod daemon;
mod embedded;
mod engine;
mod error;
mod example;
pub mod java;
mod jute;
mod kdc;
mod login;
mod metadata;
mod port;
mod probe;
mod process;
#[cfg(feature = "proptest")]
mod property;
mod proxy;
mod server_thread;
#[cfg(feature = "sim")]
pub mod sim;
mod wait;
mod zookeeper;

// For `ledger-client`'s own simulator; not part of the API.
#[doc(hidden)]
pub use bookie::{AddMode, BookieStore, Loss, Refusal};
pub use bookkeeper::{BookKeeper, BookKeeperBuilder, Bookie, BookieSettings};
#[cfg(feature = "tls")]
pub use certificates::Authority;
pub use counts::Counts;
pub use curator_client::Outcome;
pub use daemon::Daemon;
pub use embedded::Tree;
pub use error::{Error, ErrorKind, Result};
pub use example::{run_example, run_ledger_example};
pub use kdc::Kdc;
pub use login::Login;
pub use metadata::Layout;
pub use port::Port;
pub use probe::{Credentials, Probe};
pub use process::{Output, Process, ScratchDir};
#[cfg(feature = "proptest")]
pub use property::proptest_config;
pub use proxy::{Direction, Frame, Framing, Match, Op, Proxy, Rule, RuleBuilder};
pub use wait::{PATIENCE, eventually, eventually_some, pending_until, within};
pub use zookeeper::{Role, Server, ZooKeeper, ZooKeeperBuilder};
