//! Replies and events as a server writes them.

use bytes::BytesMut;

use super::encode::{end_of_parts, opcode, xid};
use super::frame::write_frame;
use super::incoming::{Command, Incoming};
use super::jute::Sink;
use crate::request::{Request, Response};
use crate::{Error, ErrorKind, EventKind, OpResult, ReadResult, Result, WatchEvent, Zxid};

const OK: i32 = 0;
const SYSTEM_ERROR: i32 = -1;
/// The result code of the operations that follow the failed one in a multi.
const NOT_ATTEMPTED: i32 = -2;
const NO_NODE: i32 = -101;

impl Incoming {
    /// Appends the reply to this message to `out`. `zxid` is the server's newest change.
    ///
    /// `result` must be the [`Response`] that the request names, or an error. For a multi, an error
    /// [names the operation](Error::with_operation) that failed. A create within a multi is
    /// answered with its path and no metadata, which clients accept for every kind of create.
    ///
    /// # Panics
    /// If the reply takes 2 GiB or more.
    pub fn write_reply(&self, zxid: Zxid, result: &Result<Response>, out: &mut BytesMut) {
        write_frame(out, |out| {
            out.put(&self.xid).put(&zxid.0);
            match (result, &self.command) {
                (Ok(Response::Exists(None)), _) => _ = out.put(&NO_NODE),
                (Ok(response), _) => self.put_response(response, out.put(&OK)),
                (Err(error), Command::Request(Request::Multi(ops)))
                    if let Some(culprit) = error.operation() =>
                {
                    put_failed_multi(ops.len(), culprit, error, out.put(&OK));
                }
                (Err(error), _) => _ = out.put(&code(error)),
            }
        });
    }

    fn put_response(&self, response: &Response, out: &mut BytesMut) {
        match response {
            Response::Done | Response::Exists(None) => match &self.command {
                Command::Request(Request::Sync { path }) => out.put(path),
                Command::Request(Request::AddWatch { .. }) => out.put(&OK),
                _ => out,
            },
            Response::Created(created) if self.opcode == opcode::CREATE => out.put(&created.path),
            Response::Created(created) => out.put(&created.path).put(&created.stat),
            Response::Exists(Some(stat)) | Response::Stat(stat) => out.put(stat),
            Response::Node(node) => out.put(node),
            Response::Children(list) if self.opcode == opcode::GET_CHILDREN => out.put(&list.names),
            Response::Children(list) => out.put(&list.names).put(&list.stat),
            Response::Acl(acl, stat) => out.put(acl).put(stat),
            Response::Multi(results) => put_multi(results, out),
            Response::MultiRead(results) => put_multi_read(results, out),
            Response::Paths(paths) => out.put(paths),
            Response::Count(count) => out.put(count),
            Response::Identities(identities) => out.put(identities),
        };
    }
}

/// Appends a watch event to `out`.
pub fn write_event(event: &WatchEvent, out: &mut BytesMut) {
    const CONNECTED: i32 = 3;
    let kind: i32 = match event.kind {
        EventKind::Created => 1,
        EventKind::Deleted => 2,
        EventKind::DataChanged => 3,
        EventKind::ChildrenChanged => 4,
    };
    write_frame(out, |out| {
        out.put(&xid::EVENT).put(&event.zxid.map_or(-1, |zxid| zxid.0)).put(&OK);
        out.put(&kind).put(&CONNECTED).put(&event.path);
    });
}

fn success(out: &mut BytesMut, opcode: i32) -> &mut BytesMut {
    out.put(&opcode).put(&false).put(&OK)
}

fn failure(out: &mut BytesMut, code: i32) -> &mut BytesMut {
    out.put(&opcode::ERROR).put(&false).put(&code).put(&code)
}

fn put_multi<'a>(results: &[OpResult], out: &'a mut BytesMut) -> &'a mut BytesMut {
    for result in results {
        match result {
            OpResult::Created(path) => success(out, opcode::CREATE).put(path),
            OpResult::Set(stat) => success(out, opcode::SET_DATA).put(stat),
            OpResult::Deleted => success(out, opcode::DELETE),
            OpResult::Checked => success(out, opcode::CHECK),
        };
    }
    end_of_parts(out)
}

fn put_failed_multi(count: usize, culprit: usize, error: &Error, out: &mut BytesMut) {
    for index in 0..count {
        match index.cmp(&culprit) {
            std::cmp::Ordering::Less => failure(out, OK),
            std::cmp::Ordering::Equal => failure(out, code(error)),
            std::cmp::Ordering::Greater => failure(out, NOT_ATTEMPTED),
        };
    }
    end_of_parts(out);
}

fn put_multi_read<'a>(results: &[Result<ReadResult>], out: &'a mut BytesMut) -> &'a mut BytesMut {
    for result in results {
        match result {
            Ok(ReadResult::Node(node)) => success(out, opcode::GET_DATA).put(node),
            Ok(ReadResult::Children(names)) => success(out, opcode::GET_CHILDREN).put(names),
            Err(error) => failure(out, code(error)),
        };
    }
    end_of_parts(out)
}

/// The code that [`Error::from_code`] reads as the kind of `error`.
fn code(error: &Error) -> i32 {
    match error.kind() {
        ErrorKind::ConnectionLoss => -4,
        ErrorKind::Unsupported => -6,
        ErrorKind::InvalidArgument | ErrorKind::InvalidPath => -8,
        ErrorKind::NewConfigNoQuorum => -13,
        ErrorKind::ReconfigInProgress => -14,
        ErrorKind::NoNode => NO_NODE,
        ErrorKind::NoAuth => -102,
        ErrorKind::BadVersion => -103,
        ErrorKind::NoChildrenForEphemerals => -108,
        ErrorKind::NodeExists => -110,
        ErrorKind::NotEmpty => -111,
        ErrorKind::SessionLost => -112,
        ErrorKind::InvalidAcl => -114,
        ErrorKind::Authentication => -115,
        ErrorKind::ReadOnly => -119,
        ErrorKind::NoWatch => -121,
        ErrorKind::ReconfigDisabled => -123,
        ErrorKind::QuotaExceeded => -125,
        ErrorKind::Overloaded => -127,
        ErrorKind::Server(code) if code != OK => code,
        _ => SYSTEM_ERROR,
    }
}
