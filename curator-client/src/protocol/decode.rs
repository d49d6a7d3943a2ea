//! What the server sends. All of it is untrusted input.

use bytes::Bytes;

use super::encode::{opcode, xid};
use super::jute::{Decode, Malformed, take};
use crate::request::{Request, Response};
use crate::{
    Children, Created, Error, ErrorKind, EventKind, Op, OpResult, ReadOp, ReadResult, Result, Stat,
    WatchEvent, Zxid,
};

const MISMATCH: Malformed = Malformed("a multi's results do not match its operations");

/// What a server sends after the greeting.
#[derive(Clone, Debug)]
pub enum Message {
    /// The answer to a request.
    Reply {
        /// The xid of the request.
        xid: i32,
        /// The newest change that the server had applied.
        zxid: Zxid,
        /// What the server says.
        result: Result<Response>,
    },
    /// A watch has fired; `None` if the event is about no node.
    Event(Option<WatchEvent>),
}

impl Message {
    /// Reads an event, or the reply to `request`. The request is needed because a reply does not
    /// say what type it has.
    ///
    /// # Errors
    /// If `body` is neither.
    pub fn read(mut body: Bytes, request: &Request) -> Result<Self, Malformed> {
        let header @ Header { xid, zxid, code } = take(&mut body)?;
        Ok(match xid {
            xid::EVENT => Self::Event(event(header, &mut body)?),
            _ => Self::Reply { xid, zxid, result: response(request, code, &mut body)? },
        })
    }
}

/// The start of every message after the greeting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) xid: i32,
    pub(crate) zxid: Zxid,
    pub(crate) code: i32,
}

impl Decode for Header {
    fn decode(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(Self { xid: take(input)?, zxid: take(input)?, code: take(input)? })
    }
}

/// Reads a watch event. It gives `None` for an event that is not about a node.
pub(crate) fn event(header: Header, body: &mut Bytes) -> Result<Option<WatchEvent>, Malformed> {
    let kind = match take::<i32>(body)? {
        1 => EventKind::Created,
        2 => EventKind::Deleted,
        3 => EventKind::DataChanged,
        4 => EventKind::ChildrenChanged,
        _ => return Ok(None),
    };
    let _connection_state: i32 = take(body)?;
    let zxid = Some(header.zxid).filter(|zxid| zxid.0 > 0);
    Ok(Some(WatchEvent { kind, path: take(body)?, zxid }))
}

/// Reads the reply to `request`, whose header had the error `code`.
pub(crate) fn response(
    request: &Request,
    code: i32,
    body: &mut Bytes,
) -> Result<Result<Response>, Malformed> {
    if code != 0 {
        let error = Error::from_code(code);
        let is_answer =
            error.kind() == ErrorKind::NoNode && matches!(request, Request::Exists { .. });
        return Ok(if is_answer { Ok(Response::Exists(None)) } else { Err(error) });
    }
    Ok(Ok(match request {
        Request::Create(_) => Response::Created(Created { path: take(body)?, stat: take(body)? }),
        Request::Exists { .. } => Response::Exists(Some(take(body)?)),
        Request::Get { .. } | Request::Reconfig { .. } => Response::Node(take(body)?),
        Request::Set { .. } | Request::SetAcl { .. } => Response::Stat(take(body)?),
        Request::Children { .. } => {
            Response::Children(Children { names: take(body)?, stat: take(body)? })
        }
        Request::GetAcl { .. } => Response::Acl(take(body)?, take(body)?),
        Request::Barrier => match multi(1, body)? {
            Err(error) if error.kind() != ErrorKind::NoAuth => {
                return Ok(Err(error.with_operation(None)));
            }
            Ok(_) | Err(_) => Response::Done,
        },
        Request::Multi(ops) => match multi(ops.len(), body)? {
            Ok(results) if ops.iter().zip(&results).all(fits) => Response::Multi(results),
            Ok(_) => return Err(MISMATCH),
            Err(error) => return Ok(Err(error)),
        },
        Request::MultiRead(reads) => Response::MultiRead(
            reads.iter().map(|read| read_result(read, body)).collect::<Result<_, _>>()?,
        ),
        Request::Ephemerals { .. } => Response::Paths(take(body)?),
        Request::CountDescendants { .. } => Response::Count(take(body)?),
        Request::WhoAmI => Response::Identities(take(body)?),
        Request::Delete { .. }
        | Request::Sync { .. }
        | Request::AddWatch { .. }
        | Request::CheckWatches { .. }
        | Request::RemoveWatches { .. }
        | Request::AddAuth(_) => Response::Done,
    }))
}

/// Reads the opcode of the next operation or result of a multi; `None` at their end.
pub(super) fn next_part(body: &mut Bytes) -> Result<Option<i32>, Malformed> {
    let (opcode, is_end, _code): (i32, bool, i32) = (take(body)?, take(body)?, take(body)?);
    Ok((!is_end).then_some(opcode))
}

fn part(body: &mut Bytes) -> Result<i32, Malformed> {
    next_part(body)?.ok_or(MISMATCH)
}

fn multi(count: usize, body: &mut Bytes) -> Result<Result<Vec<OpResult>>, Malformed> {
    let mut results = Vec::with_capacity(count);
    for index in 0..count {
        results.push(match part(body)? {
            opcode::CREATE => OpResult::Created(take(body)?),
            opcode::CREATE_WITH_STAT | opcode::CREATE_CONTAINER | opcode::CREATE_TTL => {
                let (path, _): (_, Stat) = (take(body)?, take(body)?);
                OpResult::Created(path)
            }
            opcode::SET_DATA => OpResult::Set(take(body)?),
            opcode::DELETE => OpResult::Deleted,
            opcode::CHECK => OpResult::Checked,
            // In a failed multi every result is an error. Those before the operation that failed
            // have the code 0.
            opcode::ERROR => match take(body)? {
                0 => continue,
                code => return Ok(Err(Error::from_code(code).with_operation(Some(index)))),
            },
            _ => return Err(MISMATCH),
        });
    }
    if results.len() == count { Ok(Ok(results)) } else { Err(MISMATCH) }
}

fn fits(pair: (&Op, &OpResult)) -> bool {
    matches!(
        pair,
        (Op::Create(_), OpResult::Created(_))
            | (Op::Set(..), OpResult::Set(_))
            | (Op::Delete(..), OpResult::Deleted)
            | (Op::Check(..), OpResult::Checked)
    )
}

fn read_result(read: &ReadOp, body: &mut Bytes) -> Result<Result<ReadResult>, Malformed> {
    Ok(match (read, part(body)?) {
        (ReadOp::Get(_), opcode::GET_DATA) => Ok(ReadResult::Node(take(body)?)),
        (ReadOp::Children(_), opcode::GET_CHILDREN) => Ok(ReadResult::Children(take(body)?)),
        (_, opcode::ERROR) => Err(Error::from_code(take(body)?)),
        _ => return Err(MISMATCH),
    })
}
