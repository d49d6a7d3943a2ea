//! What the client sends. The numbers and the order of fields are fixed by the servers.

use bytes::BytesMut;

use super::frame::write_frame;
use super::jute::{Encode, Sink};
use crate::request::Request;
use crate::{CreateMode, NewNode, Op, ReadOp, Reconfig, Version, WatchMode, ZPath, Zxid};

pub(crate) mod opcode {
    pub(crate) const ERROR: i32 = -1;
    pub(crate) const CLOSE_SESSION: i32 = -11;
    pub(crate) const CREATE: i32 = 1;
    pub(crate) const DELETE: i32 = 2;
    pub(crate) const EXISTS: i32 = 3;
    pub(crate) const GET_DATA: i32 = 4;
    pub(crate) const SET_DATA: i32 = 5;
    pub(crate) const GET_ACL: i32 = 6;
    pub(crate) const SET_ACL: i32 = 7;
    pub(crate) const GET_CHILDREN: i32 = 8;
    pub(crate) const SYNC: i32 = 9;
    pub(crate) const PING: i32 = 11;
    pub(crate) const GET_CHILDREN_WITH_STAT: i32 = 12;
    pub(crate) const CHECK: i32 = 13;
    pub(crate) const MULTI: i32 = 14;
    pub(crate) const CREATE_WITH_STAT: i32 = 15;
    pub(crate) const RECONFIG: i32 = 16;
    pub(crate) const CHECK_WATCHES: i32 = 17;
    pub(crate) const REMOVE_WATCHES: i32 = 18;
    pub(crate) const CREATE_CONTAINER: i32 = 19;
    pub(crate) const CREATE_TTL: i32 = 21;
    pub(crate) const MULTI_READ: i32 = 22;
    pub(crate) const AUTH: i32 = 100;
    pub(crate) const SET_ONE_SHOT_WATCHES: i32 = 101;
    pub(crate) const GET_EPHEMERALS: i32 = 103;
    pub(crate) const COUNT_DESCENDANTS: i32 = 104;
    pub(crate) const SET_WATCHES: i32 = 105;
    pub(crate) const ADD_WATCH: i32 = 106;
    pub(crate) const WHO_AM_I: i32 = 107;
}

/// An *xid* is the number that matches a reply with its request. These fixed ones mark messages
/// that are not answered in the order of the other requests.
pub(crate) mod xid {
    pub(crate) const EVENT: i32 = -1;
    pub(crate) const PING: i32 = -2;
    pub(crate) const AUTH: i32 = -4;
}

/// The one type of watch that every server from 3.5 on can check and remove correctly.
const ANY_WATCH: i32 = 3;

/// The size of a request as the server counts it against `jute.maxbuffer`.
pub(crate) fn request_size(request: &Request) -> usize {
    let mut xid_and_request = size_of::<i32>();
    *xid_and_request.put(request)
}

/// Appends `request` to `out`. Its reply will carry `xid`.
///
/// # Panics
/// If it takes 2 GiB or more.
pub fn write_request(xid: i32, request: &Request, out: &mut BytesMut) {
    write_frame(out, |out| _ = out.put(&xid).put(request));
}

/// The opcode and the body; the xid goes before them.
impl Encode for Request {
    fn encode(&self, out: &mut impl Sink) {
        use opcode::*;
        match self {
            Self::Create(node) => out.put(&create_opcode(node, CREATE_WITH_STAT)).put(node),
            Self::Delete { path, version } => out.put(&DELETE).put(path).put(version),
            Self::Exists { path, watch } => out.put(&EXISTS).put(path).put(watch),
            Self::Get { path, watch } => out.put(&GET_DATA).put(path).put(watch),
            Self::Set { path, data, version } => {
                out.put(&SET_DATA).put(path).put(data).put(version)
            }
            Self::Children { path, watch } => out.put(&GET_CHILDREN_WITH_STAT).put(path).put(watch),
            Self::GetAcl { path } => out.put(&GET_ACL).put(path),
            Self::SetAcl { path, acl, version } => {
                out.put(&SET_ACL).put(path).put(acl).put(version)
            }
            Self::Sync { path } => out.put(&SYNC).put(path),
            // The leader checks the session once for each operation, so an empty multi would prove
            // nothing. The multi is committed even if the root's ACL makes the check fail.
            Self::Barrier => out.put(&MULTI).put(&Multi(&[Op::Check(ZPath::root(), Version::Any)])),
            Self::Multi(ops) => out.put(&MULTI).put(&Multi(ops)),
            Self::MultiRead(reads) => out.put(&MULTI_READ).put(&Multi(reads)),
            Self::AddWatch { path, mode } => {
                out.put(&ADD_WATCH).put(path).put(&i32::from(*mode == WatchMode::Recursive))
            }
            Self::CheckWatches { path } => out.put(&CHECK_WATCHES).put(path).put(&ANY_WATCH),
            Self::RemoveWatches { path } => out.put(&REMOVE_WATCHES).put(path).put(&ANY_WATCH),
            Self::Ephemerals { prefix } => out.put(&GET_EPHEMERALS).put(prefix),
            Self::CountDescendants { path } => out.put(&COUNT_DESCENDANTS).put(path),
            Self::Reconfig { change, from } => {
                out.put(&RECONFIG).put(change).put(&from.unwrap_or(-1))
            }
            Self::AddAuth(auth) => out.put(&AUTH).put(&0i32).put(auth.scheme()).put(auth.secret()),
            Self::WhoAmI => out.put(&WHO_AM_I),
        };
    }
}

fn create_opcode(node: &NewNode, plain: i32) -> i32 {
    match node.mode() {
        CreateMode::Container => opcode::CREATE_CONTAINER,
        mode if mode.ttl().is_some() => opcode::CREATE_TTL,
        _ => plain,
    }
}

impl Encode for NewNode {
    fn encode(&self, out: &mut impl Sink) {
        let flags: i32 = match self.mode() {
            CreateMode::Persistent => 0,
            CreateMode::Ephemeral => 1,
            CreateMode::PersistentSequential => 2,
            CreateMode::EphemeralSequential => 3,
            CreateMode::Container => 4,
            CreateMode::PersistentWithTtl(_) => 5,
            CreateMode::PersistentSequentialWithTtl(_) => 6,
        };
        out.put(&*self.path_text()).put(&self.data).put(&self.acl).put(&flags);
        if let Some(ttl) = self.mode().ttl() {
            out.put(&i64::try_from(ttl.as_millis()).expect("a new node's TTL fits 40 bits"));
        }
    }
}

/// The operations of a multi. Each starts with a header (opcode, done, error), and a header with
/// `done` set ends the list.
struct Multi<'a, T>(&'a [T]);

impl<T: Encode> Encode for Multi<'_, T> {
    fn encode(&self, out: &mut impl Sink) {
        self.0.iter().for_each(|op| op.encode(out));
        end_of_parts(out);
    }
}

pub(super) fn end_of_parts<S: Sink>(out: &mut S) -> &mut S {
    out.put(&-1i32).put(&true).put(&-1i32)
}

fn part<S: Sink>(out: &mut S, opcode: i32) -> &mut S {
    out.put(&opcode).put(&false).put(&-1i32)
}

impl Encode for Op {
    fn encode(&self, out: &mut impl Sink) {
        use opcode::*;
        match self {
            Self::Create(node) => part(out, create_opcode(node, CREATE)).put(node),
            Self::Set(path, data, version) => part(out, SET_DATA).put(path).put(data).put(version),
            Self::Delete(path, version) => part(out, DELETE).put(path).put(version),
            Self::Check(path, version) => part(out, CHECK).put(path).put(version),
        };
    }
}

impl Encode for ReadOp {
    fn encode(&self, out: &mut impl Sink) {
        let opcode = match self {
            Self::Get(_) => opcode::GET_DATA,
            Self::Children(_) => opcode::GET_CHILDREN,
        };
        part(out, opcode).put(self.path()).put(&false);
    }
}

/// Three comma-separated lists: joining, leaving and all members. An unused one is null.
impl Encode for Reconfig {
    fn encode(&self, out: &mut impl Sink) {
        let lists = match self {
            Self::Incremental { joining, leaving } => {
                let leaving: Vec<_> = leaving.iter().map(u64::to_string).collect();
                [joining.join(","), leaving.join(","), String::new()]
            }
            Self::Members(members) => [String::new(), String::new(), members.join(",")],
        };
        for list in lists {
            if list.is_empty() {
                out.put(&-1i32)
            } else {
                out.put(list.as_str())
            };
        }
    }
}

/// Sets watches again on a new connection. One-shot ones fire if their node changed after `since`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SetWatches {
    /// The newest change that the client knows of.
    pub since: Zxid,
    /// Data, exists, children, persistent and recursive watches. The server goes in this order.
    pub paths: [Vec<ZPath>; 5],
}

impl SetWatches {
    pub(crate) fn has_persistent(&self) -> bool {
        self.paths[3..].iter().any(|paths| !paths.is_empty())
    }
}

impl Encode for SetWatches {
    fn encode(&self, out: &mut impl Sink) {
        // ZooKeeper 3.5 knows only the form without persistent watches.
        let (opcode, lists) = match self.has_persistent() {
            true => (opcode::SET_WATCHES, &self.paths[..]),
            false => (opcode::SET_ONE_SHOT_WATCHES, &self.paths[..3]),
        };
        out.put(&opcode).put(&self.since.0);
        lists.iter().for_each(|paths| paths.encode(out));
    }
}
