//! Both halves of ZooKeeper's client protocol, without I/O, for test servers, proxies and fuzzers.
//!
//! A [`Framer`] splits a stream into messages. Each `read` takes the body of one, and each `write`
//! appends a whole message, with its length. No input makes a `read` panic, or allocate out of
//! proportion to its size.
//!
//! | Step | The client | The server |
//! |---|---|---|
//! | Greeting | [`Hello::write`], [`Welcome::read`] | [`Hello::read`], [`Welcome::write`] |
//! | Request | [`write_request`] | [`Incoming::read`] |
//! | Reply or event | [`Message::read`] | [`Incoming::write_reply`], [`write_event`] |
//!
//! ```
//! use curator_client::driver::{Request, Response};
//! use curator_client::protocol::{Command, Incoming, Message, write_request};
//! use curator_client::{ZPath, Zxid};
//!
//! let request = Request::CountDescendants { path: ZPath::root() };
//! let mut wire = bytes::BytesMut::new();
//! write_request(7, &request, &mut wire);
//!
//! let incoming = Incoming::read(wire.split().split_off(4).freeze())?;
//! assert_eq!(incoming.command, Command::Request(request.clone()));
//! incoming.write_reply(Zxid(1), &Ok(Response::Count(3)), &mut wire);
//!
//! let reply = Message::read(wire.split_off(4).freeze(), &request)?;
//! assert!(matches!(reply, Message::Reply { xid: 7, result: Ok(Response::Count(3)), .. }));
//! # Ok::<(), curator_client::protocol::Malformed>(())
//! ```

#![warn(clippy::cast_possible_truncation)]

pub(crate) mod decode;
pub(crate) mod encode;
pub(crate) mod frame;
mod greeting;
mod incoming;
pub(crate) mod jute;
mod outgoing;

pub use decode::Message;
pub use encode::{SetWatches, write_request};
pub use frame::{Frame, Framer};
pub use greeting::{Hello, Ticket, Welcome};
pub use incoming::{Command, Incoming, WatchType};
pub use jute::Malformed;
pub use outgoing::write_event;
