use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;

use crate::error::{Context, Result};
use crate::wait::PATIENCE;

/// These ports lie below the ephemeral ports of Linux and macOS, so no outgoing connection can take
/// the port of a server that is down. Each of them also takes exactly three bytes as a protobuf
/// varint, which lets a proxy replace one by another in a bookie's registration.
const RANGE: Range<u16> = 16_384..32_768;

/// A loopback TCP port that no other user of this crate, in any process, gets while this lives.
///
/// The port itself stays unbound, so a server can take it, stop and take it again.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    /// A UDP socket with the same port number serves as the lock. Every process on the machine sees
    /// it, and the system frees it when this process dies.
    _claim: Option<UdpSocket>,
}

impl Port {
    /// Reserves a free port.
    ///
    /// # Errors
    ///
    /// If no port is free, or sockets cannot be opened.
    pub fn reserve() -> Result<Self> {
        let first = fastrand::u16(RANGE);
        let mut last_error = io::ErrorKind::AddrInUse.into();
        for number in (first..RANGE.end).chain(RANGE.start..first) {
            match Self::claim((Ipv4Addr::LOCALHOST, number).into()) {
                Ok(port) => return Ok(port),
                Err(error) => last_error = error,
            }
        }
        Err(last_error).context("reserve a loopback port")
    }

    /// A port that the user chose. It is not reserved, so binding it may fail.
    pub(crate) fn chosen(number: u16) -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, number).into(), _claim: None }
    }

    fn claim(address: SocketAddr) -> io::Result<Self> {
        let port = Self { address, _claim: Some(UdpSocket::bind(address)?) };
        port.bind()?;
        Ok(port)
    }

    pub(crate) fn bind(&self) -> io::Result<TcpSocket> {
        let socket = TcpSocket::new_v4()?;
        // On Windows this option would let two servers share the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(self.address)?;
        Ok(socket)
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// `127.0.0.1` and the port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Repeats `listen` until it succeeds, on a port that this process has just closed. The port can
/// stay in use for a moment: a child process that another thread is spawning holds a copy of the
/// old listener until it execs.
pub(crate) fn until_free(listen: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match listen() {
            Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(1)),
            outcome => return outcome,
        }
    }
}
