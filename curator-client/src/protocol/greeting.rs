//! The first message of a connection, and its answer.

use std::fmt;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use super::frame::write_frame;
use super::jute::{Encode, Malformed, Sink, take};
use crate::{SessionId, Zxid};

const PROTOCOL_VERSION: i32 = 0;

/// The id and password that resume a session.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    /// The session's id.
    pub id: SessionId,
    /// Its password, which `Debug` leaves out.
    pub password: Bytes,
}

impl Ticket {
    /// The id and password that are sent when there is no session.
    fn none() -> Self {
        Self { id: SessionId(0), password: Bytes::from_static(&[0; 16]) }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("id", &self.id).finish_non_exhaustive()
    }
}

/// The first message of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The session to resume; `None` asks for a new one.
    pub resume: Option<Ticket>,
    /// The newest change that the client has seen. A server that lacks it closes the connection.
    pub last_zxid: Zxid,
    /// The session timeout that the client asks for.
    pub timeout: Duration,
    /// Whether a server without a quorum will do.
    pub allow_read_only: bool,
}

impl Hello {
    /// Reads the message.
    ///
    /// # Errors
    /// If `body` is not a greeting.
    pub fn read(mut body: Bytes) -> Result<Self, Malformed> {
        let input = &mut body;
        check_version(input)?;
        let (last_zxid, Welcome { ticket, timeout, read_only }) = (take(input)?, terms(input)?);
        let resume = Some(ticket).filter(|ticket| ticket.id.0 != 0);
        Ok(Self { resume, last_zxid, timeout, allow_read_only: read_only })
    }

    /// Appends the message to `out`.
    pub fn write(&self, out: &mut BytesMut) {
        write_frame(out, |out| self.encode(out));
    }
}

impl Encode for Hello {
    fn encode(&self, out: &mut impl Sink) {
        let ticket = self.resume.clone().unwrap_or_else(Ticket::none);
        out.put(&PROTOCOL_VERSION).put(&self.last_zxid.0);
        Welcome { ticket, timeout: self.timeout, read_only: self.allow_read_only }.put_terms(out);
    }
}

/// The answer to a [`Hello`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The session.
    pub ticket: Ticket,
    /// The timeout that the server grants; zero if the session to resume has expired.
    pub timeout: Duration,
    /// Whether the server has no quorum.
    pub read_only: bool,
}

impl Welcome {
    /// The answer for a session that has expired, or a password that is wrong.
    pub fn expired() -> Self {
        Self { ticket: Ticket::none(), timeout: Duration::ZERO, read_only: false }
    }

    /// Reads the message.
    ///
    /// # Errors
    /// If `body` is not the answer to a greeting.
    pub fn read(mut body: Bytes) -> Result<Self, Malformed> {
        check_version(&mut body)?;
        terms(&mut body)
    }

    /// Appends the message to `out`.
    pub fn write(&self, out: &mut BytesMut) {
        write_frame(out, |out| self.put_terms(out.put(&PROTOCOL_VERSION)));
    }

    /// Writes the fields that end both a [`Hello`] and a [`Welcome`].
    fn put_terms(&self, out: &mut impl Sink) {
        out.put(&i32::try_from(self.timeout.as_millis()).unwrap_or(i32::MAX));
        out.put(&self.ticket.id.0).put(&self.ticket.password).put(&self.read_only);
    }
}

fn terms(input: &mut Bytes) -> Result<Welcome, Malformed> {
    let timeout = Duration::from_millis(take::<i32>(input)?.try_into().unwrap_or(0));
    let ticket = Ticket { id: SessionId(take(input)?), password: take(input)? };
    // Clients and servers that predate the read-only mode leave out the last field.
    Ok(Welcome { ticket, timeout, read_only: !input.is_empty() && take(input)? })
}

fn check_version(input: &mut Bytes) -> Result<(), Malformed> {
    match take(input)? {
        PROTOCOL_VERSION => Ok(()),
        _ => Err(Malformed("its greeting is not ZooKeeper's")),
    }
}
