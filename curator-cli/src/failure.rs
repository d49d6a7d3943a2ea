//! How a command ends: its exit code, and what it says on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use curator_recipes::ErrorKind;
use ledger_client::admin::disk::DiskError;
use ledger_client::dlog::DlogError;
use rustix::process::Signal;

use crate::escape;

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// The documented exit codes. Scripts depend on their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Success,
    Failed,
    Usage,
    NotFound,
    Conflict,
    Unavailable,
    Denied,
    InDoubt,
    NotConfirmed,
    DataLost,
    TimedOut,
    Lost,
    CannotRun,
    NoSuchProgram,
    /// The status of the command that `lock` or `elect` ran.
    Status(u8),
    Signal(i32),
}

impl Exit {
    pub(crate) const INTERRUPTED: Self = Self::Signal(Signal::INT.as_raw());

    pub(crate) const HELP: &str = "\
Exit codes:
  0 success        1 other failure   2 bad arguments   3 not found       4 conflict
  5 unavailable    6 access denied   7 outcome unknown 8 not confirmed   9 data lost
  124 --timeout passed               125 lock lost or writer fenced
  126 cannot run CMD                 127 CMD not found                   128+N signal N";

    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed => 1,
            Self::Usage => 2,
            Self::NotFound => 3,
            Self::Conflict => 4,
            Self::Unavailable => 5,
            Self::Denied => 6,
            Self::InDoubt => 7,
            Self::NotConfirmed => 8,
            Self::DataLost => 9,
            Self::TimedOut => 124,
            Self::Lost => 125,
            Self::CannotRun => 126,
            Self::NoSuchProgram => 127,
            Self::Status(status) => status,
            Self::Signal(number) => 128 | number as u8,
        }
    }

    fn of_zookeeper(error: &curator_recipes::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            _ if error.may_have_written() => Self::InDoubt,
            NoNode | ChrootMissing => Self::NotFound,
            NodeExists | BadVersion | NotEmpty => Self::Conflict,
            NoAuth | Authentication => Self::Denied,
            ConnectionLoss | SessionLost | Overloaded | Timeout | ReadOnly => Self::Unavailable,
            InvalidPath | InvalidConnectString | InvalidArgument | InvalidAcl => Self::Usage,
            GuardLost => Self::Lost,
            _ => Self::Failed,
        }
    }

    fn of_ledger(error: &ledger_client::Error) -> Self {
        use ledger_client::ErrorKind::*;
        match error.reason() {
            ledger_client::Error::ZooKeeper(error) => Self::of_zookeeper(error),
            // `--timeout` has passed before a stream's lock was free.
            ledger_client::Error::Dlog(DlogError::Locked { .. }) => Self::TimedOut,
            _ => match error.kind() {
                InvalidArgument => Self::Usage,
                NotFound | Truncated => Self::NotFound,
                Conflict => Self::Conflict,
                Unavailable => Self::Unavailable,
                Denied => Self::Denied,
                DataLost => Self::DataLost,
                Fenced => Self::Lost,
                _ => Self::Failed,
            },
        }
    }
}

/// Why a command stopped early.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) exit: Exit,
    message: Option<String>,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: Some(message.to_string()) }
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(Exit::Usage, message)
    }

    /// A failure with no message, for when the cause has already been printed.
    pub(crate) fn silent(exit: Exit) -> Self {
        Self { exit, message: None }
    }

    pub(crate) fn signalled(signal: Signal) -> Self {
        Self::silent(Exit::Signal(signal.as_raw()))
    }

    /// Puts `what` before the message.
    pub(crate) fn about(self, what: impl Display) -> Self {
        Self { message: self.message.map(|message| format!("{what}: {message}")), ..self }
    }

    pub(crate) fn report(self) -> ExitCode {
        if let Some(message) = self.message {
            print_to_stderr(message);
        }
        self.exit.code().into()
    }
}

/// Turns the silent success of a closed stdout into the exit code of SIGPIPE. Commands use this
/// when they have work left undone, such as input that is not yet written.
pub(crate) fn fail_on_closed_pipe(failure: Failure) -> Failure {
    if failure.exit == Exit::Success { Failure::signalled(Signal::PIPE) } else { failure }
}

/// Writes a line to stderr. It is escaped even if stderr is a file, because people read log files
/// on terminals too.
pub(crate) fn print_to_stderr(message: impl Display) {
    let mut message = message.to_string();
    // The libraries' messages name their own settings, so add the option that sets each of them.
    for setting in ["max_frame_size", "max_request_bytes", "max_reply_bytes"] {
        if message.contains(setting) {
            message += &format!(" (the option is --{})", setting.replace('_', "-"));
        }
    }
    let line = format!("curatorctl: {}\n", escape::line(message.as_bytes()));
    _ = io::stderr().write_all(line.as_bytes());
}

impl From<curator_recipes::Error> for Failure {
    fn from(error: curator_recipes::Error) -> Self {
        Self::new(Exit::of_zookeeper(&error), error.to_string())
    }
}

impl From<ledger_client::Error> for Failure {
    fn from(error: ledger_client::Error) -> Self {
        Self::new(Exit::of_ledger(&error), error)
    }
}

impl From<DiskError> for Failure {
    fn from(error: DiskError) -> Self {
        ledger_client::Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Exit::Failed, error)
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}
