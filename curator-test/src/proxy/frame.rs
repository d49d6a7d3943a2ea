use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::jute::Fields;

/// Which way a frame travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the side that connected: requests.
    ToServer,
    /// To the side that connected: replies and watch events.
    ToClient,
}

/// What a frame of ZooKeeper's client protocol is about. A reply has the `Op` of its request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "most variants are named for ZooKeeper's operations")]
pub enum Op {
    /// The handshake.
    Connect,
    /// Any of `create`, `create2`, `createContainer` and `createTTL`.
    Create,
    Delete,
    Exists,
    GetData,
    SetData,
    GetAcl,
    SetAcl,
    /// `getChildren` or `getChildren2`.
    GetChildren,
    Sync,
    /// A ping, or the `sync` of `/zookeeper` with which `curator-client` keeps a session alive.
    /// [`Frame::opcode`] tells them apart.
    Ping,
    Check,
    Multi,
    MultiRead,
    Reconfig,
    CheckWatches,
    RemoveWatches,
    AddWatch,
    /// `setWatches` or `setWatches2`.
    SetWatches,
    Auth,
    Sasl,
    GetEphemerals,
    GetAllChildrenNumber,
    WhoAmI,
    CloseSession,
    /// A notification from the server.
    WatchEvent,
    /// An unknown opcode, or a frame of another protocol.
    Other,
}

impl Op {
    fn of(opcode: i32) -> Self {
        match opcode {
            1 | 15 | 19 | 21 => Self::Create,
            2 => Self::Delete,
            3 => Self::Exists,
            4 => Self::GetData,
            5 => Self::SetData,
            6 => Self::GetAcl,
            7 => Self::SetAcl,
            8 | 12 => Self::GetChildren,
            9 => Self::Sync,
            11 => Self::Ping,
            13 => Self::Check,
            14 => Self::Multi,
            16 => Self::Reconfig,
            17 => Self::CheckWatches,
            18 => Self::RemoveWatches,
            22 => Self::MultiRead,
            100 => Self::Auth,
            101 | 105 => Self::SetWatches,
            102 => Self::Sasl,
            103 => Self::GetEphemerals,
            104 => Self::GetAllChildrenNumber,
            106 => Self::AddWatch,
            107 => Self::WhoAmI,
            -11 => Self::CloseSession,
            _ => Self::Other,
        }
    }
}

/// One message that a [`Proxy`](crate::Proxy) saw, as it arrived.
///
/// With a framing other than ZooKeeper's, only `direction`, `connection` and `body` are filled in.
#[derive(Clone)]
#[non_exhaustive]
pub struct Frame {
    /// Which way it went.
    pub direction: Direction,
    /// Which of the proxy's connections carried it, counted from 0.
    pub connection: usize,
    /// The operation.
    pub op: Op,
    /// The exact opcode of the request.
    pub opcode: Option<i32>,
    /// The number that ties a reply to its request.
    pub xid: Option<i32>,
    /// The paths in the request (several in a multi) or in the watch event.
    pub paths: Arc<[String]>,
    /// The error code of a reply; 0 is success.
    pub error: Option<i32>,
    /// The bytes after the length prefix.
    pub body: Bytes,
}

impl Frame {
    /// The first of [`paths`](Self::paths).
    pub fn path(&self) -> Option<&str> {
        self.paths.first().map(String::as_str)
    }

    pub(super) fn opaque(direction: Direction, connection: usize, body: Bytes) -> Self {
        let paths = Arc::default();
        Self {
            direction,
            connection,
            op: Op::Other,
            opcode: None,
            xid: None,
            paths,
            error: None,
            body,
        }
    }

    /// Decodes a request. If the body is cut short, the remaining fields stay empty.
    pub(super) fn decode_request(&mut self) {
        let mut fields = Fields(&self.body);
        (self.xid, self.opcode) = (fields.int(), fields.int());
        self.op = self.opcode.map_or(Op::Other, Op::of);
        self.paths = match self.op {
            Op::Multi | Op::MultiRead => std::iter::from_fn(|| multi_path(&mut fields)).collect(),
            Op::Ping | Op::Reconfig | Op::Auth | Op::Sasl | Op::SetWatches | Op::Other => return,
            _ => fields.string().into_iter().collect(),
        };
        if self.op == Op::Sync && self.path() == Some("/zookeeper") {
            (self.op, self.paths) = (Op::Ping, Arc::default());
        }
    }

    /// Fills in the header of a reply, or all of a watch event.
    pub(super) fn decode_reply(&mut self) {
        let mut fields = Fields(&self.body);
        (self.xid, _, self.error) = (fields.int(), fields.long(), fields.int());
        if self.xid == Some(-1) {
            self.op = Op::WatchEvent;
            let _kind_and_state = fields.take(8);
            self.paths = fields.string().into_iter().collect();
        }
    }
}

/// Reads one operation of a multi and returns its path.
fn multi_path(fields: &mut Fields) -> Option<String> {
    let opcode = fields.int()?;
    let _done_and_error = fields.take(5)?;
    let path = fields.string()?;
    let tail = match Op::of(opcode) {
        Op::Create => {
            fields.bytes()?;
            for _ in 0..fields.int()? {
                let _acl_entry = (fields.int()?, fields.bytes()?, fields.bytes()?);
            }
            if opcode == 21 { 12 } else { 4 } // Flags, and perhaps a TTL.
        }
        Op::SetData => fields.bytes().map(|_data| 4)?,
        Op::Delete | Op::Check => 4,
        _ => 1,
    };
    fields.take(tail).map(|_| path)
}

// The body is not printed, because it may hold passwords.
impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { direction, connection, op, paths, body, .. } = self;
        write!(f, "#{connection} {direction:?} {op:?} {paths:?}")?;
        for (name, value) in [("xid", self.xid), ("error", self.error)] {
            if let Some(value) = value {
                write!(f, " {name}={value}")?;
            }
        }
        write!(f, " ({} bytes)", body.len())
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;
    use crate::jute::put_bytes;

    #[test]
    fn a_multi_yields_every_path_and_a_truncated_one_the_first_few() {
        let ttl_create = [&[0, 0, 0, 1, 7][..], &[0, 0, 0, 1], &[0; 12], &[0; 12]].concat();
        let steps: [(i32, &str, &[u8]); 4] = [
            (13, "/a", &[0; 4]),
            (21, "/b", &ttl_create),
            (5, "/c", &[255; 8]),
            (2, "/d", &[0; 4]),
        ];
        let mut body = vec![0, 0, 0, 1, 0, 0, 0, 14];
        for (opcode, path, rest) in steps {
            body.put_i32(opcode);
            body.put_slice(&[0, 255, 255, 255, 255]);
            put_bytes(&mut body, path.as_bytes());
            body.put_slice(rest);
        }
        body.put_slice(&[255, 255, 255, 255, 1, 255, 255, 255, 255]);

        let paths = |length: usize| {
            let mut frame = Frame::opaque(Direction::ToServer, 0, body[..length].to_vec().into());
            frame.decode_request();
            frame.paths.concat()
        };
        assert_eq!(paths(body.len()), "/a/b/c/d");
        assert!((0..body.len()).all(|length| "/a/b/c/d".starts_with(&paths(length))));
    }
}
