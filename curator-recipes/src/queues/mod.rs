//! Queues that lose no item: FIFO, simple, priority, delay and id, each optionally bounded or
//! sharded.
//!
//! [`Queue`] describes what all of them have in common, and [`FifoQueue`] has an example.
//!
//! # Beside Java's consumers
//!
//! If Java's consumers of a queue have a lock path, give yours the same one. If they have none,
//! give none.
//!
//! | Java | Rust | An item that one side holds |
//! |---|---|---|
//! | no `lockPath` | the default | Java cannot delete it, logs that, and goes on to the next |
//! | `lockPath(p)` | [`lock_path(p)`](Queue::lock_path) | is locked in `p`, and the other side skips it |
//! | `SimpleDistributedQueue` | [`Consumer::pop`] | is gone from the queue |

mod acks;
mod backlog;
mod claim;
mod consumer;
pub mod envelope;
mod item;
mod layout;
mod line;
mod pace;
mod prefetch;
mod put;
mod queue;
mod release;
mod shard_list;
mod sharded_consumer;
mod sharded_queue;
mod spread;
mod store;

pub use acks::PendingAck;
pub use consumer::Consumer;
pub use item::Item;
pub use put::Put;
pub use queue::{DelayQueue, FifoQueue, IdQueue, PriorityQueue, Queue, SimpleQueue};
pub use sharded_consumer::ShardedConsumer;
pub use sharded_queue::{ShardedQueue, ShardedQueueBuilder};

/// Marker types that say which kind of [`Queue`] a handle is.
pub mod kind {
    /// Marks a [`SimpleQueue`](super::SimpleQueue).
    #[derive(Debug)]
    pub enum Simple {}

    /// Marks a [`FifoQueue`](super::FifoQueue).
    #[derive(Debug)]
    pub enum Fifo {}

    /// Marks a [`PriorityQueue`](super::PriorityQueue).
    #[derive(Debug)]
    pub enum Priority {}

    /// Marks a [`DelayQueue`](super::DelayQueue).
    #[derive(Debug)]
    pub enum Delay {}

    /// Marks an [`IdQueue`](super::IdQueue).
    #[derive(Debug)]
    pub enum Id {}
}
