//! A local copy of a node, its children or a tree, which is kept up to date with the server.
//!
//! ```no_run
//! use curator_recipes::cache::{Cache, CacheEvent};
//! use futures::StreamExt;
//!
//! # async fn run(zk: curator_recipes::Curator) -> curator_recipes::Result<()> {
//! let cache = Cache::tree(&zk, "/config").await?;
//! if let Some(rate) = cache.get("/config/rate") {
//!     println!("{:?}", rate.value());
//! }
//! let mut events = cache.subscribe();
//! while let Some(event) = events.next().await {
//!     if let CacheEvent::Created(node) | CacheEvent::Changed { new: node, .. } = event {
//!         println!("{} is {:?}", node.path(), node.value());
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod builder;
mod engine;
mod entry;
mod events;
mod handle;
mod inbox;
mod mirror;
mod plan;
mod publisher;
mod snapshot;
mod telemetry;
mod tree;

pub use builder::CacheBuilder;
pub use entry::Entry;
pub use events::{CacheEvent, CacheEvents};
pub use handle::Cache;
pub use snapshot::{Snapshot, Status};
