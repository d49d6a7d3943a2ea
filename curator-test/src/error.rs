use std::io;

use curator_client::Outcome;

/// The result of setting up or talking to a test server.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a test server could not be set up or did not answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file, socket or process operation failed.
    #[error("cannot {action}: {source}")]
    Io {
        /// What was being done.
        action: String,
        /// What the operating system said.
        source: io::Error,
    },
    /// A server or tool failed, or ran out of time.
    #[error("{problem}; its log ends with:\n{log}")]
    Process {
        /// What went wrong, and with which program.
        problem: String,
        /// The last lines that the program printed.
        log: String,
    },
    /// The settings describe nothing that can be started.
    #[error("{0}")]
    Settings(String),
    /// ZooKeeper refused a request of a [`Probe`](crate::Probe).
    #[error("ZooKeeper answered a request for {path:?} with error code {code}")]
    Refused {
        /// The path in the request.
        path: String,
        /// ZooKeeper's error code, such as -110 for a node that exists.
        code: i32,
    },
    /// The session is gone, or the password is not its own.
    #[error("the session has expired")]
    SessionExpired,
}

/// The variant of an [`Error`] without its details, for comparing and copying.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// See [`Error::Io`].
    Io,
    /// See [`Error::Process`].
    Process,
    /// See [`Error::Settings`].
    Settings,
    /// See [`Error::Refused`].
    Refused,
    /// See [`Error::SessionExpired`].
    SessionExpired,
}

impl Error {
    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { .. } => ErrorKind::Io,
            Self::Process { .. } => ErrorKind::Process,
            Self::Settings(_) => ErrorKind::Settings,
            Self::Refused { .. } => ErrorKind::Refused,
            Self::SessionExpired => ErrorKind::SessionExpired,
        }
    }

    /// What became of the request. After an I/O error or a failed program it is always unknown,
    /// because this crate does not track how far the request or the program had got.
    pub fn outcome(&self) -> Outcome {
        match self.kind() {
            ErrorKind::Io | ErrorKind::Process => Outcome::Unknown,
            ErrorKind::Settings => Outcome::NotSent,
            ErrorKind::Refused | ErrorKind::SessionExpired => Outcome::Refused,
        }
    }

    /// Whether the failed request may have changed something. This is true whenever the
    /// [outcome](Self::outcome) is unknown, even for a read.
    pub fn may_have_written(&self) -> bool {
        self.outcome() == Outcome::Unknown
    }

    /// An [`Error::Process`] that keeps the last lines of `log`.
    pub fn process(problem: impl Into<String>, log: impl AsRef<str>) -> Self {
        const LINES: usize = 40;
        let problem = problem.into();
        let mut lines: Vec<_> = log.as_ref().lines().collect();
        // Whole stack traces would crowd out the messages, so each keeps only its top frame.
        lines.dedup_by(|line, previous| line.starts_with("\tat ") && previous.starts_with("\tat "));
        Self::Process { problem, log: lines[lines.len().saturating_sub(LINES)..].join("\n") }
    }
}

pub(crate) trait Context<T> {
    /// Names the action that failed, in words that follow "cannot".
    fn context(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.into(), source: source.into() })
    }
}

pub(crate) trait OrPanic<T> {
    /// Like `unwrap`, but prints the message as it is, so that a log keeps its lines.
    fn or_panic(self) -> T;
}

impl<T> OrPanic<T> for Result<T> {
    #[track_caller]
    fn or_panic(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("{error}"),
        }
    }
}
