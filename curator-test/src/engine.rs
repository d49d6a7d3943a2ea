//! The controls that real and embedded servers share.

use std::path::Path;

use crate::daemon::Daemon;
use crate::server_thread::ServerThread;

/// What runs a ZooKeeper server or a bookie.
#[derive(Debug)]
pub(crate) enum Engine<T> {
    Jvm(Daemon),
    Embedded(T),
}

impl<T: AsRef<ServerThread>> Engine<T> {
    pub(crate) fn daemon(&self) -> Option<&Daemon> {
        match self {
            Self::Jvm(daemon) => Some(daemon),
            Self::Embedded(_) => None,
        }
    }

    /// Calls `jvm` or `embedded`, whichever fits this server.
    pub(crate) fn either<R>(&self, jvm: fn(&Daemon) -> R, embedded: fn(&ServerThread) -> R) -> R {
        match self {
            Self::Jvm(daemon) => jvm(daemon),
            Self::Embedded(server) => embedded(server.as_ref()),
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        self.daemon().expect("an embedded server has no folder").dir()
    }
}

/// Whether `CURATOR_TEST_SERVER` asks for embedded servers.
pub(crate) fn embedded_is_chosen() -> bool {
    let kind = std::env::var_os("CURATOR_TEST_SERVER").unwrap_or_default();
    match kind.to_string_lossy().trim().to_lowercase().as_str() {
        "" | "real" => false,
        "embedded" => true,
        _ => panic!("CURATOR_TEST_SERVER is {kind:?}; it must be `real` or `embedded`"),
    }
}
