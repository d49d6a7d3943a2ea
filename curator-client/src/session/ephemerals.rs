//! Limits the total length of the paths of a session's ephemeral nodes.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashSet;

use super::record;
use crate::clock::Moment;
use crate::request::{Request, Response};
use crate::{Error, ErrorKind, NewNode, Op, OpResult, Outcome, Result, ZPath};

/// For this long, the server's list of our nodes is recent enough to refuse a create without asking
/// again.
const COUNT_LIFETIME: Duration = Duration::from_secs(1);

/// An upper bound on the size of the log record that the servers will write when the session ends.
///
/// That record lists the path of every ephemeral node of the session. If it is larger than
/// [`record::limit`], the servers cannot read it back. So each create must be
/// [admitted](Self::admit) just before it is sent, and is [settled](Self::settle) when it ends. Its
/// path is counted in one of three places:
///
/// - `in_flight` until the reply,
/// - `known` after a success, until we delete the node,
/// - `in_doubt` if the reply was lost.
///
/// We are not told when others delete our nodes, so the bound can be too high. So before we refuse
/// a create, we ask the server to list our nodes, and its list replaces `known`.
#[derive(Debug, Default)]
pub(super) struct Ephemerals {
    in_flight: usize,
    known: HashSet<ZPath>,
    known_bytes: usize,
    /// For each create whose reply was lost: when that was, and how many bytes its paths take.
    /// These count towards the limit, which bounds the length of this queue.
    in_doubt: VecDeque<(Moment, usize)>,
    in_doubt_bytes: usize,
    count: Count,
}

/// Whether the server has been asked to list the session's ephemeral nodes.
#[derive(Debug, Default)]
enum Count {
    #[default]
    None,
    Asked,
    Answered {
        at: Moment,
        admitted_since: usize,
    },
}

/// What to do with the next request.
#[derive(Debug)]
pub(super) enum Admission {
    Send,
    /// Send a request for the session's ephemeral nodes, and then ask again.
    CountFirst,
    /// The list has been asked for. Ask again when it has arrived.
    AwaitCount,
    Refuse(Error),
}

/// How many bytes a path takes in the record.
fn listed(path_bytes: usize) -> usize {
    size_of::<i32>() + path_bytes
}

fn ephemeral_nodes(request: &Request) -> impl Iterator<Item = (Option<usize>, &NewNode)> {
    record::new_nodes(request).filter(|(_, node)| node.mode().is_ephemeral())
}

fn bytes_of(request: &Request) -> usize {
    ephemeral_nodes(request).map(|(_, node)| listed(record::path_bytes(node))).sum()
}

impl Ephemerals {
    /// After [`Admission::Send`] the request must be settled, whether or not it is sent.
    pub(super) fn admit(&mut self, request: &Request, limit: usize) -> Admission {
        let Some((operation, _)) = ephemeral_nodes(request).next() else { return Admission::Send };
        let bytes = bytes_of(request);
        let size = self.in_flight + self.known_bytes + self.in_doubt_bytes + bytes;
        if size <= limit {
            self.in_flight += bytes;
            if let Count::Answered { admitted_since, .. } = &mut self.count {
                *admitted_since = admitted_since.saturating_add(bytes);
            }
            return Admission::Send;
        }
        match self.count {
            Count::Asked => Admission::AwaitCount,
            // The list is long. A session that stays at the limit would otherwise fetch it again
            // for every create.
            Count::Answered { at, admitted_since }
                if Moment::now().since(at) < COUNT_LIFETIME && admitted_since < limit / 16 =>
            {
                let detail = format!(
                    "the session has {} ephemeral nodes, and the servers could not log its end \
                     with more paths; hold fewer locks, queue items and nodes at once, or use \
                     shorter paths or a second client",
                    self.known.len()
                );
                let error = Error::not_sent(ErrorKind::TooLarge { size, limit }, detail);
                Admission::Refuse(error.with_operation(operation))
            }
            Count::None | Count::Answered { .. } => {
                self.count = Count::Asked;
                Admission::CountFirst
            }
        }
    }

    /// Notes how an admitted request has ended.
    pub(super) fn settle(&mut self, request: &Request, result: Result<&Response, &Error>) {
        let bytes = bytes_of(request);
        self.in_flight -= bytes;
        match (request, result) {
            (Request::Create(node), Ok(Response::Created(created))) => {
                self.add(node, &created.path)
            }
            (Request::Delete { path, .. }, Ok(_)) => self.remove(path),
            (Request::Multi(ops), Ok(Response::Multi(results))) => {
                for pair in ops.iter().zip(results) {
                    match pair {
                        (Op::Create(node), OpResult::Created(path)) => self.add(node, path),
                        (Op::Delete(path, _), _) => self.remove(path),
                        _ => {}
                    }
                }
            }
            (_, Err(error)) if bytes > 0 && error.outcome() == Outcome::Unknown => {
                self.in_doubt.push_back((Moment::now(), bytes));
                self.in_doubt_bytes += bytes;
            }
            _ => {}
        }
    }

    /// Takes in the list that [`Admission::CountFirst`] asked for. Replies come in order, so the
    /// list reflects exactly the creates that have been settled so far.
    ///
    /// A create whose reply was lost may be missing from the list and still be applied later. So it
    /// stays counted until a whole session `timeout` has passed.
    pub(super) fn counted(&mut self, result: Result<&Response, &Error>, timeout: Duration) {
        let now = Moment::now();
        self.count = match result {
            Err(error) if error.kind() == ErrorKind::ConnectionLoss => Count::None,
            _ => Count::Answered { at: now, admitted_since: 0 },
        };
        if let Ok(Response::Paths(paths)) = result {
            self.known = paths.iter().cloned().collect();
            self.known_bytes = self.known.iter().map(|path| listed(path.len())).sum();
            self.in_doubt.retain(|&(lost, _)| now.since(lost) < timeout);
            self.in_doubt_bytes = self.in_doubt.iter().map(|(_, bytes)| bytes).sum();
        }
    }

    fn add(&mut self, node: &NewNode, path: &ZPath) {
        if node.mode().is_ephemeral() && self.known.insert(path.clone()) {
            self.known_bytes += listed(path.len());
        }
    }

    fn remove(&mut self, path: &ZPath) {
        if self.known.remove(path) {
            self.known_bytes -= listed(path.len());
        }
    }
}
