//! The least that a client can do: a bare socket with no timeouts, retries, leases or clean-up.

use std::collections::VecDeque;

use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Harness, Meter, SESSION_TIMEOUT};
use crate::workload::{Job, NODE_DATA, READS_IN_FLIGHT};
use crate::{Result, expect_eq};

const CREATE: i32 = 1;
const DELETE: i32 = 2;
const GET_DATA: i32 = 4;
const GET_CHILDREN: i32 = 8;
const NO_NODE: i32 = -101;

/// The end of a create request: no data, one ACL that lets anyone do anything, and the mode
/// "ephemeral and sequential".
const LOCK_NODE: &[u8] = b"\0\0\0\0\0\0\0\x01\0\0\0\x1f\0\0\0\x05world\0\0\0\x06anyone\0\0\0\x03";
const ANY_VERSION: &[u8] = &[0xff; 4];
const WATCH: &[u8] = &[1];
const NO_WATCH: &[u8] = &[0];

pub(super) async fn serve(mut harness: Harness, job: Job, address: &str) -> Result {
    loop {
        let path = harness.subject().await?;
        // These sessions send no pings and would expire between rounds, so each round opens new ones.
        let mut sockets =
            try_join_all((0..job.contenders()).map(|_| Socket::connect(address))).await?;
        let round = async |meter: &Meter| match job {
            Job::Read => sockets[0].read(&path, meter).await,
            _ => {
                meter
                    .contend(&mut sockets, async |socket| socket.lock_and_unlock(&path).await)
                    .await
            }
        };
        harness.run(round).await?;
    }
}

struct Socket {
    stream: BufReader<TcpStream>,
    unsent: Vec<u8>,
    frame: Vec<u8>,
}

impl Socket {
    async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let timeout = i32::try_from(SESSION_TIMEOUT.as_millis())?;
        // The length, version, last zxid, timeout, session id and an empty password.
        let hello = [44, 0, 0, 0, timeout, 0, 0, 16, 0, 0, 0, 0];
        let unsent = hello.into_iter().flat_map(i32::to_be_bytes).collect();
        let stream = BufReader::with_capacity(64 << 10, stream);
        let mut socket = Self { stream, unsent, frame: Vec::new() };
        socket.receive().await?;
        Ok(socket)
    }

    fn queue(&mut self, operation: i32, path: &str, rest: &[u8]) {
        let header = [(12 + path.len() + rest.len()) as i32, 1, operation, path.len() as i32];
        self.unsent.extend_from_slice(header.map(i32::to_be_bytes).as_flattened());
        self.unsent.extend_from_slice(path.as_bytes());
        self.unsent.extend_from_slice(rest);
    }

    /// Returns the next frame's error code and body. Sends what is queued before it has to wait.
    async fn receive(&mut self) -> Result<(i32, &[u8])> {
        if self.stream.buffer().is_empty() {
            self.stream.write_all(&self.unsent).await?;
            self.unsent.clear();
        }
        let length = self.stream.read_u32().await?;
        self.frame.resize(length as usize, 0);
        self.stream.read_exact(&mut self.frame).await?;
        let mut body = &self.frame[12..];
        Ok((int(&mut body), body))
    }

    async fn reply(&mut self) -> Result<&[u8]> {
        let (code, body) = self.receive().await?;
        expect_eq("error code", code, 0).map(|()| body)
    }

    async fn read(&mut self, path: &str, meter: &Meter) -> Result {
        let (mut starts, mut in_flight) = (meter.starts().fuse(), VecDeque::new());
        loop {
            for start in starts.by_ref().take(READS_IN_FLIGHT - in_flight.len()) {
                self.queue(GET_DATA, path, NO_WATCH);
                in_flight.push_back(start);
            }
            let Some(start) = in_flight.pop_front() else { return Ok(()) };
            expect_eq("data", bytes(&mut self.reply().await?), NODE_DATA)?;
            meter.record(start);
        }
    }

    async fn lock_and_unlock(&mut self, path: &str) -> Result {
        self.queue(CREATE, &format!("{path}/lock-"), LOCK_NODE);
        self.queue(GET_CHILDREN, path, NO_WATCH);
        let own = str::from_utf8(bytes(&mut self.reply().await?))?.to_owned();
        loop {
            let mut listing = self.reply().await?;
            let names = (0..int(&mut listing)).map(|_| bytes(&mut listing));
            let ahead = names.filter(|&name| name < &own.as_bytes()[path.len() + 1..]).max();
            let Some(ahead) = ahead else { break };
            let ahead = format!("{path}/{}", str::from_utf8(ahead)?);
            self.queue(GET_DATA, &ahead, WATCH);
            if self.receive().await?.0 != NO_NODE {
                // The next frame is the watch event, because no request is in flight.
                self.reply().await?;
            }
            self.queue(GET_CHILDREN, path, NO_WATCH);
        }
        self.queue(DELETE, &own, ANY_VERSION);
        self.reply().await.map(drop)
    }
}

fn int(body: &mut &[u8]) -> i32 {
    let (number, rest) = body.split_first_chunk().expect("the server sends whole replies");
    *body = rest;
    i32::from_be_bytes(*number)
}

fn bytes<'a>(body: &mut &'a [u8]) -> &'a [u8] {
    let length = int(body) as usize;
    body.split_off(..length).expect("the server sends whole replies")
}
