//! Paths that the server is known to accept.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, ErrorKind, Result};

/// A valid absolute znode path. Cloning is cheap.
///
/// ```
/// # use curator_client::ZPath;
/// let path = ZPath::new("/locks")?.child("invoice")?;
/// assert_eq!(path, "/locks/invoice");
/// assert!(ZPath::new("/locks/../x").is_err());
/// # curator_client::Result::<()>::Ok(())
/// ```
#[doc(alias = "ZKPaths")]
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ZPath(Arc<str>);

impl ZPath {
    /// Checks `path` by ZooKeeper's rules.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], saying which rule it breaks.
    pub fn new(path: impl AsRef<str>) -> Result<Self> {
        let path = path.as_ref();
        match path.strip_prefix('/') {
            None => Err(invalid(path, "does not start with a slash")),
            Some("") => Ok(Self::root()),
            Some(names) => match names.split('/').find_map(flaw) {
                Some(flaw) => Err(invalid(path, flaw)),
                None => Ok(Self(path.into())),
            },
        }
    }

    /// Reads a prefix as settings give it: white space around it and spare slashes do not count.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn from_setting(text: impl AsRef<str>) -> Result<Self> {
        let text = text.as_ref();
        let names: Vec<_> = text.trim().split('/').filter(|name| !name.is_empty()).collect();
        Self::new(format!("/{}", names.join("/")))
    }

    /// The path `/`.
    pub fn root() -> Self {
        static ROOT: LazyLock<ZPath> = LazyLock::new(|| ZPath("/".into()));
        ROOT.clone()
    }

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `/`.
    pub fn is_root(&self) -> bool {
        self.0.len() == 1
    }

    /// The last segment; empty for the root.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The path without its last segment; `None` for the root.
    pub fn parent(&self) -> Option<Self> {
        match self.0.rsplit_once('/')? {
            (_, "") => None,
            ("", _) => Some(Self::root()),
            (parent, _) => Some(Self(parent.into())),
        }
    }

    /// The path of the child called `name`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`] unless `name` is one valid segment.
    pub fn child(&self, name: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        match flaw(name) {
            Some(flaw) => Err(invalid(name, flaw)),
            None => Ok(Self([self.as_prefix(), "/", name].concat().into())),
        }
    }

    /// The path that `below` has when this path is its root.
    pub fn join(&self, below: &Self) -> Self {
        if self.is_root() {
            below.clone()
        } else if below.is_root() {
            self.clone()
        } else {
            Self([self.as_str(), below].concat().into())
        }
    }

    /// Whether this is `ancestor` or lies below it.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        self.0
            .strip_prefix(ancestor.as_prefix())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Undoes [`join`](Self::join); `None` unless this path is within `ancestor`.
    pub fn relative_to(&self, ancestor: &Self) -> Option<Self> {
        if ancestor.is_root() {
            return Some(self.clone());
        }
        self.is_within(ancestor).then(|| match &self.0[ancestor.len()..] {
            "" => Self::root(),
            rest => Self(rest.into()),
        })
    }

    /// The text to which a slash and a name can be appended.
    pub(crate) fn as_prefix(&self) -> &str {
        if self.is_root() { "" } else { self }
    }
}

/// The rule that a segment breaks, if any.
fn flaw(name: &str) -> Option<&'static str> {
    // The server checks UTF-16 units and bans surrogates, hence everything above U+FFFF.
    let banned = |c: char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    match name {
        "" => Some("has an empty name (a doubled or trailing slash)"),
        "." | ".." => Some("has a relative name (`.` or `..`)"),
        _ if is_plain(name) => None,
        _ if name.contains('/') => Some("is a name, so it cannot contain a slash"),
        _ if name.contains(banned) => Some(
            "has a character that ZooKeeper forbids (control, private use, or from U+FFF0 up, \
             such as an emoji)",
        ),
        _ => None,
    }
}

/// Whether a name is printable ASCII without a slash. With no early exit, this is vectorised.
fn is_plain(name: &str) -> bool {
    name.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'.' | b'0'..=b'~'))
}

fn invalid(text: &str, flaw: &str) -> Error {
    Error::not_sent(ErrorKind::InvalidPath, format!("{text:?} {flaw}"))
}

impl Deref for ZPath {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for ZPath {
    fn as_ref(&self) -> &str {
        self
    }
}

impl Borrow<str> for ZPath {
    fn borrow(&self) -> &str {
        self
    }
}

impl FromStr for ZPath {
    type Err = Error;

    fn from_str(path: &str) -> Result<Self> {
        Self::new(path)
    }
}

impl Serialize for ZPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

/// Reads a string, and refuses one that is not a valid path.
impl<'de> Deserialize<'de> for ZPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl PartialEq<str> for ZPath {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for ZPath {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl PartialEq<String> for ZPath {
    fn eq(&self, other: &String) -> bool {
        self.as_str() == other
    }
}

impl fmt::Display for ZPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl fmt::Debug for ZPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
