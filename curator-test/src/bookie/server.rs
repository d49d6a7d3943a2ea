use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use super::behaviour::Behaviour;
use super::call::{Backend, Call, Route};
use super::store::{BookieStore, Loss, Refusal};
use super::{v2, v3};

/// A connection takes no more requests while its client leaves this much unread.
const MAX_UNSENT_BYTES: usize = 16 << 20;
/// Longer waits are shortened to this, so that adding them to an `Instant` cannot overflow.
const MAX_POLL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A bookie that serves real or simulated connections. Clones are the same bookie.
///
/// It has no task of its own: all work happens in the futures of [`serve`](Self::serve), one for
/// each connection. A request is answered as soon as it is read, unless it must wait in a
/// [`Queue`](super::Queue) or is a long poll. Its connection then keeps it until it is due.
///
/// To crash the bookie, drop those futures and call [`restart`](Self::restart). To pause it, stop
/// polling them. All of them must run on one thread.
#[derive(Debug, Clone, Default)]
pub(crate) struct BookieServer(Arc<ObservableState>);

#[derive(Debug, Default)]
struct ObservableState {
    state: Mutex<State>,
    /// Tells the connections with long polls that a ledger may have changed.
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    store: BookieStore,
    behaviour: Behaviour,
    /// The bookie's own copy of its cookie.
    cookie: Option<String>,
    /// When the queue of adds, and that of reads, will be empty.
    busy_until: [Option<Instant>; 2],
}

impl BookieServer {
    pub(crate) fn new(behaviour: Behaviour) -> Self {
        let server = Self::default();
        server.set_behaviour(behaviour);
        server
    }

    pub(crate) fn behaviour(&self) -> Behaviour {
        self.0.state.lock().behaviour
    }

    pub(crate) fn set_behaviour(&self, behaviour: Behaviour) {
        self.0.state.lock().behaviour = behaviour;
    }

    pub(crate) fn store(&self) -> MappedMutexGuard<'_, BookieStore> {
        MutexGuard::map(self.0.state.lock(), |state| &mut state.store)
    }

    pub(super) fn cookie(&self) -> MappedMutexGuard<'_, Option<String>> {
        MutexGuard::map(self.0.state.lock(), |state| &mut state.cookie)
    }

    /// Brings the bookie back after its connections were dropped.
    pub(crate) fn restart(&self, loss: Loss) {
        let mut state = self.0.state.lock();
        state.store.restart(loss);
        state.busy_until = [None; 2];
    }

    /// Erases the bookie's disks: its ledgers and its cookie.
    pub(crate) fn wipe(&self) {
        let mut state = self.0.state.lock();
        *state = State { behaviour: state.behaviour, ..State::default() };
    }

    /// Serves one connection, until it has ended and its queued requests are carried out.
    pub(crate) async fn serve(self, stream: impl AsyncRead + AsyncWrite) {
        let mut connection = Connection {
            bookie: &self.0,
            speaks_v2: false,
            received: 0,
            queued: BTreeMap::new(),
            polls: Vec::new(),
            unsent: BytesMut::new(),
        };
        _ = connection.exchange(stream).await;
        // A real bookie still carries out queued adds after their connection has closed.
        connection.polls.clear();
        while let Some(due) = connection.next_due() {
            sleep_until(due).await;
            connection.answer_due();
            connection.unsent.clear();
        }
    }
}

struct Connection<'a> {
    bookie: &'a ObservableState,
    /// Becomes true at the first frame that is not v3, and stays so, as on a real bookie.
    speaks_v2: bool,
    received: u64,
    /// Waiting requests, ordered by when they are due and then by arrival. The queues' capacities
    /// bound this.
    queued: BTreeMap<(Instant, u64), Box<dyn Call>>,
    polls: Vec<LongPoll>,
    unsent: BytesMut,
}

struct LongPoll {
    ledger: i64,
    previous: i64,
    until: Instant,
    call: Box<dyn Call>,
}

impl Connection<'_> {
    async fn exchange(&mut self, stream: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let max_body = self.bookie.state.lock().behaviour.max_frame.saturating_sub(4);
        let mut frames = LengthDelimitedCodec::builder().max_frame_length(max_body).new_codec();
        let mut input = BytesMut::new();
        loop {
            while self.unsent.len() < MAX_UNSENT_BYTES
                && let Some(frame) = frames.decode(&mut input)?
            {
                // The copy keeps a stored entry from holding on to the whole buffer.
                self.accept(Bytes::copy_from_slice(&frame))?;
            }
            self.answer_due();
            // No change can be missed between `answer_due` and this line: all connections run on
            // one thread, and there is no `await` in between.
            let changed = self.bookie.changed.notified();
            let due = self.next_due();
            input.reserve(16 << 10);
            let has_room = self.unsent.len() < MAX_UNSENT_BYTES;
            tokio::select! {
                biased;
                written = writer.write_buf(&mut self.unsent), if !self.unsent.is_empty() => {
                    if written? == 0 {
                        return Ok(());
                    }
                }
                read = reader.read_buf(&mut input), if has_room => {
                    if read? == 0 {
                        return Ok(());
                    }
                }
                () = changed, if !self.polls.is_empty() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    fn accept(&mut self, frame: Bytes) -> io::Result<()> {
        let call = self.decode(frame).ok_or(io::ErrorKind::InvalidData)?;
        self.received += 1;
        let now = Instant::now();
        let mut state = self.bookie.state.lock();
        let (queue, busy_until) = match call.route() {
            Route::Poll { ledger, previous, wait } => {
                self.polls.push(LongPoll {
                    ledger,
                    previous,
                    until: now + wait.min(MAX_POLL),
                    call,
                });
                return Ok(());
            }
            Route::Adds => (state.behaviour.adds, &mut state.busy_until[0]),
            Route::Reads => (state.behaviour.reads, &mut state.busy_until[1]),
            Route::Direct => (None, &mut None),
        };
        let start = busy_until.map_or(now, |end| end.max(now));
        match queue {
            None => self.answer(call, Ok(&mut state)),
            Some(queue) if start - now >= queue.each * queue.capacity => {
                self.answer(call, Err(Refusal::TooManyRequests));
            }
            Some(queue) => {
                self.queued.insert((*busy_until.insert(start + queue.each), self.received), call);
            }
        }
        Ok(())
    }

    fn decode(&mut self, frame: Bytes) -> Option<Box<dyn Call>> {
        if !self.speaks_v2
            && let Some(request) = v3::Request::parse(frame.clone())
        {
            return Some(Box::new(request));
        }
        self.speaks_v2 = true;
        Some(Box::new(v2::Request::decode(frame)?))
    }

    fn next_due(&self) -> Option<Instant> {
        let queued = self.queued.keys().next().map(|&(due, _)| due);
        self.polls.iter().map(|poll| poll.until).chain(queued).min()
    }

    fn answer_due(&mut self) {
        let now = Instant::now();
        let mut state = self.bookie.state.lock();
        while let Some(next) = self.queued.first_entry().filter(|next| next.key().0 <= now) {
            let call = next.remove();
            self.answer(call, Ok(&mut state));
        }
        let is_over = |poll: &mut LongPoll| match state.store.confirmed(poll.ledger) {
            // A bookie does not wait for a ledger that it has never seen.
            Err(Refusal::NoLedger) => true,
            confirmed => poll.until <= now || confirmed.is_ok_and(|last| last > poll.previous),
        };
        for poll in self.polls.extract_if(.., is_over).collect::<Vec<_>>() {
            self.answer(poll.call, Ok(&mut state));
        }
    }

    fn answer(&mut self, call: Box<dyn Call>, state: Result<&mut State, Refusal>) {
        if matches!(call.route(), Route::Adds | Route::Direct) {
            self.bookie.changed.notify_waiters();
        }
        let start = self.unsent.len();
        self.unsent.put_u32(0);
        let backend = state.map(|State { store, behaviour, .. }| Backend { store, behaviour });
        call.answer(backend, &mut self.unsent);
        let length = (self.unsent.len() - start - 4) as u32;
        self.unsent[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;
    use crate::bookie::Queue;
    use crate::jute::{put_bytes, read_frame};

    const EACH: Duration = Duration::from_secs(1);

    /// Sends adds of entries 0 to 4 in v2 to a bookie with room for three.
    async fn overrun() -> (BookieServer, DuplexStream) {
        let adds = Some(Queue { capacity: 3, each: EACH });
        let server = BookieServer::new(Behaviour { adds, ..Behaviour::default() });
        let (mut client, stream) = duplex(1 << 16);
        tokio::spawn(server.clone().serve(stream));
        for entry in 0..5 {
            send(
                &mut client,
                &[&[2, 1, 0, 0], &[0; 20], &[7, entry, -1].map(i64::to_be_bytes).concat()],
            )
            .await;
        }
        (server, client)
    }

    async fn send(client: &mut DuplexStream, parts: &[&[u8]]) {
        let mut frame = Vec::new();
        put_bytes(&mut frame, &parts.concat());
        client.write_all(&frame).await.unwrap();
    }

    /// The status and the entry id of each of the next replies.
    async fn replies(client: &mut DuplexStream, count: usize) -> Vec<(u8, u8)> {
        let mut replies = Vec::new();
        for _ in 0..count {
            replies.push(read_frame(client).await.map(|reply| (reply[7], reply[23])).unwrap());
        }
        replies
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_refuses_and_a_fence_overtakes_it() {
        let (_server, mut client) = overrun().await;
        assert_eq!(replies(&mut client, 3).await, [(106, 3), (106, 4), (0, 0)]);
        send(&mut client, &[&[2, 2, 0, 1], &[7, 0].map(i64::to_be_bytes).concat(), &[0; 20]]).await;
        assert_eq!(replies(&mut client, 3).await, [(0, 0), (104, 1), (104, 2)]);
    }

    #[tokio::test(start_paused = true)]
    async fn queued_adds_outlive_their_connection() {
        let (server, mut client) = overrun().await;
        replies(&mut client, 2).await;
        drop(client);
        tokio::time::sleep(4 * EACH).await;
        assert!(server.store().entries(7).unwrap().eq(0..3));
    }
}
