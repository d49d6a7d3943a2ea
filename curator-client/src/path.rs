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
            Some(_) if is_plain_path(path.as_bytes()) => Ok(Self(path.into())),
            Some(names) => match names.split('/').find_map(flaw) {
                Some(flaw) => Err(invalid(path, flaw)),
                None => Ok(Self(path.into())),
            },
        }
    }

    /// Reads a path from a setting, such as a namespace. It ignores white space around the text,
    /// and missing, doubled or trailing slashes.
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
        &self.0[self.last_slash() + 1..]
    }

    /// The path without its last segment; `None` for the root.
    pub fn parent(&self) -> Option<Self> {
        match self.last_slash() {
            0 if self.is_root() => None,
            0 => Some(Self::root()),
            slash => Some(Self(self.0[..slash].into())),
        }
    }

    fn last_slash(&self) -> usize {
        self.0.rfind('/').expect("a path starts with a slash")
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

    /// Appends `below` to this path: `/a` joined with `/b/c` is `/a/b/c`.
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
    // The server checks UTF-16 code units and bans surrogates, so it bans everything above U+FFFF.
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

/// Whether a name is printable ASCII without a slash. The loop has no early exit, so that the
/// compiler can vectorise it.
fn is_plain(name: &str) -> bool {
    name.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'.' | b'0'..=b'~'))
}

/// A quick test that accepts most valid paths that start with a slash: those in printable ASCII whose
/// names all start with a character above `/`, such as a letter, a digit or `_`.
fn is_plain_path(path: &[u8]) -> bool {
    /// Checks each byte but the first. The loop has no early exit, so that it can be vectorised.
    fn is_fine(bytes: &[u8]) -> bool {
        bytes.iter().zip(&bytes[1..]).fold(true, |all, (&before, &byte)| {
            all & matches!(byte, b' '..=b'~') & ((before != b'/') | (byte > b'/'))
        })
    }
    // Blocks of a fixed size take a few vector instructions each. Each overlaps the next by a byte.
    const BLOCK: usize = 17;
    let mut rest = path;
    while let Some(block) = rest.first_chunk::<BLOCK>()
        && is_fine(block)
    {
        rest = &rest[BLOCK - 1..];
    }
    let is_end_fine = path.last_chunk::<BLOCK>().map_or_else(|| is_fine(path), |end| is_fine(end));
    rest.len() < BLOCK && is_end_fine && !path.ends_with(b"/")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_test_accepts_no_invalid_path() {
        for length in 1..70 {
            let plain = format!("/{}", "a".repeat(length));
            assert!(is_plain_path(plain.as_bytes()));
            for at in 1..=plain.len() {
                for odd in ["/", "//", "/.", "/./", "/../", "\0", "\x7f", "\u{e000}"] {
                    let path = [&plain[..at], odd, &plain[at..]].concat();
                    let is_valid = path[1..].split('/').all(|name| flaw(name).is_none());
                    assert!(is_valid || !is_plain_path(path.as_bytes()), "{path:?}");
                }
            }
        }
    }
}
