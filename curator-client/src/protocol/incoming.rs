//! Requests as a server reads them, from this client or from Java's.

use std::time::Duration;

use bytes::Bytes;

use super::decode::next_part;
use super::encode::{SetWatches, opcode};
use super::jute::{Decode, Malformed, take};
use crate::request::Request;
use crate::{Auth, CreateMode, NewNode, Op, ReadOp, Reconfig, WatchMode, ZPath};

/// A message from a client, after its greeting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incoming {
    /// The number that the reply repeats.
    pub xid: i32,
    /// What the client wants.
    pub command: Command,
    /// Kept because creating and listing each have two opcodes, whose replies differ.
    pub(super) opcode: i32,
}

/// What a client wants. Every variant but `Request` is answered with
/// [`Response::Done`](crate::driver::Response::Done).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// An operation. A quorum sync arrives as a multi. Checking and removing watches have variants of
    /// their own.
    Request(Request),
    /// Asks whether the connection has such a watch on the path.
    CheckWatches(ZPath, WatchType),
    /// Removes the connection's watches of that type from the path.
    RemoveWatches(ZPath, WatchType),
    /// Restores watches after a reconnect.
    SetWatches(SetWatches),
    /// Keeps the session alive.
    Ping,
    /// Ends the session. The server closes the connection after its reply.
    CloseSession,
    /// Another opcode. A server answers [`Unsupported`](crate::ErrorKind::Unsupported), and closes
    /// the connection.
    Unknown(i32),
}

/// Which watches a client checks or removes.
#[doc(alias = "WatcherType")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatchType {
    /// One-shot watches on the list of children.
    Children,
    /// One-shot watches on the data or the existence.
    Data,
    /// Persistent watches of this mode.
    Persistent(WatchMode),
    /// All of them.
    Any,
}

impl Incoming {
    /// Reads a message. Null buffers and lists count as empty.
    ///
    /// # Errors
    /// If it is cut short, or holds what clients refuse to send, such as an invalid path.
    pub fn read(mut body: Bytes) -> Result<Self, Malformed> {
        let body = &mut body;
        let (xid, opcode) = (take(body)?, take(body)?);
        let command = match opcode {
            opcode::CHECK_WATCHES => Command::CheckWatches(take(body)?, take(body)?),
            opcode::REMOVE_WATCHES => Command::RemoveWatches(take(body)?, take(body)?),
            opcode::SET_ONE_SHOT_WATCHES => Command::SetWatches(set_watches(3, body)?),
            opcode::SET_WATCHES => Command::SetWatches(set_watches(5, body)?),
            opcode::PING => Command::Ping,
            opcode::CLOSE_SESSION => Command::CloseSession,
            _ => request(opcode, body)?.map_or(Command::Unknown(opcode), Command::Request),
        };
        Ok(Self { xid, command, opcode })
    }
}

fn request(opcode: i32, body: &mut Bytes) -> Result<Option<Request>, Malformed> {
    use opcode::*;
    Ok(Some(match opcode {
        CREATE | CREATE_WITH_STAT | CREATE_CONTAINER | CREATE_TTL => {
            Request::Create(new_node(opcode, body)?)
        }
        DELETE => Request::Delete { path: take(body)?, version: take(body)? },
        EXISTS => Request::Exists { path: take(body)?, watch: take(body)? },
        GET_DATA => Request::Get { path: take(body)?, watch: take(body)? },
        SET_DATA => Request::Set { path: take(body)?, data: take(body)?, version: take(body)? },
        GET_CHILDREN | GET_CHILDREN_WITH_STAT => {
            Request::Children { path: take(body)?, watch: take(body)? }
        }
        GET_ACL => Request::GetAcl { path: take(body)? },
        SET_ACL => Request::SetAcl { path: take(body)?, acl: take(body)?, version: take(body)? },
        SYNC => Request::Sync { path: take(body)? },
        MULTI => Request::Multi(parts(body, write_op)?),
        MULTI_READ => Request::MultiRead(parts(body, read_op)?),
        ADD_WATCH => Request::AddWatch { path: take(body)?, mode: take(body)? },
        GET_EPHEMERALS => Request::Ephemerals { prefix: take(body)? },
        COUNT_DESCENDANTS => Request::CountDescendants { path: take(body)? },
        RECONFIG => {
            let change = take(body)?;
            Request::Reconfig { change, from: Some(take(body)?).filter(|&from| from != -1) }
        }
        AUTH => {
            let (_type, scheme, secret): (i32, String, Bytes) =
                (take(body)?, take(body)?, take(body)?);
            Request::AddAuth(Auth::new(scheme, secret))
        }
        WHO_AM_I => Request::WhoAmI,
        _ => return Ok(None),
    }))
}

fn new_node(opcode: i32, body: &mut Bytes) -> Result<NewNode, Malformed> {
    let (path, data, acl): (String, _, _) = (take(body)?, take(body)?, take(body)?);
    let ttl = |body| Ok(Duration::from_millis(take::<i64>(body)?.cast_unsigned()));
    let mode = match (take::<i32>(body)?, opcode == opcode::CREATE_TTL) {
        (0, false) => CreateMode::Persistent,
        (1, false) => CreateMode::Ephemeral,
        (2, false) => CreateMode::PersistentSequential,
        (3, false) => CreateMode::EphemeralSequential,
        (4, false) => CreateMode::Container,
        (5, true) => CreateMode::PersistentWithTtl(ttl(body)?),
        (6, true) => CreateMode::PersistentSequentialWithTtl(ttl(body)?),
        _ => return Err(Malformed("a create has an unknown mode")),
    };
    let mut node = NewNode::new(&path, mode).map_err(|_| Malformed("a path or TTL is invalid"))?;
    (node.data, node.acl) = (data, acl);
    Ok(node)
}

fn parts<T>(
    body: &mut Bytes,
    read: fn(i32, &mut Bytes) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let mut parts = Vec::new();
    while let Some(opcode) = next_part(body)? {
        parts.push(read(opcode, body)?);
    }
    Ok(parts)
}

const MISPLACED: Malformed = Malformed("a multi holds an operation that it cannot hold");

fn write_op(opcode: i32, body: &mut Bytes) -> Result<Op, Malformed> {
    use opcode::*;
    Ok(match opcode {
        CREATE | CREATE_WITH_STAT | CREATE_CONTAINER | CREATE_TTL => {
            Op::Create(new_node(opcode, body)?)
        }
        SET_DATA => Op::Set(take(body)?, take(body)?, take(body)?),
        DELETE => Op::Delete(take(body)?, take(body)?),
        CHECK => Op::Check(take(body)?, take(body)?),
        _ => return Err(MISPLACED),
    })
}

fn read_op(opcode: i32, body: &mut Bytes) -> Result<ReadOp, Malformed> {
    // The format has a flag for a watch, but no client sets it in a multi-read.
    let (path, _watch): (_, bool) = (take(body)?, take(body)?);
    match opcode {
        opcode::GET_DATA => Ok(ReadOp::Get(path)),
        opcode::GET_CHILDREN => Ok(ReadOp::Children(path)),
        _ => Err(MISPLACED),
    }
}

fn set_watches(lists: usize, body: &mut Bytes) -> Result<SetWatches, Malformed> {
    let mut watches = SetWatches { since: take(body)?, ..SetWatches::default() };
    for paths in &mut watches.paths[..lists] {
        *paths = take(body)?;
    }
    Ok(watches)
}

impl Decode for WatchMode {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        match take::<i32>(input)? {
            0 => Ok(Self::Node),
            1 => Ok(Self::Recursive),
            _ => Err(Malformed("a watch has an unknown mode")),
        }
    }
}

impl Decode for WatchType {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        match take::<i32>(input)? {
            1 => Ok(Self::Children),
            2 => Ok(Self::Data),
            3 => Ok(Self::Any),
            4 => Ok(Self::Persistent(WatchMode::Node)),
            5 => Ok(Self::Persistent(WatchMode::Recursive)),
            _ => Err(Malformed("a watch has an unknown type")),
        }
    }
}

impl Decode for Reconfig {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        let mut list = || -> Result<Vec<String>, Malformed> {
            let text: String = take(input)?;
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            Ok(items.map(str::to_owned).collect())
        };
        let (joining, leaving, members) = (list()?, list()?, list()?);
        if !members.is_empty() {
            return Ok(Self::Members(members));
        }
        let leaving = leaving.iter().map(|id| id.parse()).collect::<Result<_, _>>();
        let leaving = leaving.map_err(|_| Malformed("a server's id is not a number"))?;
        Ok(Self::Incremental { joining, leaving })
    }
}
