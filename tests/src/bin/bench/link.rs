//! A simulated network link: a relay on loopback that delays every byte by 1 ms.
//!
//! Tokio's timer rounds up to whole milliseconds, which would nearly double the delay. So each
//! direction of a connection has two threads. One reads bytes and notes when they are due, and the
//! other sleeps until then and writes them. Reading goes on during the sleep, so the link adds
//! latency without limiting throughput.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use curator_test::{Framing, Proxy};
use nix::sys::prctl;

use crate::Result;

const DELAY: Duration = Duration::from_millis(1);

/// Each direction of a connection holds at most this many chunks of at most this size.
const CHUNKS_IN_FLIGHT: usize = 1024;
const CHUNK_BYTES: usize = 256 << 10;

/// A relay to one server. Once it is dropped, it accepts no more connections.
pub(crate) struct Link {
    address: SocketAddr,
    switches: Arc<Switches>,
}

struct Switches {
    delays: AtomicBool,
    accepts: AtomicBool,
}

impl Link {
    pub(crate) fn start(server: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let switches = Arc::new(Switches { delays: true.into(), accepts: true.into() });
        let link = Self { address: listener.local_addr()?, switches: Arc::clone(&switches) };
        thread::spawn(move || {
            let is_open = |_: &_| switches.accepts.load(Ordering::SeqCst);
            for client in listener.incoming().take_while(is_open) {
                if let Err(error) = client.and_then(|client| relay(client, server, &switches)) {
                    eprintln!("the link to {server} dropped a connection: {error}");
                }
            }
        });
        Ok(link)
    }

    /// Where clients connect.
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Turns the delay on or off, for open connections too.
    pub(crate) fn set_delayed(&self, delayed: bool) {
        self.switches.delays.store(delayed, Ordering::SeqCst);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.switches.accepts.store(false, Ordering::SeqCst);
        // The connection wakes the accepting thread, which then sees the switch and ends.
        _ = TcpStream::connect(self.address);
    }
}

fn relay(client: TcpStream, server: SocketAddr, switches: &Arc<Switches>) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    forward(client.try_clone()?, server.try_clone()?, Arc::clone(switches))?;
    forward(server, client, Arc::clone(switches))
}

/// Starts the two threads of one direction. They end when either socket is closed.
fn forward(mut from: TcpStream, mut to: TcpStream, switches: Arc<Switches>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, chunks) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let delay = if switches.delays.load(Ordering::SeqCst) { DELAY } else { Duration::ZERO };
            if sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        // By default, Linux lets a sleep last 50 µs longer than asked.
        prctl::set_timerslack(1).expect("a thread may set its own timer slack");
        _ = chunks.iter().try_for_each(|(due, chunk)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&chunk)
        });
        _ = to.shutdown(Shutdown::Write);
    });
    Ok(())
}

/// What a link really does on this machine, measured against a server that echoes.
pub(crate) struct LinkSpeed {
    round_trip: Duration,
    /// Clients reach a bookie through the test kit's proxy and then a link.
    round_trip_with_proxy: Duration,
    megabytes_per_second: f64,
}

impl LinkSpeed {
    pub(crate) fn measure() -> Result<Self> {
        const CONNECTIONS: usize = 3;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let link = Link::start(listener.local_addr()?)?;
        let proxy = Proxy::start(link.address(), Framing::LengthPrefixed);
        thread::spawn(move || {
            listener.incoming().take(CONNECTIONS).try_for_each(|client| {
                let client = client?;
                client.set_nodelay(true)?;
                io::copy(&mut &client, &mut &client).map(drop)
            })
        });
        Ok(Self {
            round_trip: median_round_trip(link.address())?,
            round_trip_with_proxy: median_round_trip(proxy.address())?,
            megabytes_per_second: throughput(link.address())?,
        })
    }
}

impl fmt::Display for LinkSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "The link's median round trip was {:.2?} to ZooKeeper and {:.2?} to a bookie. \
             It carried {:.0} MB/s in both directions at once.",
            self.round_trip, self.round_trip_with_proxy, self.megabytes_per_second
        )
    }
}

fn median_round_trip(echo: SocketAddr) -> io::Result<Duration> {
    let mut stream = TcpStream::connect(echo)?;
    stream.set_nodelay(true)?;
    let mut frame = *b"\0\0\0\x04ping";
    let mut times = [Duration::ZERO; 101];
    for time in &mut times {
        let start = Instant::now();
        stream.write_all(&frame)?;
        stream.read_exact(&mut frame)?;
        *time = start.elapsed();
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn throughput(echo: SocketAddr) -> io::Result<f64> {
    let stream = TcpStream::connect(echo)?;
    let mut sender = stream.try_clone()?;
    let start = Instant::now();
    thread::spawn(move || {
        let chunk = vec![0; CHUNK_BYTES];
        (0..256).try_for_each(|_| sender.write_all(&chunk))?;
        sender.shutdown(Shutdown::Write)
    });
    let echoed = io::copy(&mut &stream, &mut io::sink())?;
    Ok(echoed as f64 / 1e6 / start.elapsed().as_secs_f64())
}
