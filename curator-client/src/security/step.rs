//! The types that all SASL mechanisms share.

use std::fmt;

/// The kind of server that the client authenticates to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service {
    /// A ZooKeeper server.
    ZooKeeper,
    /// A BookKeeper bookie.
    Bookie,
}

/// What follows a token from the server.
#[derive(PartialEq, Eq)]
pub enum Step {
    /// Send this, and pass the answer to `Conversation::step`.
    Send(Vec<u8>),
    /// The server has proven itself. Send this last token. The server answers with no token, but
    /// may still refuse us.
    SendLast(Vec<u8>),
    /// Both sides have proven themselves.
    Done,
}

/// A password can be guessed from a token, so none is shown.
impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send(_) => "Send(..)",
            Self::SendLast(_) => "SendLast(..)",
            Self::Done => "Done",
        })
    }
}
