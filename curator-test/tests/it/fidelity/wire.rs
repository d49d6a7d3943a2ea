//! A client that never retries, pings or reconnects, so that the test sees each message as the
//! server sent it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use bytes::{BufMut, Bytes, BytesMut};
use curator_client::driver::{Request, Response};
use curator_client::protocol::{Hello, Message, Ticket, Welcome, write_request};
use curator_client::{Result, WatchEvent, ZPath, Zxid};
use curator_test::PATIENCE;

pub(super) struct Wire {
    stream: TcpStream,
    pub(super) ticket: Ticket,
    /// The newest change that a reply has named.
    pub(super) zxid: Zxid,
    /// The events that came before the last reply.
    pub(super) events: Vec<WatchEvent>,
}

impl Wire {
    pub(super) fn connect(address: SocketAddr, resume: Option<Ticket>) -> Self {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut out = BytesMut::new();
        Hello { resume, last_zxid: Zxid(0), timeout: PATIENCE * 2, allow_read_only: false }
            .write(&mut out);
        stream.write_all(&out).unwrap();
        let Welcome { ticket, timeout, .. } = Welcome::read(receive(&mut stream)).unwrap();
        assert_eq!(timeout, PATIENCE * 2);
        Self { stream, ticket, zxid: Zxid(0), events: Vec::new() }
    }

    pub(super) fn call(&mut self, request: &Request) -> Result<Response> {
        let mut out = BytesMut::new();
        write_request(1, request, &mut out);
        self.exchange(&out, request)
    }

    /// Sends a request that [`Request`] has no variant for. The reply must have an empty body.
    pub(super) fn call_raw(&mut self, opcode: i32, body: &[u8]) -> Result<Response> {
        let mut out = Vec::new();
        for field in [i32::try_from(body.len()).unwrap() + 8, 1, opcode] {
            out.put_i32(field);
        }
        out.extend(body);
        self.exchange(&out, &Request::RemoveWatches { path: ZPath::root() })
    }

    fn exchange(&mut self, frame: &[u8], request: &Request) -> Result<Response> {
        self.stream.write_all(frame).unwrap();
        self.events.clear();
        loop {
            match Message::read(receive(&mut self.stream), request).unwrap() {
                Message::Event(event) => self.events.push(event.unwrap()),
                Message::Reply { zxid, result, .. } => {
                    self.zxid = zxid;
                    return result;
                }
            }
        }
    }

    #[track_caller]
    pub(super) fn assert_closed(&mut self) {
        assert_eq!(self.stream.read(&mut [0]).unwrap(), 0);
    }
}

pub(super) fn put_path(out: &mut Vec<u8>, path: &ZPath) {
    out.put_i32(path.len().try_into().unwrap());
    out.extend(path.bytes());
}

fn receive(stream: &mut TcpStream) -> Bytes {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut body = vec![0; u32::from_be_bytes(length).try_into().unwrap()];
    stream.read_exact(&mut body).unwrap();
    body.into()
}
