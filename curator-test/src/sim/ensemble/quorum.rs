//! What passes between a leader and its learners, and how the leader keeps sessions.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use curator_client::driver::{Request, Response};
use curator_client::{ErrorKind, SessionId, Zxid};

use super::{Environment, Role, Server};
use crate::embedded::refused;
use crate::sim::EventKind;
use crate::sim::clock::start_time;
use crate::sim::message::{Change, Ending, Message, Txn};
use crate::sim::net::End;

/// The error for a request from a server that its session has left.
pub(super) const SESSION_MOVED: ErrorKind = ErrorKind::Server(-118);

/// After how many pings the leader looks for containers and TTL nodes to remove
/// (`ContainerManager`). A real leader waits a minute, which would make races with clients too rare
/// to test.
const REAP_EVERY: u64 = 8;

pub(super) struct Leader {
    proposed: Zxid,
    pings: u64,
    sessions: BTreeMap<SessionId, Tracked>,
    /// The learners' waiting `sync` requests. Each is answered once its zxid is committed.
    syncs: VecDeque<(Zxid, End)>,
}

/// A session that is not closing, as `SessionTrackerImpl` knows it.
struct Tracked {
    due: Duration,
    /// The server from which the session's requests must come. A new leader does not know that yet,
    /// and accepts the origin of the first request.
    owner: Option<Origin>,
}

/// The link through which a request reached this server, or `None` if its client is connected
/// directly.
///
/// An observer master and all its observers share one link to the leader. So the leader does not
/// notice when a session moves from one of them to another.
pub(super) type Origin = Option<End>;

pub(super) struct Learner {
    pub(super) upstream: End,
    pub(super) heard: Duration,
    /// The sessions that were active since the last ping, to be reported in reply to the next
    /// (`LearnerSessionTracker`).
    touched: BTreeMap<SessionId, Duration>,
    /// Who is waiting for a `sync`. The leader's answers do not say whom they are for, so each goes
    /// to the oldest of these.
    syncs: VecDeque<Asker>,
    /// What observers have asked to be revalidated, oldest first (`ObserverMaster`).
    revalidations: VecDeque<(SessionId, Duration, End)>,
}

enum Asker {
    Client(SessionId, i32),
    Observer(End),
}

/// What a leader or an observer master knows about one of its learners (`LearnerHandler`).
pub(super) struct Feed {
    pub(super) votes: bool,
    pub(super) heard: Duration,
    acked: Zxid,
    /// The proposals that the learner has not acknowledged, each with the time at which it was
    /// sent.
    unacked: VecDeque<(Zxid, Duration)>,
}

impl Feed {
    pub(super) fn new(votes: bool, now: Duration) -> Self {
        Self { votes, heard: now, acked: Zxid(0), unacked: VecDeque::new() }
    }
}

impl Learner {
    pub(super) fn new(upstream: End, heard: Duration) -> Self {
        let (touched, syncs, revalidations) = Default::default();
        Self { upstream, heard, touched, syncs, revalidations }
    }
}

impl Leader {
    pub(super) fn due(&self, session: SessionId) -> Option<Duration> {
        self.sessions.get(&session).map(|tracked| tracked.due)
    }

    /// Checks that the session is alive and belongs to `origin`, without renewing it
    /// (`SessionTrackerImpl.checkSession`).
    pub(super) fn check(&mut self, session: SessionId, origin: Origin) -> Result<(), ErrorKind> {
        let tracked = self.sessions.get_mut(&session).ok_or(ErrorKind::SessionLost)?;
        if *tracked.owner.get_or_insert(origin) == origin { Ok(()) } else { Err(SESSION_MOVED) }
    }
}

fn unix_millis(now: Duration) -> i64 {
    (start_time() + now).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
        as i64
}

impl Server {
    /// A new leader commits all that it has logged, and gives each session a whole timeout.
    pub(super) fn lead(&mut self, epoch: Zxid, outside: &mut Environment<'_>) {
        while let Some(txn) = self.log.pop_front() {
            self.announce_ending(&txn, outside);
            self.apply(&txn, outside);
        }
        self.tree.stamp(epoch, unix_millis(outside.net.now));
        self.tree.begin();
        let track = |(&id, &timeout)| (id, Tracked { due: outside.net.now + timeout, owner: None });
        let sessions = self.sessions.iter().map(track).collect();
        self.role =
            Role::Leading(Leader { proposed: epoch, pings: 0, sessions, syncs: VecDeque::new() });
        outside.note(self.id, EventKind::Role(format!("leads epoch {}", epoch.0 >> 32)));
    }

    /// Notes that a client is active. Says whether its session may be alive.
    pub(super) fn touch(&mut self, session: SessionId, timeout: Duration, now: Duration) -> bool {
        match &mut self.role {
            Role::Leading(leader) => {
                leader.sessions.get_mut(&session).map(|it| it.due = now + timeout).is_some()
            }
            Role::Learning(learner) => {
                learner.touched.insert(session, timeout);
                true
            }
            Role::Looking => false,
        }
    }

    /// What a server does every half tick (`Leader.lead`, `ObserverMaster`, `SessionTrackerImpl`).
    pub(super) fn beat(&mut self, outside: &mut Environment<'_>) {
        let (now, limit) = (outside.net.now, outside.settings.tick * outside.settings.sync_limit);
        let is_late = |feed: &Feed| {
            now - feed.heard > limit || feed.unacked.front().is_some_and(|it| now - it.1 >= limit)
        };
        for (end, _) in self.feeds.extract_if(.., |_, feed| is_late(feed)) {
            outside.net.close(end, now);
        }
        self.feeds.keys().for_each(|&end| outside.send(end, Message::Ping));
        let has_quorum = outside.is_majority(1 + self.followers());
        let leader = match &mut self.role {
            Role::Leading(leader) => leader,
            Role::Learning(it) if now - it.heard > limit => {
                return self.stop_serving("it hears nothing", outside);
            }
            Role::Learning(_) | Role::Looking => return,
        };
        leader.pings += 1;
        if leader.pings % 2 == 1 {
            return;
        }
        if !has_quorum {
            return self.stop_serving("it has no quorum", outside);
        }
        let is_time_to_reap = leader.pings % REAP_EVERY == 0;
        let overdue = leader.sessions.iter().filter(|(_, tracked)| tracked.due < now);
        for (session, due) in overdue.map(|(&id, it)| (id, it.due)).collect::<Vec<_>>() {
            self.submit(session, 0, Change::Close(Ending::Expired { due }), None, outside);
        }
        if is_time_to_reap {
            for path in self.tree.removable(unix_millis(now)) {
                self.submit(SessionId(0), 0, Change::Reap(path), None, outside);
            }
        }
    }

    /// Passes a write towards the leader, which checks its session and proposes it
    /// (`PrepRequestProcessor`).
    pub(super) fn submit(
        &mut self,
        session: SessionId,
        xid: i32,
        mut change: Change,
        origin: Origin,
        outside: &mut Environment<'_>,
    ) {
        let now = outside.net.now;
        let leader = match &mut self.role {
            Role::Leading(leader) => leader,
            Role::Learning(it) => {
                return outside.send(it.upstream, Message::Request(session, xid, change));
            }
            Role::Looking => return,
        };
        match &change {
            Change::Open(timeout) => {
                leader
                    .sessions
                    .insert(session, Tracked { due: now + *timeout, owner: Some(origin) });
            }
            Change::Close(_) => _ = leader.sessions.remove(&session),
            // The session is checked for each operation, so one that has none passes.
            Change::Write(_, Request::Multi(ops)) if ops.is_empty() => {}
            Change::Write(..) => {
                if let Err(kind) = leader.check(session, origin) {
                    change = Change::Refused(kind);
                }
            }
            Change::Refused(_) | Change::Reap(_) => {}
        }
        leader.proposed.0 += 1;
        let txn =
            Arc::new(Txn { zxid: leader.proposed, time: unix_millis(now), session, xid, change });
        for (&end, feed) in self.feeds.iter_mut().filter(|(_, feed)| feed.votes) {
            feed.unacked.push_back((txn.zxid, now));
            outside.send(end, Message::Propose(txn.clone()));
        }
        self.log.push_back(txn);
        self.commit_what_is_acked(outside);
    }

    fn commit_what_is_acked(&mut self, outside: &mut Environment<'_>) {
        while let Some(txn) = self.log.front().cloned()
            && outside
                .is_majority(1 + self.feeds.values().filter(|it| it.acked >= txn.zxid).count())
        {
            self.announce_ending(&txn, outside);
            self.commit(&txn, outside);
            let Role::Leading(leader) = &mut self.role else { return };
            while let Some((_, end)) = leader.syncs.pop_front_if(|(zxid, _)| *zxid <= txn.zxid) {
                outside.send(end, Message::Synced);
            }
        }
    }

    fn announce_ending(&self, txn: &Txn, outside: &mut Environment<'_>) {
        let session = txn.session;
        match txn.change {
            Change::Close(Ending::Expired { due }) => {
                outside.note(self.id, EventKind::Expired { session, due })
            }
            Change::Close(Ending::Evicted) => outside.note(self.id, EventKind::Evicted(session)),
            _ => {}
        }
    }

    fn commit(&mut self, txn: &Arc<Txn>, outside: &mut Environment<'_>) {
        self.log.pop_front_if(|logged| logged.zxid == txn.zxid);
        self.feeds.keys().for_each(|&end| outside.send(end, Message::Commit(txn.clone())));
        self.apply(txn, outside);
    }

    fn apply(&mut self, txn: &Txn, outside: &mut Environment<'_>) {
        let Txn { zxid, time, session, xid, ref change } = *txn;
        self.tree.stamp(zxid, time);
        let mut result = Ok(Response::Done);
        match change {
            Change::Write(caller, request) => result = self.tree.write(caller, request),
            Change::Open(timeout) => {
                self.tree.begin();
                self.sessions.insert(session, *timeout);
                // `LearnerSessionTracker.commitSession` counts a new session as active.
                if let Role::Learning(learner) = &mut self.role {
                    learner.touched.insert(session, *timeout);
                }
            }
            Change::Close(_) => {
                self.tree.end_session(session);
                self.sessions.remove(&session);
            }
            Change::Refused(kind) => {
                self.tree.begin();
                result = Err(refused(*kind));
            }
            Change::Reap(path) => self.tree.reap_if_empty(path),
        }
        self.notify_watchers(outside);
        self.finish(session, xid, result, outside);
        if let Change::Close(_) = change {
            self.disconnect(session, outside);
        }
    }

    /// Has a client's `sync` answered once the leader has committed all that it has proposed.
    pub(super) fn sync(&mut self, session: SessionId, xid: i32, outside: &mut Environment<'_>) {
        if let Role::Learning(learner) = &mut self.role {
            learner.syncs.push_back(Asker::Client(session, xid));
            outside.send(learner.upstream, Message::Sync);
        }
    }

    /// Asks the leader whether a session lives. If so, that renews it and makes `origin` its owner.
    pub(super) fn revalidate(
        &mut self,
        session: SessionId,
        timeout: Duration,
        origin: Origin,
        outside: &mut Environment<'_>,
    ) {
        match &mut self.role {
            Role::Leading(leader) => {
                let renewed = Tracked { due: outside.net.now + timeout, owner: Some(origin) };
                let is_valid = leader.sessions.get_mut(&session).map(|it| *it = renewed).is_some();
                match origin {
                    Some(end) => outside.send(end, Message::Validated(session, is_valid)),
                    None => self.welcome_back(session, is_valid, outside),
                }
            }
            Role::Learning(learner) => {
                learner.revalidations.extend(origin.map(|end| (session, timeout, end)));
                outside.send(learner.upstream, Message::Revalidate(session, timeout));
            }
            Role::Looking => {}
        }
    }

    pub(super) fn hear(&mut self, end: End, message: Message, outside: &mut Environment<'_>) {
        let now = outside.net.now;
        match (self.feeds.get_mut(&end), &mut self.role) {
            (Some(feed), _) => {
                feed.heard = now;
                self.hear_learner(end, message, outside);
            }
            (None, Role::Learning(learner)) if learner.upstream == end => {
                learner.heard = now;
                self.hear_upstream(message, outside);
            }
            _ => {}
        }
    }

    /// Handles a message from a learner (`LearnerHandler.run`).
    fn hear_learner(&mut self, end: End, message: Message, outside: &mut Environment<'_>) {
        match (message, &mut self.role) {
            (Message::Report(sessions), _) => {
                sessions
                    .into_iter()
                    .for_each(|(id, timeout)| _ = self.touch(id, timeout, outside.net.now));
            }
            (Message::Request(session, xid, change), _) => {
                self.submit(session, xid, change, Some(end), outside)
            }
            (Message::Revalidate(session, timeout), _) => {
                self.revalidate(session, timeout, Some(end), outside)
            }
            (Message::Ack(zxid), _) => {
                let feed = self.feeds.get_mut(&end).expect("the caller has found it");
                feed.acked = zxid;
                while feed.unacked.pop_front_if(|(proposed, _)| *proposed <= zxid).is_some() {}
                self.commit_what_is_acked(outside);
            }
            // `Leader.processSync` asks no quorum, so a leader that is cut off answers too.
            (Message::Sync, Role::Leading(_)) if self.log.is_empty() => {
                outside.send(end, Message::Synced)
            }
            (Message::Sync, Role::Leading(leader)) => {
                leader.syncs.push_back((leader.proposed, end))
            }
            (Message::Sync, Role::Learning(learner)) => {
                learner.syncs.push_back(Asker::Observer(end));
                outside.send(learner.upstream, Message::Sync);
            }
            _ => unreachable!("a learner sends nothing else"),
        }
    }

    /// Handles a message from the server that this one learns from (`Follower.processPacket`,
    /// `Observer.processPacket`).
    fn hear_upstream(&mut self, message: Message, outside: &mut Environment<'_>) {
        let Role::Learning(learner) = &mut self.role else { return };
        match message {
            // This is the only way in which the leader hears of a learner's clients.
            Message::Ping => {
                outside.send(learner.upstream, Message::Report(mem::take(&mut learner.touched)))
            }
            Message::Propose(txn) => {
                outside.send(learner.upstream, Message::Ack(txn.zxid));
                self.log.push_back(txn);
            }
            Message::Commit(txn) => self.commit(&txn, outside),
            Message::Synced => match learner.syncs.pop_front() {
                Some(Asker::Client(session, xid)) => {
                    self.finish(session, xid, Ok(Response::Done), outside)
                }
                Some(Asker::Observer(end)) => outside.send(end, Message::Synced),
                None => {}
            },
            Message::Validated(session, is_valid) => {
                match learner.revalidations.pop_front_if(|asked| asked.0 == session) {
                    Some((_, timeout, end)) => {
                        learner.touched.extend(is_valid.then_some((session, timeout)));
                        outside.send(end, Message::Validated(session, is_valid));
                    }
                    None => self.welcome_back(session, is_valid, outside),
                }
            }
            _ => unreachable!("a leader sends nothing else"),
        }
    }
}
