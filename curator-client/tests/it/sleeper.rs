//! A machine with real sockets whose session clock can jump, as it does when a machine sleeps.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use curator_client::host::Stream;
use curator_client::host::simulated::{self, Machine};
use curator_test::PATIENCE;
use parking_lot::Mutex;

/// Stands in for this thread's machine until it is dropped. Make it before any client.
pub(crate) struct Sleeper(Arc<Host>);

struct Host {
    booted: Instant,
    slept: Mutex<Duration>,
    /// A second handle to the newest connection.
    socket: Mutex<Option<TcpStream>>,
}

impl Sleeper {
    pub(crate) fn install() -> Self {
        let host =
            Host { booted: Instant::now(), slept: Mutex::default(), socket: Mutex::default() };
        let host = Arc::new(host);
        simulated::replace(Some(host.clone()));
        Self(host)
    }

    /// Blocks the thread until the newest connection has unread data, and then moves the clock on
    /// by `time`.
    pub(crate) fn sleep_through_reply(&self, time: Duration) {
        let (socket, started) = (self.0.socket.lock(), Instant::now());
        while socket.as_ref().expect("a client has connected").peek(&mut [0]).is_err() {
            assert!(started.elapsed() < PATIENCE, "no reply arrives");
            std::thread::sleep(Duration::from_millis(1));
        }
        self.skip(time);
    }

    /// Moves the clock on by `time`.
    pub(crate) fn skip(&self, time: Duration) {
        *self.0.slept.lock() += time;
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        simulated::replace(None);
    }
}

#[async_trait::async_trait]
impl Machine for Host {
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok((host, port).to_socket_addrs()?.collect())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        let socket = tokio::net::TcpStream::connect(address).await?.into_std()?;
        socket.set_nodelay(true)?;
        *self.socket.lock() = Some(socket.try_clone()?);
        Ok(Box::new(tokio::net::TcpStream::from_std(socket)?))
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn uptime(&self) -> Duration {
        self.booted.elapsed() + *self.slept.lock()
    }
}
