//! The embedded server's sessions and connections, and the order of replies and watch events.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use curator_client::SessionId;
use curator_client::driver::{Request, Response};
use curator_client::protocol::{Command, Hello, Incoming, Ticket, Welcome, write_event};
use tokio::sync::mpsc::UnboundedSender;

use super::access::Caller;
use super::requests::Peer;
use super::tree::Tree;

/// The bounds on a session's timeout are those of this crate's real servers.
const MIN_TIMEOUT: Duration = Duration::from_millis(500);
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct State {
    pub(super) tree: Tree,
    pub(super) sessions: BTreeMap<SessionId, Session>,
    pub(super) packets_received: u64,
    /// The last id given to a session or connection. It starts at a random value. Otherwise the
    /// client of another server, or of this server before a wipe, could have the id of a session
    /// here.
    serial: i64,
}

pub(super) struct Session {
    password: Bytes,
    timeout: Duration,
    heard: Instant,
    pub(super) link: Option<Link>,
}

/// A connection. Dropping it closes the socket.
pub(super) struct Link {
    id: LinkId,
    outbox: UnboundedSender<BytesMut>,
    pub(super) peer: Peer,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct LinkId(SessionId, i64);

fn send(outbox: &UnboundedSender<BytesMut>, write: impl FnOnce(&mut BytesMut)) {
    let mut message = BytesMut::new();
    write(&mut message);
    _ = outbox.send(message);
}

impl Default for State {
    fn default() -> Self {
        let serial = fastrand::i64(1 << 56..1 << 57);
        Self { tree: Tree::default(), sessions: BTreeMap::new(), packets_received: 0, serial }
    }
}

impl State {
    /// A server that starts has no connections, and gives each session a whole timeout to return.
    pub(super) fn recover(&mut self) {
        for session in self.sessions.values_mut() {
            (session.link, session.heard) = (None, Instant::now());
        }
    }

    /// Opens or resumes a session. If that fails, `outbox` is dropped, which closes the connection.
    pub(super) fn greet(
        &mut self,
        hello: &Hello,
        peer: IpAddr,
        outbox: UnboundedSender<BytesMut>,
    ) -> Option<LinkId> {
        self.packets_received += 1;
        if hello.last_zxid > self.tree.zxid() {
            return None;
        }
        self.serial += 1;
        let (timeout, heard) = (hello.timeout.clamp(MIN_TIMEOUT, MAX_TIMEOUT), Instant::now());
        let ticket = hello.resume.clone().unwrap_or_else(|| {
            let password = Bytes::copy_from_slice(uuid::Uuid::new_v4().as_bytes());
            let ticket = Ticket { id: SessionId(self.serial), password: password.clone() };
            self.sessions.insert(ticket.id, Session { password, timeout, heard, link: None });
            self.tree.begin();
            ticket
        });
        let session = self.sessions.get_mut(&ticket.id).and_then(|session| {
            // ZooKeeper closes the old connection before it looks at the password.
            session.link = None;
            (session.password == ticket.password).then_some(session)
        });
        let Some(session) = session else {
            send(&outbox, |out| Welcome::expired().write(out));
            return None;
        };
        let (id, caller) = (LinkId(ticket.id, self.serial), Caller::new(ticket.id, peer));
        send(&outbox, |out| Welcome { ticket, timeout, read_only: false }.write(out));
        (session.timeout, session.heard) = (timeout, heard);
        session.link = Some(Link { id, outbox, peer: Peer::new(caller) });
        Some(id)
    }

    pub(super) fn disconnect(&mut self, id: LinkId) {
        if let Some(session) = self.sessions.get_mut(&id.0) {
            session.link.take_if(|link| link.id == id);
        }
    }

    /// Carries out a request. The events that it causes go out before its reply.
    pub(super) fn handle(&mut self, id: LinkId, incoming: &Incoming) {
        let Some(session) = self.sessions.get_mut(&id.0) else { return };
        let Some(link) = session.link.as_mut().filter(|link| link.id == id) else { return };
        session.heard = Instant::now();
        self.packets_received += 1;
        let outbox = link.outbox.clone();
        let notify = |event: &_| send(&outbox, |out| write_event(event, out));
        let result = link.peer.execute(&mut self.tree, &incoming.command, notify);
        self.announce();
        send(&outbox, |out| incoming.write_reply(self.tree.zxid(), &result, out));
        match (&incoming.command, result) {
            (Command::CloseSession, _) => _ = self.sessions.remove(&id.0),
            (Command::Request(Request::AddAuth(_)), Ok(Response::Done)) => {}
            (Command::Request(Request::AddAuth(_)) | Command::Unknown(_), _) => self.disconnect(id),
            _ => {}
        }
    }

    /// Ends the sessions that have timed out, and removes emptied containers and expired TTL nodes.
    pub(super) fn sweep(&mut self) {
        let overdue = self.sessions.extract_if(.., |_, it| it.heard.elapsed() > it.timeout);
        overdue.for_each(|(id, _)| self.tree.end_session(id));
        self.tree.reap();
        self.announce();
    }

    fn announce(&mut self) {
        for (event, acl) in self.tree.take_events() {
            for link in self.sessions.values_mut().filter_map(|session| session.link.as_mut()) {
                if link.peer.hears(&event, &acl) {
                    send(&link.outbox, |out| write_event(&event, out));
                }
            }
        }
    }
}
