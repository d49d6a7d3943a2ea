//! How a server greets its clients, and in which order it answers them.
//!
//! A server answers reads and pings from its own tree, without asking the leader. But it answers
//! each session's requests in order, so a read that follows a write waits for that write's commit.
//! The queue of waiting requests belongs to the session, and survives the end of a connection
//! (`CommitProcessor`).

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use curator_client::driver::{Request, Response};
use curator_client::protocol::{
    Command, Frame, Framer, Hello, Incoming, Ticket, Welcome, write_event,
};
use curator_client::{ErrorKind, Result, SessionId};
use tokio_util::codec::Decoder;

use super::quorum::SESSION_MOVED;
use super::{Environment, Role, Server};
use crate::embedded::{Caller, MAX_REQUEST, Peer, is_write, refused};
use crate::sim::message::{Change, Ending};
use crate::sim::net::{End, Packet, ip};

pub(super) struct Client {
    input: BytesMut,
    framer: Framer,
    stage: Stage,
}

enum Stage {
    Silent,
    /// Nothing more is read until the leader has opened or revalidated the session.
    Greeted {
        session: SessionId,
        timeout: Duration,
        is_new: bool,
    },
    Served {
        peer: Peer,
        timeout: Duration,
    },
}

pub(super) struct Waiting {
    end: End,
    /// `None` for the opening of the session.
    request: Option<Incoming>,
    awaits_leader: bool,
    /// Set if the leader refused the session when this request came in. It checks even the reads of
    /// clients that are connected to it directly.
    refusal: Option<ErrorKind>,
}

impl Client {
    pub(super) fn session(&self) -> Option<SessionId> {
        match &self.stage {
            Stage::Silent => None,
            Stage::Greeted { session, .. } => Some(*session),
            Stage::Served { peer, .. } => Some(peer.caller.session),
        }
    }

    /// `None` until it has been welcomed.
    pub(super) fn timeout(&self) -> Option<Duration> {
        match self.stage {
            Stage::Served { timeout, .. } => Some(timeout),
            Stage::Silent | Stage::Greeted { .. } => None,
        }
    }

    pub(super) fn watch_count(&self) -> usize {
        match &self.stage {
            Stage::Served { peer, .. } => peer.watches.count(),
            Stage::Silent | Stage::Greeted { .. } => 0,
        }
    }
}

fn password(session: SessionId) -> Bytes {
    session.0.to_be_bytes().repeat(2).into()
}

fn write(end: End, outside: &mut Environment<'_>, message: impl FnOnce(&mut BytesMut)) {
    let mut bytes = BytesMut::with_capacity(128);
    message(&mut bytes);
    outside.net.send(end, Packet::Data(bytes.freeze()), outside.net.now);
}

impl Server {
    pub(super) fn read(&mut self, end: End, bytes: &[u8], outside: &mut Environment<'_>) {
        let new = || Client {
            input: BytesMut::new(),
            framer: Framer::new(MAX_REQUEST),
            stage: Stage::Silent,
        };
        self.clients.entry(end).or_insert_with(new).input.extend_from_slice(bytes);
        while let Some(client) = self.clients.get_mut(&end) {
            let is_silent = matches!(client.stage, Stage::Silent);
            if is_silent && client.input.starts_with(b"ruok") {
                write(end, outside, |out| out.extend_from_slice(b"imok"));
                return self.hang_up(end, outside);
            }
            if let Stage::Greeted { .. } = client.stage {
                return;
            }
            let understood = match client.framer.decode(&mut client.input) {
                Ok(None) => return,
                Ok(Some(Frame { body, oversized: None })) if is_silent => {
                    Hello::read(body).map(|hello| self.greet(end, &hello, outside)).is_ok()
                }
                Ok(Some(Frame { body, oversized: None })) => {
                    Incoming::read(body).map(|request| self.take(end, request, outside)).is_ok()
                }
                Ok(Some(_)) | Err(_) => false,
            };
            if !understood {
                self.hang_up(end, outside);
            }
        }
    }

    /// Handles a client's handshake (`ZooKeeperServer.processConnectRequest`).
    fn greet(&mut self, end: End, hello: &Hello, outside: &mut Environment<'_>) {
        if matches!(self.role, Role::Looking) || hello.last_zxid > self.tree.zxid() {
            return self.hang_up(end, outside);
        }
        let timeout = hello.timeout.clamp(2 * outside.settings.tick, 20 * outside.settings.tick);
        self.sessions_made += 1;
        let new = SessionId((self.id as i64 + 1) << 56 | self.sessions_made);
        let session = hello.resume.as_ref().map_or(new, |ticket| ticket.id);
        self.disconnect(session, outside);
        let client = self.clients.get_mut(&end).expect("it has just been read from");
        client.stage = Stage::Greeted { session, timeout, is_new: hello.resume.is_none() };
        match &hello.resume {
            Some(ticket) if ticket.password == password(session) => {
                self.revalidate(session, timeout, None, outside)
            }
            Some(_) => self.welcome_back(session, false, outside),
            None => {
                let opening = Waiting { end, request: None, awaits_leader: true, refusal: None };
                self.waiting.entry(session).or_default().push_back(opening);
                self.submit(session, 0, Change::Open(timeout), None, outside);
            }
        }
    }

    /// Finishes a reconnect once the leader has said whether the session is valid. That answer
    /// names only the session. So it goes to whichever connection of the session is waiting now,
    /// which may be newer than the connection that asked (`Learner.pendingRevalidations`).
    pub(super) fn welcome_back(
        &mut self,
        session: SessionId,
        is_valid: bool,
        outside: &mut Environment<'_>,
    ) {
        let waits = |it: &Client| {
            matches!(it.stage, Stage::Greeted { is_new: false, .. })
                && it.session() == Some(session)
        };
        let Some((&end, _)) = self.clients.iter().find(|(_, client)| waits(client)) else { return };
        if is_valid {
            self.welcome(end, outside);
        } else {
            write(end, outside, |out| Welcome::expired().write(out));
            self.hang_up(end, outside);
        }
    }

    fn welcome(&mut self, end: End, outside: &mut Environment<'_>) {
        let Some((client, from)) = self.clients.get_mut(&end).zip(outside.net.peer(end)) else {
            return;
        };
        let Stage::Greeted { session, timeout, .. } = client.stage else { return };
        let ticket = Ticket { id: session, password: password(session) };
        write(end, outside, |out| Welcome { ticket, timeout, read_only: false }.write(out));
        client.stage =
            Stage::Served { peer: Peer::new(Caller::new(session, ip(from).into())), timeout };
        self.read(end, &[], outside);
    }

    /// Answers a request, or queues it and passes it to the leader
    /// (`ZooKeeperServer.submitRequestNow` and the first request processor).
    fn take(&mut self, end: End, request: Incoming, outside: &mut Environment<'_>) {
        let Some(Client { stage: Stage::Served { peer, timeout }, .. }) = self.clients.get(&end)
        else {
            return;
        };
        let (session, timeout, xid) = (peer.caller.session, *timeout, request.xid);
        let change = match &request.command {
            // A server handles these at once, ahead of the session's waiting requests.
            Command::Request(Request::AddAuth(_)) | Command::Unknown(_) => {
                return self.answer(end, &request, None, outside);
            }
            Command::Request(write) if is_write(write) => {
                Some(Change::Write(peer.caller.clone(), write.clone()))
            }
            Command::CloseSession => Some(Change::Close(Ending::Asked)),
            _ => None,
        };
        // The leader drops the requests of a session that is closing, without an answer.
        if !self.touch(session, timeout, outside.net.now) {
            return;
        }
        let (is_sync, refusal) = match &mut self.role {
            // The leader is always up to date, so it answers a `sync` of its own client like a
            // read.
            Role::Leading(leader) => (false, leader.check(session, None).err()),
            _ => (matches!(request.command, Command::Request(Request::Sync { .. })), None),
        };
        let awaits_leader = change.is_some() || is_sync;
        if !awaits_leader && !self.waiting.contains_key(&session) {
            return self.answer(end, &request, refusal.map(|kind| Err(refused(kind))), outside);
        }
        self.waiting.entry(session).or_default().push_back(Waiting {
            end,
            request: Some(request),
            awaits_leader,
            refusal,
        });
        match change {
            Some(change) => self.submit(session, xid, change, None, outside),
            None if is_sync => self.sync(session, xid, outside),
            None => {}
        }
    }

    /// Answers the session's first request, and the reads behind it. A commit is matched to a request
    /// by session and xid alone, whichever server it was sent through.
    pub(super) fn finish(
        &mut self,
        session: SessionId,
        xid: i32,
        result: Result<Response>,
        outside: &mut Environment<'_>,
    ) {
        let is_it = |it: &mut Waiting| it.request.as_ref().map_or(0, |request| request.xid) == xid;
        let Some(queue) = self.waiting.get_mut(&session) else { return };
        let Some(first) = queue.pop_front_if(is_it) else { return };
        let reads: Vec<_> =
            std::iter::from_fn(|| queue.pop_front_if(|it| !it.awaits_leader)).collect();
        if queue.is_empty() {
            self.waiting.remove(&session);
        }
        match &first.request {
            Some(request) => {
                // If the session has moved away from the leader, the leader closes the old
                // connection, whatever the request was.
                let moved = first.refusal.filter(|&kind| kind == SESSION_MOVED && result.is_err());
                if moved.is_some() {
                    self.hang_up(first.end, outside);
                }
                self.answer(first.end, request, Some(result), outside);
            }
            None => self.welcome(first.end, outside),
        }
        for Waiting { end, request, refusal, .. } in reads {
            request.inspect(|it| {
                self.answer(end, it, refusal.map(|kind| Err(refused(kind))), outside)
            });
        }
    }

    /// Sends the reply to a request (`FinalRequestProcessor`). Without a `result`, the request is
    /// carried out here.
    fn answer(
        &mut self,
        end: End,
        request: &Incoming,
        result: Option<Result<Response>>,
        outside: &mut Environment<'_>,
    ) {
        let Some(Client { stage: Stage::Served { peer, .. }, .. }) = self.clients.get_mut(&end)
        else {
            return;
        };
        let notify = |event: &_| write(end, outside, |out| write_event(event, out));
        let mut result =
            result.unwrap_or_else(|| peer.execute(&mut self.tree, &request.command, notify));
        let is_multi = matches!(request.command, Command::Request(Request::Multi(_)));
        match &mut result {
            // A multi carries the error as the result of its first operation.
            Err(error) if is_multi && error.operation().is_none() => {
                *error = error.clone().with_operation(Some(0))
            }
            Err(error) if error.kind() == SESSION_MOVED => return self.hang_up(end, outside),
            _ => {}
        }
        write(end, outside, |out| request.write_reply(self.tree.zxid(), &result, out));
        if result.is_err()
            && matches!(
                request.command,
                Command::Request(Request::AddAuth(_)) | Command::Unknown(_)
            )
        {
            self.hang_up(end, outside);
        }
    }

    pub(super) fn notify_watchers(&mut self, outside: &mut Environment<'_>) {
        for (event, acl) in self.tree.take_events() {
            for (&end, client) in &mut self.clients {
                if let Stage::Served { peer, .. } = &mut client.stage
                    && peer.hears(&event, &acl)
                {
                    write(end, outside, |out| write_event(&event, out));
                }
            }
        }
    }

    /// Closes the connection that this server serves the session on.
    pub(super) fn disconnect(&mut self, session: SessionId, outside: &mut Environment<'_>) {
        let own = self.clients.iter().filter(|(_, client)| client.session() == Some(session));
        for end in own.map(|(&end, _)| end).collect::<Vec<_>>() {
            self.hang_up(end, outside);
        }
    }
}
