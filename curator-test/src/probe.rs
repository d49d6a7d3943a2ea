use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::error::{Context, Error, Result};
use crate::jute::{Fields, put_bytes, read_frame};
use crate::wait::PATIENCE;

const SESSION_TIMEOUT_MS: i32 = 120_000;
const CLOSE_SESSION: i32 = -11;
const NO_NODE: i32 = -101;
const NODE_EXISTS: i32 = -110;

/// The id and password with which a client can attach to a ZooKeeper session.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// The session's id.
    pub id: i64,
    /// The password that the server gave with it.
    pub password: Vec<u8>,
}

impl Credentials {
    /// Reads the reply to a handshake; `None` if it grants no session.
    pub(crate) fn granted(reply: &[u8]) -> Option<Self> {
        let mut fields = Fields(reply);
        let (_version, timeout) = (fields.int()?, fields.int()?);
        let (id, password) = (fields.long()?, fields.bytes()?.to_vec());
        (timeout > 0).then_some(Self { id, password })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credentials({:#x})", self.id)
    }
}

/// A bare ZooKeeper session for looking at a server without the client under test.
///
/// It sends one request at a time, and neither pings nor reconnects: its session ends two minutes
/// after its last request. Unlike the servers, it belongs to the runtime that made it.
///
/// Every method fails if the connection breaks, the server refuses the request or no answer comes
/// within [`PATIENCE`].
#[derive(Debug)]
pub struct Probe {
    stream: TcpStream,
    credentials: Credentials,
    xid: i32,
}

impl Probe {
    /// Opens a session on the server at `address`, which may be read-only.
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        Self::attach(address, &Credentials { id: 0, password: vec![0; 16] }).await
    }

    /// Takes over an existing session, whose connection the server then closes.
    pub async fn attach(address: SocketAddr, session: &Credentials) -> Result<Self> {
        let action = format!("open a session on {address}");
        let mut stream = TcpStream::connect(address).await.context(&action)?;
        stream.set_nodelay(true).context(&action)?;
        send(&mut stream, &[&handshake(session)]).await.context(&action)?;
        let reply = receive(&mut stream).await.context(&action)?;
        let credentials = Credentials::granted(&reply).ok_or(Error::SessionExpired)?;
        Ok(Self { stream, credentials, xid: 0 })
    }

    /// The session's id and password.
    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Creates a persistent node that is open to all.
    pub async fn create(&mut self, path: impl AsRef<str>, data: &[u8]) -> Result<()> {
        let path = path.as_ref();
        self.create_with_flags(path, data, 0).await
    }

    /// Creates an ephemeral node that is open to all.
    pub async fn create_ephemeral(&mut self, path: impl AsRef<str>, data: &[u8]) -> Result<()> {
        let path = path.as_ref();
        self.create_with_flags(path, data, 1).await
    }

    /// Creates whichever ancestors of `path` are missing.
    pub async fn create_parents(&mut self, path: impl AsRef<str>) -> Result<()> {
        let path = path.as_ref();
        for (end, _) in path.match_indices('/').skip(1) {
            match self.create(&path[..end], b"").await {
                Ok(()) | Err(Error::Refused { code: NODE_EXISTS, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn create_with_flags(&mut self, path: &str, data: &[u8], flags: i32) -> Result<()> {
        let mut rest = Vec::new();
        put_bytes(&mut rest, data);
        rest.put_i32(1); // One ACL entry,
        rest.put_i32(31); // with all permissions.
        put_bytes(&mut rest, b"world");
        put_bytes(&mut rest, b"anyone");
        rest.put_i32(flags);
        self.call(1, Some(path), &rest).await.map(drop)
    }

    /// Deletes a node, and says whether it was there.
    pub async fn delete(&mut self, path: impl AsRef<str>) -> Result<bool> {
        let path = path.as_ref();
        let any_version = (-1_i32).to_be_bytes();
        Ok(self.on_node(2, path, &any_version, |_| Some(())).await?.is_some())
    }

    /// A node's data, or `None` if there is no such node.
    pub async fn data(&mut self, path: impl AsRef<str>) -> Result<Option<Vec<u8>>> {
        let path = path.as_ref();
        self.on_node(4, path, &[0], |reply| Some(reply.bytes()?.to_vec())).await
    }

    /// The sorted names of a node's children; none if there is no such node.
    pub async fn children(&mut self, path: impl AsRef<str>) -> Result<Vec<String>> {
        let path = path.as_ref();
        let names = |reply: &mut Fields| (0..reply.int()?).map(|_| reply.string()).collect();
        let mut names: Vec<_> = self.on_node(8, path, &[0], names).await?.unwrap_or_default();
        names.sort();
        Ok(names)
    }

    /// Leaves a one-shot watch on a node, present or not. The probe ignores its event.
    pub async fn watch(&mut self, path: impl AsRef<str>) -> Result<()> {
        let path = path.as_ref();
        self.on_node(3, path, &[1], |_| Some(())).await.map(drop)
    }

    /// Waits until this server has caught up with its leader.
    pub async fn sync(&mut self) -> Result<()> {
        self.call(9, Some("/"), &[]).await.map(drop)
    }

    /// Ends the session.
    pub async fn close(mut self) -> Result<()> {
        self.call(CLOSE_SESSION, None, &[]).await.map(drop)
    }

    async fn on_node<T>(
        &mut self,
        opcode: i32,
        path: &str,
        rest: &[u8],
        read: impl FnOnce(&mut Fields) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.call(opcode, Some(path), rest).await {
            Ok(reply) => complete(read(&mut Fields(&reply))).map(Some),
            Err(Error::Refused { code: NO_NODE, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn call(&mut self, opcode: i32, path: Option<&str>, rest: &[u8]) -> Result<Vec<u8>> {
        self.xid += 1;
        let mut request = Vec::new();
        request.put_i32(self.xid);
        request.put_i32(opcode);
        if let Some(path) = path {
            put_bytes(&mut request, path.as_bytes());
        }
        request.put_slice(rest);
        send(&mut self.stream, &[&request]).await.context("send a request")?;
        loop {
            let reply = receive(&mut self.stream).await.context("read a reply")?;
            let mut fields = Fields(&reply);
            let (xid, _zxid, code) = (fields.int(), fields.long(), complete(fields.int())?);
            match code {
                _ if xid != Some(self.xid) => {}
                0 => return Ok(fields.0.to_vec()),
                _ => return Err(Error::Refused { path: path.unwrap_or_default().into(), code }),
            }
        }
    }
}

fn complete<T>(field: Option<T>) -> Result<T> {
    field.ok_or(io::ErrorKind::UnexpectedEof).context("decode a reply")
}

/// Takes a session over and closes it. Both requests go out in one write, so that the session's
/// client has little time to take it back. The server may never answer, so the caller must check
/// whether the session has ended.
pub(crate) async fn try_to_close(address: SocketAddr, session: &Credentials) {
    let close = [1, CLOSE_SESSION].map(i32::to_be_bytes).concat();
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        send(&mut stream, &[&handshake(session), &close]).await?;
        stream.read_to_end(&mut Vec::new()).await
    };
    _ = timeout(Duration::from_secs(2), exchange).await;
}

fn handshake(session: &Credentials) -> Vec<u8> {
    let mut hello = vec![0; 12]; // The protocol's version and the last zxid seen.
    hello.put_i32(SESSION_TIMEOUT_MS);
    hello.put_i64(session.id);
    put_bytes(&mut hello, &session.password);
    hello.put_u8(1); // A read-only server will do.
    hello
}

async fn send(stream: &mut TcpStream, bodies: &[&[u8]]) -> io::Result<()> {
    let mut frames = Vec::new();
    bodies.iter().for_each(|body| put_bytes(&mut frames, body));
    stream.write_all(&frames).await
}

async fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    timeout(PATIENCE, read_frame(stream)).await?
}
