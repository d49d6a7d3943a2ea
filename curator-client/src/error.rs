//! What went wrong, and what that means for the request.

use std::fmt;
use std::sync::Arc;

use crate::ZPath;

/// A result whose error is [`Error`] unless it names another.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as returned by the traits that users implement.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A failed call. [`kind`](Self::kind) says why, [`outcome`](Self::outcome) whether it took effect.
///
/// An error is *in doubt* if the call failed, but its write [may have been
/// applied](Self::may_have_written) all the same. For example, the connection broke before the
/// reply came.
///
/// An error that is made from an error in doubt is in doubt too, whether by
/// [`recast`](Self::recast), [`with_source`](Self::with_source) or [`after`](Self::after). So
/// wrapping an error cannot hide a possible write. Only [`settled`](Self::settled) removes the
/// doubt.
#[derive(Clone, Debug)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    kind: ErrorKind,
    outcome: Outcome,
    path: Option<ZPath>,
    detail: Option<String>,
    operation: Option<usize>,
    may_have_written: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// What became of a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The server said no. Nothing changed.
    Refused,
    /// The request was never sent, or is known not to have been applied. Nothing changed, and
    /// nothing will.
    NotSent,
    /// The request was sent and no answer came. A write may have been applied, or may still be.
    Unknown,
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The node, or the parent of a node to create, does not exist.
    #[error("no such node")]
    NoNode,
    /// The node to create exists.
    #[error("the node already exists")]
    NodeExists,
    /// The node's version is not the expected one.
    #[error("the node has another version")]
    BadVersion,
    /// The node to delete has children.
    #[error("the node has children")]
    NotEmpty,
    /// The parent of the node to create is ephemeral.
    #[error("an ephemeral node cannot have children")]
    NoChildrenForEphemerals,
    /// An ACL forbids the operation.
    #[error("permission denied")]
    NoAuth,
    /// The ACL is empty or malformed, or names the creator of an unauthenticated session.
    #[error("invalid ACL")]
    InvalidAcl,
    /// A hard quota forbids the write.
    #[error("quota exceeded")]
    QuotaExceeded,
    /// The server has no quorum and takes no writes.
    #[error("the server is read-only")]
    ReadOnly,
    /// The watch does not exist, or was removed before it fired.
    #[error("no such watch")]
    NoWatch,
    /// The servers do not allow reconfiguration (`reconfigEnabled`).
    #[error("reconfiguration is disabled on the servers")]
    ReconfigDisabled,
    /// Another reconfiguration has not finished.
    #[error("another reconfiguration is in progress")]
    ReconfigInProgress,
    /// Too few members of the new configuration are up to date.
    #[error("the new configuration has no quorum")]
    NewConfigNoQuorum,
    /// An error code that has no variant here.
    #[error("the server answered with error {0}")]
    Server(i32),
    /// The connection broke.
    #[error("the connection was lost")]
    ConnectionLoss,
    /// The session that the call belongs to has ended.
    #[error("the session was lost")]
    SessionLost,
    /// The server or the client's own queue has too much work.
    #[error("too many requests are waiting")]
    Overloaded,
    /// The deadline passed.
    #[error("timed out")]
    Timeout,
    /// The client is closed.
    #[error("the client is closed")]
    Closed,
    /// The server rejected the credentials, or demands some.
    #[error("authentication failed")]
    Authentication,
    /// A request or a reply is over its limit.
    #[error("{size} bytes are over the limit of {limit} bytes")]
    TooLarge {
        /// The size, or as much of it as was seen.
        size: usize,
        /// The limit that it exceeds.
        limit: usize,
    },
    /// The text is not a ZooKeeper path.
    #[error("invalid path")]
    InvalidPath,
    /// The text is not a connect string.
    #[error("invalid connect string")]
    InvalidConnectString,
    /// An argument or a setting makes no sense.
    #[error("invalid argument")]
    InvalidArgument,
    /// A node's data could not be encoded or decoded.
    #[error("invalid data")]
    InvalidData,
    /// The chroot of the connect string does not exist.
    #[error("the chroot does not exist")]
    ChrootMissing,
    /// The lock or leadership that guards a transaction is gone.
    #[error("the guard was lost")]
    GuardLost,
    /// The client's schemas forbid the operation.
    #[error("the schema forbids it")]
    SchemaViolation,
    /// The driver or the server cannot do this safely.
    #[error("unsupported")]
    Unsupported,
}

impl ErrorKind {
    /// Whether the same call may succeed later, with nothing else changed.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn is_transient(self) -> bool {
        match self {
            Self::ConnectionLoss | Self::SessionLost | Self::Overloaded => true,
            Self::NoNode
            | Self::NodeExists
            | Self::BadVersion
            | Self::NotEmpty
            | Self::NoChildrenForEphemerals
            | Self::NoAuth
            | Self::InvalidAcl
            | Self::QuotaExceeded
            | Self::ReadOnly
            | Self::NoWatch
            | Self::ReconfigDisabled
            | Self::ReconfigInProgress
            | Self::NewConfigNoQuorum
            | Self::Server(_)
            | Self::Timeout
            | Self::Closed
            | Self::Authentication
            | Self::TooLarge { .. }
            | Self::InvalidPath
            | Self::InvalidConnectString
            | Self::InvalidArgument
            | Self::InvalidData
            | Self::ChrootMissing
            | Self::GuardLost
            | Self::SchemaViolation
            | Self::Unsupported => false,
        }
    }

    /// Whether an outage may have caused the error. Work that has no deadline should then wait, and
    /// try again.
    pub fn is_outage(self) -> bool {
        self.is_transient() || matches!(self, Self::Timeout | Self::ReadOnly)
    }
}

/// Turns one kind of error into `None`, as in `unless(ErrorKind::NoNode, read.await)?`.
pub fn unless<T>(kind: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        other => other.map(Some),
    }
}

impl Error {
    /// An error with nothing but its kind and outcome.
    pub fn new(kind: ErrorKind, outcome: Outcome) -> Self {
        Self(Box::new(Parts {
            kind,
            outcome,
            path: None,
            detail: None,
            operation: None,
            may_have_written: false,
            source: None,
        }))
    }

    /// An error found before anything was sent.
    pub fn not_sent(kind: ErrorKind, detail: impl Into<String>) -> Self {
        Self::new(kind, Outcome::NotSent).with_detail(detail)
    }

    /// The error that a code in a server's reply stands for.
    pub fn from_code(code: i32) -> Self {
        use ErrorKind as Kind;
        let refused = |kind| Self::new(kind, Outcome::Refused);
        match code {
            -101 => refused(Kind::NoNode),
            -102 => refused(Kind::NoAuth),
            -103 => refused(Kind::BadVersion),
            -108 => refused(Kind::NoChildrenForEphemerals),
            -110 => refused(Kind::NodeExists),
            -111 => refused(Kind::NotEmpty),
            -112 | -12 => refused(Kind::SessionLost),
            -114 => refused(Kind::InvalidAcl),
            -115 => refused(Kind::Authentication),
            -118 => refused(Kind::ConnectionLoss).with_detail("the session has moved"),
            -119 => refused(Kind::ReadOnly),
            -120 => refused(Kind::Unsupported).with_detail("ephemeral nodes in a local session"),
            -121 => refused(Kind::NoWatch),
            -123 => refused(Kind::ReconfigDisabled),
            -124 => refused(Kind::Authentication).with_detail("the server demands credentials"),
            -125 => refused(Kind::QuotaExceeded),
            -127 => refused(Kind::Overloaded),
            -6 => refused(Kind::Unsupported).with_detail(
                "the server does not implement this (TTL nodes need `extendedTypesEnabled`, and \
                 `who_am_i` needs ZooKeeper 3.7)",
            ),
            -8 => refused(Kind::InvalidArgument),
            -13 => refused(Kind::NewConfigNoQuorum),
            -14 => refused(Kind::ReconfigInProgress),
            -4 | -7 | -122 => Self::new(Kind::ConnectionLoss, Outcome::Unknown),
            // A server may report an internal fault after it has applied the request, so the
            // outcome is unknown.
            _ => Self::new(Kind::Server(code), Outcome::Unknown),
        }
    }

    /// Why the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What became of the request.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// The path concerned, without the chroot or the namespace.
    pub fn path(&self) -> Option<&ZPath> {
        self.0.path.as_ref()
    }

    /// The position of the operation that failed a transaction.
    pub fn operation(&self) -> Option<usize> {
        self.0.operation
    }

    /// Whether the call was a write that may have been applied.
    pub fn may_have_written(&self) -> bool {
        self.0.may_have_written
    }

    /// Wraps this error in an error of another `kind`. The new error has the same path, outcome and
    /// doubt.
    #[must_use]
    pub fn recast(self, kind: ErrorKind) -> Self {
        let mut error = Self::new(kind, self.outcome());
        error.0.path.clone_from(&self.0.path);
        error.with_source(self)
    }

    /// Names the path concerned.
    #[must_use]
    pub fn with_path(mut self, path: ZPath) -> Self {
        self.0.path = Some(path);
        self
    }

    /// Adds an explanation for people.
    #[must_use]
    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        self.0.detail = Some(match self.0.detail.take() {
            Some(earlier) => format!("{earlier}; {detail}"),
            None => detail,
        });
        self
    }

    /// Sets the cause, which becomes part of the message. If the first [`Error`] in the chain of
    /// causes is in doubt, this error is in doubt too.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let first: &dyn std::error::Error = &*source;
        let mut causes = std::iter::successors(Some(first), |cause| cause.source());
        if let Some(cause) = causes.find_map(|cause| cause.downcast_ref::<Self>()) {
            self = self.after(cause);
        }
        self.0.source = Some(source.into());
        self
    }

    /// Sets or clears the position of the operation that failed a transaction.
    #[must_use]
    pub fn with_operation(mut self, index: Option<usize>) -> Self {
        self.0.operation = index;
        self
    }

    /// Marks the error as in doubt: the call's write may have been applied, or may still be.
    #[must_use]
    pub fn in_doubt(mut self) -> Self {
        (self.0.outcome, self.0.may_have_written) = (Outcome::Unknown, true);
        self
    }

    /// Marks this error as in doubt if `earlier`, the error of a previous attempt of the same call,
    /// was in doubt.
    #[must_use]
    pub fn after<'a>(self, earlier: impl Into<Option<&'a Self>>) -> Self {
        if earlier.into().is_some_and(Self::may_have_written) { self.in_doubt() } else { self }
    }

    /// Removes the doubt. Call this once it is proven that the write was not applied, and never
    /// will be.
    #[must_use]
    pub fn settled(mut self) -> Self {
        if self.0.outcome == Outcome::Unknown {
            (self.0.outcome, self.0.may_have_written) = (Outcome::NotSent, false);
        }
        self
    }
}

impl Error {
    /// The kind, the detail and the causes. It names the path unless that is `known_path`, which the
    /// message of an enclosing error has named already.
    fn describe(&self, known_path: Option<&ZPath>) -> String {
        let mut parts = Vec::new();
        parts.extend(self.path().filter(|&path| Some(path) != known_path).map(ZPath::to_string));
        parts.push(self.kind().to_string());
        parts.extend(self.0.detail.clone());
        for cause in std::iter::successors(std::error::Error::source(self), |&it| it.source()) {
            if let Some(ours) = cause.downcast_ref::<Self>() {
                parts.push(ours.describe(self.path().or(known_path)));
                break;
            }
            // Many errors repeat the message of their source, and a detail may quote it too.
            let message = cause.to_string();
            if !parts.last().is_some_and(|last| last.contains(&message)) {
                parts.push(message);
            }
        }
        parts.join(": ")
    }
}

/// The whole message, including the causes that [`source`](std::error::Error::source) returns.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(index) = self.0.operation {
            write!(f, "operation {index} of the transaction: ")?;
        }
        f.write_str(&self.describe(None))?;
        if self.may_have_written() {
            f.write_str(" (outcome unknown: the write may have been applied)")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
