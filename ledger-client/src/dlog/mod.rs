//! The streams of Apache DistributedLog, in its own formats, so that Java and Rust share them.
//!
//! A [`Namespace`] holds named streams. A stream is a series of *segments*, and each segment is one
//! ledger. A stream has one writer at a time, which holds a lock, and any number of readers. Each
//! record has a [`Dlsn`], which is its position in the stream. It also has a *transaction id*: a
//! number that its writer chooses, and that never falls along the stream.
//!
//! Use a [`log`](crate::log) instead, unless Java programs have to read or write the data.
//!
//! ```no_run
//! use futures::TryStreamExt;
//! use ledger_client::dlog::Namespace;
//!
//! # async fn example() -> ledger_client::Result<()> {
//! let namespace = Namespace::connect("distributedlog://localhost:2181/streams").await?;
//! let stream = namespace.stream("orders")?;
//! let writer = stream.writer().await?;
//! let dlsn = writer.append("order 17").await?;
//!
//! let mut records = stream.tail(dlsn);
//! while let Some(record) = records.try_next().await? {
//!     println!("{}: {:?}", record.dlsn(), record.payload());
//! }
//! # Ok(()) }
//! ```

mod catalogue;
mod entries;
pub(crate) mod format;
mod info;
mod lock;
mod namespace;
mod open;
mod reader;
mod records;
mod removal;
mod segments;
mod stream;
mod subscriber;
mod uri;
mod writer;

pub use self::info::StreamInfo;
pub use self::namespace::Namespace;
pub use self::open::OpenStreamWriter;
pub use self::reader::Start;
pub use self::records::{Record, Records};
pub use self::stream::LogStream;
pub use self::subscriber::Subscriber;
pub use self::uri::NamespaceUri;
pub use self::writer::{AppendRecord, StreamWriter};
pub use crate::error::dlog::DlogError;
pub use crate::model::dlsn::Dlsn;
