//! Queues that lose no item: FIFO, simple, priority, delay and id, each optionally bounded or
//! sharded.
//!
//! [`Queue`] has what they share, and [`FifoQueue`] an example.
//!
//! # Beside Java's consumers
//!
//! Use the lock path that they use, and none if they use none.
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
mod pace;
mod prefetch;
mod put;
mod queue;
mod sharded_consumer;
mod shards;
mod spread;
mod store;

pub use acks::PendingAck;
pub use consumer::Consumer;
pub use item::Item;
pub use put::Put;
pub use queue::{DelayQueue, FifoQueue, IdQueue, PriorityQueue, Queue, SimpleQueue};
pub use sharded_consumer::ShardedConsumer;
pub use shards::{ShardedQueue, ShardedQueueBuilder};

/// The types that tell one [`Queue`] from another.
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
