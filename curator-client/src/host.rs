//! What these crates take from the machine: sockets, names, the time of day and unique ids.
//!
//! Our crates get these things only through this module, so that the simulation of `curator-test`
//! can replace them. A recipe of your own that does the same can be simulated too. Timers come from
//! `tokio::time` and random pauses from `fastrand`, which the simulation controls directly.
//!
//! Without the feature `sim`, each function here is a plain call to the system. With it, a thread
//! still uses the system unless it is running a simulated process.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use uuid::Uuid;

/// A byte stream to a server.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// The addresses of a host name.
///
/// # Errors
/// If the name is not known.
pub async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    #[cfg(feature = "sim")]
    if let Some(machine) = simulated::current() {
        return machine.resolve(host, port);
    }
    Ok(tokio::net::lookup_host((host, port)).await?.collect())
}

/// Opens a TCP connection that sends each write at once.
///
/// # Errors
/// If the connection is refused, or the system gives up.
pub async fn connect(address: SocketAddr) -> io::Result<Box<dyn Stream>> {
    #[cfg(feature = "sim")]
    if let Some(machine) = simulated::current() {
        return machine.connect(address).await;
    }
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(Box::new(socket))
}

/// Connects to the first address of `host` that accepts.
///
/// # Errors
/// The error of [`resolve`], or the error of [`connect`] for the last address.
pub async fn connect_by_name(host: &str, port: u16) -> io::Result<Box<dyn Stream>> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for address in resolve(host, port).await? {
        match connect(address).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// The time of day. It can jump, so measure durations with `tokio::time::Instant`.
pub fn now() -> SystemTime {
    #[cfg(feature = "sim")]
    if let Some(machine) = simulated::current() {
        return machine.now();
    }
    SystemTime::now()
}

/// The time of day, counted from 1970. Zero if the clock is set to an earlier time.
pub fn unix_time() -> Duration {
    now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// A random UUID with hyphens, from the system's source of entropy.
pub fn unique_id() -> String {
    #[cfg(feature = "sim")]
    if simulated::current().is_some() {
        let bytes = fastrand::u128(..).to_be_bytes();
        return uuid::Builder::from_random_bytes(bytes).into_uuid().to_string();
    }
    Uuid::new_v4().hyphenated().encode_lower(&mut Uuid::encode_buffer()).to_owned()
}

/// How a simulator takes the machine's place.
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod simulated {
    use std::cell::RefCell;
    use std::sync::Arc;

    use super::*;

    /// The machine of one simulated process.
    #[async_trait::async_trait]
    pub trait Machine: Send + Sync {
        /// Stands in for [`resolve`].
        fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>>;

        /// Stands in for [`connect`].
        async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>>;

        /// Stands in for [`now`].
        fn now(&self) -> SystemTime;

        /// The clock of sessions and leases. Unlike tokio's, it runs while the machine sleeps.
        fn uptime(&self) -> Duration;
    }

    thread_local! {
        static CURRENT: RefCell<Option<Arc<dyn Machine>>> = const { RefCell::new(None) };
    }

    /// Makes this thread use `machine`, or the real system for `None`. Returns the previous
    /// machine.
    pub fn replace(machine: Option<Arc<dyn Machine>>) -> Option<Arc<dyn Machine>> {
        CURRENT.replace(machine)
    }

    pub(crate) fn current() -> Option<Arc<dyn Machine>> {
        // `try_with`, because a session may be dropped while the thread's local variables are being
        // destroyed.
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }
}
