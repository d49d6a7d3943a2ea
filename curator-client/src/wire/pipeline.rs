//! Matches the replies on one connection with its requests. It does no I/O.
//!
//! The server answers in order, so the requests in flight wait in queues. Watch events arrive
//! between the replies, and are passed on in the same order. [`Pipeline`] has the details.

use std::collections::VecDeque;
use std::io;

use bytes::BytesMut;
use parking_lot::Mutex;

use super::features::{Lack, Lacks, UNIMPLEMENTED};
use super::handshake::FIRST_XID;
use super::heartbeat::{Beat, Due, HeartbeatTimer};
use super::watches::{Kind, Plan, Watches};
use super::window::{self, Window};
use crate::clock::Moment;
use crate::lease::{Proof, Reach, Stamp};
use crate::link::Link;
use crate::protocol::decode::{self, Header};
use crate::protocol::encode::{opcode, xid};
use crate::protocol::frame::{Frame, write_frame};
use crate::protocol::jute::{Encode, Malformed, Sink, take};
use crate::request::{Request, Response};
use crate::session::{Call, Work};
use crate::state::Established;
use crate::telemetry::RequestMeters;
use crate::{Error, ErrorKind, Gap, Notice, Outcome, Result, WatchMode, ZPath};

/// The path in the syncs that the connection sends by itself. Servers ignore a sync's path, so this
/// only tells them from a user's syncs in a trace.
const KEEP_ALIVE_PATH: &str = "/zookeeper";

/// Why a connection is over.
#[derive(Debug)]
pub(super) enum Break {
    /// The connection failed. The session may still be alive, and can go on over a new connection.
    Failed(io::Error),
    Expired,
    /// The server has closed the session, as we asked.
    Closed,
}

impl<E: Into<io::Error>> From<E> for Break {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// A request that has been encoded for sending and is not answered yet.
struct InFlight {
    xid: i32,
    bytes: usize,
    stamp: Stamp,
    purpose: Purpose,
}

/// Why a request was sent, which decides what is done with its reply.
enum Purpose {
    /// A user's request.
    Call(Call),
    /// A ping, sync or heartbeat that keeps the session and its lease alive.
    Beat(Beat),
    /// One batch of the watches that are set again on a new connection.
    Restore {
        is_last: bool,
        has_persistent: bool,
    },
    /// Removes the watches of a path that nobody wants any more.
    RemoveUnwanted,
    /// Sets a recursive watch again, because another watch on its path makes old servers forget it.
    RearmRecursive(ZPath),
    Close,
}

impl Purpose {
    fn kind(&self) -> window::Kind {
        match self {
            Self::Call(call) => window::Kind::of(call.request()),
            _ => window::Kind::Other,
        }
    }
}

/// The requests of one connection, from their encoding to their replies. It does no I/O.
///
/// # How it is driven
/// [`Connection`](super::connection::Connection) owns the socket, and calls these methods in a
/// loop:
///
/// 1. [`receive`](Self::receive) for each message from the server. A reply is decoded and given to
///    its caller, and a watch event is given to its watchers.
/// 2. [`start`](Self::start) for each piece of work from the session, while
///    [`has_room`](Self::has_room). This encodes the request into `out`, which the connection
///    writes to the socket.
/// 3. [`keep_alive`](Self::keep_alive), which adds any ping, sync or heartbeat that is due. It must
///    be called again by the time that it returns.
///
/// When the connection is over, [`fail`](Self::fail) ends the unanswered calls. The next connection
/// gets a new pipeline, which sends a heartbeat if a lease needs one, then sets the session's
/// watches again, and only then takes calls.
///
/// # States of a request
/// A request waits in the session's outbox, where it can still be cancelled, until `start` takes
/// it. It is then *in flight* in one of three *lanes*: ordinary requests, pings, or credentials.
/// The server answers each lane in order, so a reply belongs to the oldest request of its lane. Any
/// other reply breaks the connection, except the refusal of an unknown opcode, which servers send
/// early.
///
/// # Invariants
/// - Every request that was started is in exactly one lane until it is answered or failed. It is
///   never sent again.
/// - The pipeline's own requests never wait for room, so a full window cannot delay a heartbeat
///   further.
/// - Every reply goes to the lease's [`Proof`] before its caller hears of it. So a caller whose
///   write has returned can take a lease at once.
/// - Replies and watch events are delivered in the order in which the server sent them.
pub(super) struct Pipeline<'a> {
    link: &'a Link,
    watches: &'a mut Watches,
    lacks: &'a Mutex<Lacks>,
    /// Encoded requests that the socket has not taken yet.
    pub(super) out: BytesMut,
    pub(super) heartbeats: HeartbeatTimer,
    /// Whether any call has been answered.
    pub(super) was_useful: bool,
    read_only: bool,
    pub(super) next_xid: i32,
    /// The requests in flight: ordinary ones, pings and credentials, each oldest first.
    lanes: [VecDeque<InFlight>; 3],
    window: Window,
    proof: Proof,
    meters: RequestMeters,
}

fn lane(xid: i32) -> usize {
    match xid {
        xid::PING => 1,
        xid::AUTH => 2,
        _ => 0,
    }
}

impl<'a> Pipeline<'a> {
    /// A pipeline whose first requests restore the session's watches.
    pub(super) fn new(
        link: &'a Link,
        watches: &'a mut Watches,
        lacks: &'a Mutex<Lacks>,
        established: &Established,
        hello_sent: Moment,
        next_xid: i32,
    ) -> Self {
        let &Established { timeout, read_only, .. } = established;
        let now = Moment::now();
        lacks.lock().connected(now);
        if lacks.lock().forbid_persistent_watches() {
            watches.end_persistent();
        }
        let batches = watches.restore(link.last_zxid(), link.settings().max_request_bytes);
        let mut pipeline = Self {
            link,
            watches,
            lacks,
            out: BytesMut::new(),
            heartbeats: HeartbeatTimer::new(now, timeout, read_only),
            was_useful: false,
            read_only,
            next_xid,
            lanes: Default::default(),
            window: Window::new(now, timeout),
            proof: Proof::new(hello_sent, timeout),
            meters: RequestMeters::default(),
        };
        // The heartbeat goes first. Behind many watches it could come too late for a lease that is
        // running out.
        if pipeline.heartbeats.due(link.lease().schedule(), None) == Due::Send(Beat::Heartbeat) {
            pipeline.send_beat(Beat::Heartbeat, now);
        }
        for (index, batch) in batches.iter().enumerate() {
            let (is_last, has_persistent) = (index + 1 == batches.len(), batch.has_persistent());
            pipeline.send(batch, Purpose::Restore { is_last, has_persistent }, now);
        }
        pipeline
    }

    /// Whether to take more work. Work that is not taken stays in the outbox, where it can still be
    /// cancelled.
    pub(super) fn has_room(&mut self, now: Moment) -> bool {
        self.window.has_room(now)
    }

    pub(super) fn start(&mut self, work: Work, now: Moment) {
        let call = match work {
            Work::Call(call) => call,
            Work::Unwatch(path, id) => {
                self.watches.unwatch(&path, id);
                return self.remove_unwanted(now);
            }
        };
        let request = call.request();
        let lack = self.lacks.lock().forbidding(request);
        if let Some(error) = lack.map(|lack| lack.error(request, Outcome::NotSent)) {
            return call.finish(Err(error));
        }
        let plan = self.watches.request(request);
        let xid = if matches!(request, Request::AddAuth(_)) { xid::AUTH } else { self.take_xid() };
        let bytes = self.write(xid, if let Plan::Unwatched(read) = &plan { read } else { request });
        self.expect(xid, bytes, Purpose::Call(call), now);
        if let Plan::ThenRecursive(path) = plan {
            let again = Request::AddWatch { path: path.clone(), mode: WatchMode::Recursive };
            self.send(&again, Purpose::RearmRecursive(path), now);
        }
    }

    pub(super) fn close_session(&mut self, now: Moment) {
        self.send(&opcode::CLOSE_SESSION, Purpose::Close, now);
    }

    /// Sends any ping, sync or heartbeat that is due, and says when to call again. `None` means that
    /// the server has been silent for too long.
    pub(super) fn keep_alive(&mut self) -> Option<Moment> {
        loop {
            let schedule = self.link.lease().schedule();
            let oldest = self.lanes.iter().filter_map(|lane| Some(lane.front()?.stamp.at)).min();
            match self.heartbeats.due(schedule, oldest) {
                Due::At(next) => return Some(next),
                Due::GiveUp => return None,
                Due::Send(beat) => self.send_beat(beat, schedule.now),
            }
        }
    }

    fn send_beat(&mut self, beat: Beat, now: Moment) {
        let purpose = Purpose::Beat(beat);
        let stamp = match beat {
            Beat::Ping => {
                let bytes = self.write(xid::PING, &opcode::PING);
                self.expect(xid::PING, bytes, purpose, now)
            }
            Beat::Sync => {
                let path = KEEP_ALIVE_PATH.parse().expect("the constant is a path");
                self.send(&Request::Sync { path }, purpose, now)
            }
            Beat::Heartbeat => self.send(&Request::Barrier, purpose, now),
        };
        self.heartbeats.beat_sent(beat, stamp);
    }

    fn remove_unwanted(&mut self, now: Moment) {
        while let Some(path) = self.watches.unwanted.pop() {
            self.send(&Request::RemoveWatches { path }, Purpose::RemoveUnwanted, now);
        }
    }

    fn take_xid(&mut self) -> i32 {
        let xid = self.next_xid;
        self.next_xid = xid.checked_add(1).unwrap_or(FIRST_XID);
        xid
    }

    fn send(&mut self, request: &impl Encode, purpose: Purpose, now: Moment) -> Stamp {
        let xid = self.take_xid();
        let bytes = self.write(xid, request);
        self.expect(xid, bytes, purpose, now)
    }

    fn write(&mut self, xid: i32, request: &impl Encode) -> usize {
        let before = self.out.len();
        write_frame(&mut self.out, |out| _ = out.put(&xid).put(request));
        self.out.len() - before
    }

    fn expect(&mut self, xid: i32, bytes: usize, purpose: Purpose, now: Moment) -> Stamp {
        let stamp = self.proof.stamp(now);
        // The server handles credentials without noting that the session is active, so they do not
        // replace a ping.
        if xid != xid::AUTH {
            self.heartbeats.sent(stamp);
        }
        self.window.sent(purpose.kind(), bytes);
        self.lanes[lane(xid)].push_back(InFlight { xid, bytes, stamp, purpose });
        stamp
    }

    /// Handles a message that had arrived by `now`.
    pub(super) fn receive(&mut self, frame: Frame, now: Moment) -> Result<(), Break> {
        let Frame { mut body, oversized } = frame;
        let header: Header = take(&mut body)?;
        if header.xid == xid::EVENT {
            if let Some(event) = decode::event(header, &mut body)? {
                self.watches.dispatch(&event);
                self.link.watch_fired(&event);
            }
        } else {
            let lane = &mut self.lanes[lane(header.xid)];
            let sent = match header.code {
                // The refusal of an unknown opcode overtakes the replies to earlier requests.
                UNIMPLEMENTED => {
                    let index = lane.iter().position(|sent| sent.xid == header.xid);
                    index.and_then(|index| lane.remove(index))
                }
                _ => lane.pop_front_if(|sent| sent.xid == header.xid),
            };
            let InFlight { bytes, stamp, purpose, .. } =
                sent.ok_or(Malformed("a reply has the wrong xid"))?;
            self.window.answered(purpose.kind(), bytes, oversized.unwrap_or(body.len()), now);
            // A read-only server may hold changes that the quorum will never have. If we remembered
            // their zxid, the other servers would refuse us as being ahead of them.
            if !self.read_only && header.zxid > self.link.last_zxid() {
                self.link.set_last_zxid(header.zxid);
            }
            self.settle(purpose, stamp, header.code, Frame { body, oversized }, now)?;
        }
        self.remove_unwanted(now);
        Ok(())
    }

    fn note_answer(&mut self, request: Stamp, reach: Reach, now: Moment) {
        self.heartbeats.answered(request, reach, now);
        if let Some(renewal) = self.proof.answered(request, reach, now) {
            self.link.lease().renew(renewal);
        }
    }

    fn settle(
        &mut self,
        purpose: Purpose,
        stamp: Stamp,
        code: i32,
        mut rest: Frame,
        now: Moment,
    ) -> Result<(), Break> {
        match purpose {
            Purpose::Call(call) => return self.answer(call, stamp, code, rest, now),
            Purpose::Beat(beat) => {
                let mut refusal = (code != 0).then(|| Error::from_code(code));
                if beat == Beat::Heartbeat {
                    refusal = decode::response(&Request::Barrier, code, &mut rest.body)?.err();
                    self.meters.record("heartbeat", None, refusal.is_some(), now.since(stamp.at));
                }
                let reach = if refusal.is_none() { beat.reach() } else { Reach::Server };
                self.note_answer(stamp, reach, now);
                return refusal.as_ref().and_then(fatal).map_or(Ok(()), Err);
            }
            Purpose::Close if code == 0 => return Err(Break::Closed),
            // The watch fired while its removal was on the way.
            Purpose::RemoveUnwanted if is_no_watch(code) => {}
            // This server has no persistent watches. We reconnect, and the next connection ends
            // those watches and restores the others.
            Purpose::Restore { has_persistent: true, .. }
                if let Some(lack) = Lack::of_watches(code) =>
            {
                self.lacks.lock().learn(lack, now);
                return Err(io::Error::other("the server has no persistent watches").into());
            }
            // One of our own requests was refused, so we no longer know which watches the server
            // has. A new connection sets them all again.
            _ if code != 0 => {
                let error = Error::from_code(code);
                return Err(fatal(&error).unwrap_or_else(|| io::Error::other(error).into()));
            }
            Purpose::Restore { is_last: true, .. } => self.watches.restored(),
            Purpose::RearmRecursive(path) => {
                self.watches.recursive_at(&path).for_each(|w| w.send(Notice::Missed(Gap::Rearmed)));
            }
            Purpose::Restore { .. } | Purpose::RemoveUnwanted | Purpose::Close => {}
        }
        Ok(())
    }

    fn answer(
        &mut self,
        call: Call,
        stamp: Stamp,
        code: i32,
        mut rest: Frame,
        now: Moment,
    ) -> Result<(), Break> {
        let request = call.request();
        let lack = Lack::shown_by(request, code);
        let result = match (lack, rest.oversized) {
            (Some(lack), _) => {
                self.lacks.lock().learn(lack, now);
                Err(lack.error(request, Outcome::Refused))
            }
            (None, None) => decode::response(request, code, &mut rest.body)?,
            (None, Some(size)) => {
                let limit = self.link.settings().max_reply_bytes;
                let error = Error::new(ErrorKind::TooLarge { size, limit }, Outcome::Unknown);
                Err(error.with_detail("the reply is larger than `max_reply_bytes`"))
            }
        };
        self.was_useful = true;
        self.meters.record(request.name(), request.path(), result.is_err(), now.since(stamp.at));
        // The lease is extended before the caller gets the reply, so that the caller can take a
        // lease at once.
        if let Some(reach) = reach(request, result.is_ok()) {
            self.note_answer(stamp, reach, now);
        }
        let mut broken = result.as_ref().err().and_then(fatal);
        match (request, &result) {
            (_, Err(error)) if lack.is_some_and(Lack::ends_connection) => {
                broken = Some(io::Error::other(error.clone()).into());
            }
            (Request::AddWatch { path, .. }, _)
                if lack.is_some() && !self.awaits_one_shot(path) =>
            {
                self.watches.persistent_refused(path);
            }
            (Request::AddAuth(auth), Ok(_)) => self.link.keep_credentials(auth),
            // "No such watch" counts as removed too. If an ACL hides a change from us, the server
            // uses up a one-shot watch without sending its event.
            (Request::RemoveWatches { path }, _) if code == 0 || is_no_watch(code) => {
                self.watches.removed_all(path);
            }
            // Later requests may have been sent on the assumption that this one succeeds. A new
            // connection sets all watches again.
            (Request::AddWatch { .. } | Request::RemoveWatches { .. }, Err(error)) => {
                broken.get_or_insert_with(|| io::Error::other(error.clone()).into());
            }
            _ => {}
        }
        if matches!(broken, Some(Break::Expired)) {
            self.link.end(crate::SessionEnd::Expired);
        }
        self.deliver(call, result, code == 0);
        broken.map_or(Ok(()), Err)
    }

    /// Whether a read that asks for a watch on `path` is unanswered. Such a read may have been sent
    /// without its watch, relying on a persistent watch on the same path.
    fn awaits_one_shot(&self, path: &ZPath) -> bool {
        self.lanes[0].iter().any(|sent| {
            matches!(&sent.purpose, Purpose::Call(call)
                if Kind::of(call.request()).is_some_and(|(at, kind)| at == path && kind.is_one_shot()))
        })
    }

    /// Answers the caller, with the watch that it asked for.
    fn deliver(&mut self, call: Call, result: Result<Response>, server_succeeded: bool) {
        let Some((path, kind)) = Kind::of(call.request()) else { return call.finish(result) };
        let path = path.clone();
        let (set, owner) = match result {
            Ok(response) => {
                (Some(kind.given(&response)), Some(call.finish_watching(response, path.clone())))
            }
            // The server has set the watch even if its reply was too large for us.
            Err(error) => {
                call.finish(Err(error));
                (server_succeeded.then_some(kind), None)
            }
        };
        self.watches.answered(&path, set, owner);
    }

    /// Fails every unanswered call with `error`.
    pub(super) fn fail(&mut self, error: &Error) {
        let now = Moment::now();
        for InFlight { purpose, stamp, .. } in self.lanes.iter_mut().flat_map(|lane| lane.drain(..))
        {
            if let Purpose::Call(call) = purpose {
                let request = call.request();
                self.meters.record(request.name(), request.path(), true, now.since(stamp.at));
                call.finish(Err(error.clone()));
            }
        }
    }
}

/// How far an answered request has travelled; `None` if it did not even renew the session.
fn reach(request: &Request, succeeded: bool) -> Option<Reach> {
    match request {
        Request::AddAuth(_) => None,
        // A refusal may come from our own server, so it proves nothing about the leader.
        _ if !succeeded => Some(Reach::Server),
        Request::Sync { .. } => Some(Reach::Leader),
        _ if request.is_write() || matches!(request, Request::Barrier) => Some(Reach::Quorum),
        _ => Some(Reach::Server),
    }
}

fn is_no_watch(code: i32) -> bool {
    Error::from_code(code).kind() == ErrorKind::NoWatch
}

/// What an error in a reply means for the whole connection, if anything.
fn fatal(error: &Error) -> Option<Break> {
    match error.kind() {
        ErrorKind::SessionLost => Some(Break::Expired),
        ErrorKind::ConnectionLoss | ErrorKind::Authentication => {
            Some(io::Error::other(error.clone()).into())
        }
        _ => None,
    }
}
