//! Guards that exclude every other holder, and the tokens that order them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Guard, OwnedNode};

/// A number that is higher for each later exclusive holder of a path.
///
/// Send it with every write to another store, and let that store refuse a token lower than the
/// highest it has seen. Tokens of different paths say nothing about each other.
///
/// It is the `czxid` of the holder's node, so a Java peer can read its own. Unlike the node's
/// sequence number, it does not start again when the path is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FencingToken(i64);

impl FencingToken {
    /// The token of the holder of `node`, for use in your own recipe. Tokens rise only if the
    /// recipe admits holders in the order in which their nodes were created.
    pub fn of(node: &OwnedNode) -> Self {
        Self(node.czxid().0)
    }

    /// The token as a number, which is positive.
    pub fn get(self) -> i64 {
        self.0
    }
}

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Makes a tuple struct whose first field is a [`Guard`] usable as one.
macro_rules! guard_wrapper {
    (exclusive $wrapper:ty) => {
        $crate::guard::guard_wrapper!($wrapper);
        $crate::guard::guard_wrapper!(fencing_token $wrapper);
    };
    (fencing_token $wrapper:ty) => {
        impl $wrapper {
            /// A number that is higher than that of every earlier exclusive holder of the path.
            pub fn fencing_token(&self) -> $crate::guard::FencingToken {
                $crate::guard::FencingToken::of(&self.0.owned_nodes()[0])
            }
        }
    };
    (conversions $wrapper:ty) => {
        impl std::ops::Deref for $wrapper {
            type Target = $crate::guard::Guard;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl From<$wrapper> for $crate::guard::Guard {
            fn from(wrapper: $wrapper) -> Self {
                wrapper.0
            }
        }
    };
    ($wrapper:ty) => {
        impl $wrapper {
            /// See [`Guard::release`](crate::guard::Guard::release).
            pub async fn release(self) -> $crate::Result<()> {
                self.0.release().await
            }
        }

        $crate::guard::guard_wrapper!(conversions $wrapper);
    };
}

pub(crate) use guard_wrapper;

/// The [`Guard`] of a lock that has only one holder at a time. It also has a [`FencingToken`].
#[doc(alias = "MutexGuard")]
#[derive(Debug)]
#[must_use = "dropping a guard releases it"]
pub struct ExclusiveGuard(pub(crate) Guard);

guard_wrapper!(exclusive ExclusiveGuard);

impl ExclusiveGuard {
    /// Wraps a guard of your own recipe, which must admit one holder at a time. The token is
    /// [that of](FencingToken::of) the guard's first node.
    pub fn new(guard: Guard) -> Self {
        Self(guard)
    }
}
