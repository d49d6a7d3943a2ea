//! Who may do what, and how a client proves who it is.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use sha1::{Digest, Sha1};

bitflags::bitflags! {
    /// What an [`Acl`] entry allows.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Permissions: i32 {
        /// Read the node's data and list its children.
        const READ = 1;
        /// Set the node's data.
        const WRITE = 2;
        /// Create children.
        const CREATE = 4;
        /// Delete children.
        const DELETE = 8;
        /// Set the ACL.
        const ADMIN = 16;
        /// Everything.
        const ALL = 31;
    }
}

/// Someone an ACL can name: a scheme such as `digest`, `sasl`, `x509` or `ip`, and an id in it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The scheme.
    pub scheme: Cow<'static, str>,
    /// The id. In the `digest` scheme it holds a password hash, which `Debug` leaves out.
    pub id: Cow<'static, str>,
}

impl Identity {
    /// Everyone.
    pub const ANYONE: Self = Self { scheme: Cow::Borrowed("world"), id: Cow::Borrowed("anyone") };

    /// Stands for the client that sets the ACL. The server replaces it with every identity that
    /// this client has authenticated as.
    pub const CREATOR: Self = Self { scheme: Cow::Borrowed("auth"), id: Cow::Borrowed("") };

    /// An id in any scheme.
    pub fn new(scheme: impl Into<String>, id: impl Into<String>) -> Self {
        Self { scheme: scheme.into().into(), id: id.into().into() }
    }

    /// Whoever presents [`Auth::digest`] with this user and password.
    pub fn digest(user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        let user = user.as_ref();
        let password = password.as_ref();
        let hash = BASE64_STANDARD.encode(Sha1::digest(format!("{user}:{password}")));
        Self::new("digest", format!("{user}:{hash}"))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = match self.id.split_once(':') {
            Some((user, _hash)) if self.scheme == "digest" => user,
            _ => &self.id,
        };
        f.debug_tuple("Identity").field(&self.scheme).field(&id).finish()
    }
}

/// One entry of a node's access control list.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Acl {
    /// What is allowed.
    pub permissions: Permissions,
    /// Who is allowed to do it.
    pub identity: Identity,
}

impl Acl {
    /// An entry that gives `permissions` to `identity`.
    pub fn new(permissions: Permissions, identity: Identity) -> Self {
        Self { permissions, identity }
    }

    /// The list that lets everyone do everything.
    #[doc(alias = "OPEN_ACL_UNSAFE")]
    pub fn open() -> Vec<Self> {
        vec![Self::new(Permissions::ALL, Identity::ANYONE)]
    }

    /// The list that lets the creator do everything, and others nothing.
    #[doc(alias = "CREATOR_ALL_ACL")]
    pub fn creator_only() -> Vec<Self> {
        vec![Self::new(Permissions::ALL, Identity::CREATOR)]
    }
}

/// Credentials that the client presents on every connection, in every session.
#[doc(alias = "AuthInfo")]
#[derive(Clone, PartialEq, Eq)]
pub struct Auth {
    scheme: String,
    secret: Bytes,
}

impl Auth {
    /// Credentials for any scheme that the servers have a provider for.
    pub fn new(scheme: impl Into<String>, secret: impl Into<Bytes>) -> Self {
        Self { scheme: scheme.into(), secret: secret.into() }
    }

    /// A user and a password. They are sent unencrypted unless the connection uses TLS.
    pub fn digest(user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        Self::new("digest", format!("{}:{}", user.as_ref(), password.as_ref()))
    }

    /// The scheme.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The secret, for a driver to send.
    pub fn secret(&self) -> &Bytes {
        &self.secret
    }
}

impl fmt::Debug for Auth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Auth").field("scheme", &self.scheme).finish_non_exhaustive()
    }
}
