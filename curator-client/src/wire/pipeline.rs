//! Matches the replies on one connection with its requests. It does no I/O.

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

/// What the connection's own syncs name. Servers ignore it; it tells them from a user's in a trace.
const KEEP_ALIVE_PATH: &str = "/zookeeper";

/// Why a connection is over.
#[derive(Debug)]
pub(super) enum Break {
    /// The session may live on elsewhere.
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

struct InFlight {
    xid: i32,
    bytes: usize,
    stamp: Stamp,
    purpose: Purpose,
}

enum Purpose {
    Call(Call),
    Beat(Beat),
    Restore { is_last: bool, has_persistent: bool },
    RemoveUnwanted,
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

/// The requests of one connection, from their encoding to their replies.
///
/// [`Connection`](super::connection::Connection) drives it. It passes work to [`start`](Self::start)
/// while [`has_room`](Self::has_room), each message from the server to [`receive`](Self::receive),
/// and the bytes of `out` to the socket. It calls [`keep_alive`](Self::keep_alive) after each of
/// these and at the time that this returned, and [`fail`](Self::fail) when the connection is over.
///
/// - Every request that was started is in exactly one lane until it is answered or failed.
/// - The pipeline's own requests never wait for room.
/// - Every reply goes to the lease's proof before its caller hears of it.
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
    /// Unanswered requests, pings and credentials. Each lane is answered in its own order.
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
        // A lease that is running out cannot wait behind many watches.
        if pipeline.heartbeats.due(link.lease().schedule(), None) == Due::Send(Beat::Heartbeat) {
            pipeline.send_beat(Beat::Heartbeat, now);
        }
        for (index, batch) in batches.iter().enumerate() {
            let (is_last, has_persistent) = (index + 1 == batches.len(), batch.has_persistent());
            pipeline.send(batch, Purpose::Restore { is_last, has_persistent }, now);
        }
        pipeline
    }

    /// Whether to take more work. Until then it waits where it can still be cancelled.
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
        // Credentials are checked beside the session, and do not renew it.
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
            // The refusal of an unknown opcode overtakes the replies to earlier requests.
            let candidates = if header.code == UNIMPLEMENTED { lane.len() } else { 1 };
            let index = lane.iter().take(candidates).position(|sent| sent.xid == header.xid);
            let InFlight { bytes, stamp, purpose, .. } = index
                .and_then(|index| lane.remove(index))
                .ok_or(Malformed("a reply has the wrong xid"))?;
            self.window.answered(purpose.kind(), bytes, oversized.unwrap_or(body.len()), now);
            // A server without a quorum may hold changes that the quorum will never have.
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
            // The next connection ends the persistent watches, and restores the others.
            Purpose::Restore { has_persistent: true, .. }
                if let Some(lack) = Lack::of_watches(code) =>
            {
                self.lacks.lock().learn(lack, now);
                return Err(io::Error::other("the server has no persistent watches").into());
            }
            // What the server holds is no longer what we think it holds. A new connection mends that.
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
        // The lease is extended before the caller hears, so that it can take one at once.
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
            // A server spends a one-shot watch in silence on a change that its ACL hides from us.
            (Request::RemoveWatches { path }, _) if code == 0 || is_no_watch(code) => {
                self.watches.removed_all(path);
            }
            // Later requests may have been planned around this one.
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

    /// Whether a read with a watch on `path` is unanswered. It may have been sent without the watch.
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
        // Our own server may have refused it.
        _ if !succeeded => Some(Reach::Server),
        Request::Sync { .. } => Some(Reach::Leader),
        _ if request.is_write() || *request == Request::Barrier => Some(Reach::Quorum),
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
