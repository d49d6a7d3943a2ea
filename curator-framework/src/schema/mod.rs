//! Rules for what may be done at which paths. Only the client that has them enforces them.
//!
//! ```
//! use curator_framework::Curator;
//! use curator_framework::schema::{Allowance, Schema, SchemaSet};
//!
//! # async fn run(servers: &str) -> curator_framework::Result<()> {
//! let schemas = SchemaSet::new([
//!     Schema::exact("config", "/config")?.can_be_deleted(false),
//!     Schema::regex("members", "/members/.+")?.ephemeral(Allowance::Must),
//! ])?;
//! let zk = Curator::builder(servers).schemas(schemas).connect().await?;
//! assert!(zk.create("/members/a").with_parents().await.is_err());
//! # Ok(())
//! # }
//! # curator_test::run_example(&[], run);
//! ```
//!
//! Paths are matched as the caller gives them: without the namespace and, in a create, without the
//! protection prefix and the sequence number. Parents and receipts that the framework makes for
//! itself are exempt, and so is whatever is done on a bare [`Session`](crate::Session).

mod json;
mod set;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use regex_lite::Regex;
pub use set::SchemaSet;

use crate::{Acl, BoxError, CreateMode, Error, ErrorKind, Result, ZPath};

/// The rules for one path, or for all paths that match a regular expression. A new schema allows
/// everything.
#[derive(Clone, Debug)]
#[must_use]
pub struct Schema {
    /// What errors and [`SchemaSet::named`] call it.
    pub name: String,
    /// What the nodes are for.
    pub documentation: String,
    /// Anything else that the application wants to know about them.
    pub metadata: BTreeMap<String, String>,
    paths: Paths,
    ephemeral: Allowance,
    sequential: Allowance,
    watched: Allowance,
    can_be_deleted: bool,
    validator: Option<Validator>,
}

#[derive(Clone, Debug)]
enum Paths {
    Exact(ZPath),
    /// The expression as it was given, and its compiled form, which is anchored at both ends.
    Regex(String, Regex),
}

/// Whether something is optional, required or forbidden.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allowance {
    /// It is optional.
    #[default]
    Can,
    /// It is required.
    Must,
    /// It is forbidden.
    Cannot,
}

/// What a write would put in a node.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Content<'a> {
    /// The node.
    pub path: &'a ZPath,
    /// The data, before compression, unless the write only sets the ACL.
    pub data: Option<&'a [u8]>,
    /// The ACL, unless the write only sets the data.
    pub acl: Option<&'a [Acl]>,
}

type Validate = dyn Fn(Content<'_>) -> Result<(), BoxError> + Send + Sync;

/// A check of the data and the ACL of each write.
#[doc(alias = "SchemaValidator")]
#[derive(Clone)]
pub struct Validator(Arc<Validate>);

impl Validator {
    /// A validator whose error becomes the source of the [`ErrorKind::SchemaViolation`].
    pub fn new(
        validate: impl Fn(Content<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(validate))
    }
}

impl fmt::Debug for Validator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Validator").finish_non_exhaustive()
    }
}

/// What a call is about to do at a path.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    Create(CreateMode, &'a [u8], &'a [Acl]),
    Set(&'a [u8]),
    SetAcl(&'a [Acl]),
    Delete,
    Read,
    Watch,
}

impl Schema {
    fn new(name: &str, paths: Paths) -> Self {
        Self {
            name: name.to_owned(),
            documentation: String::new(),
            metadata: BTreeMap::new(),
            paths,
            ephemeral: Allowance::Can,
            sequential: Allowance::Can,
            watched: Allowance::Can,
            can_be_deleted: true,
            validator: None,
        }
    }

    /// A schema for one path.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn exact(name: impl AsRef<str>, path: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        let path = path.as_ref();
        Ok(Self::new(name, Paths::Exact(ZPath::from_setting(path)?)))
    }

    /// A schema for every path that `regex` matches as a whole. The syntax is Java's, without
    /// look-around, backreferences and Unicode classes.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`].
    pub fn regex(name: impl AsRef<str>, regex: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        let regex = regex.as_ref();
        // The expression is first compiled alone. Otherwise a stray `)` in it could close the group
        // that we put around it.
        let whole = Regex::new(regex).and_then(|_| Regex::new(&format!(r"\A(?:{regex})\z")));
        let whole =
            whole.map_err(|cause| invalid(format!("schema {name:?}: {regex:?}: {cause}")))?;
        Ok(Self::new(name, Paths::Regex(regex.to_owned(), whole)))
    }

    /// The path, or the regular expression.
    #[doc(alias = "getRawPath")]
    pub fn path(&self) -> &str {
        match &self.paths {
            Paths::Exact(path) => path,
            Paths::Regex(regex, _) => regex,
        }
    }

    /// Whether new nodes are ephemeral.
    pub fn ephemeral(self, ephemeral: Allowance) -> Self {
        Self { ephemeral, ..self }
    }

    /// Whether new nodes are sequential.
    pub fn sequential(self, sequential: Allowance) -> Self {
        Self { sequential, ..self }
    }

    /// Whether reads of data, children or existence set a watch.
    pub fn watched(self, watched: Allowance) -> Self {
        Self { watched, ..self }
    }

    /// Whether the nodes may be deleted, by name or as part of a tree.
    pub fn can_be_deleted(self, can_be_deleted: bool) -> Self {
        Self { can_be_deleted, ..self }
    }

    /// Checks the data and the ACL of each write.
    pub fn validator(self, validator: Validator) -> Self {
        Self { validator: Some(validator), ..self }
    }

    fn check(&self, path: &ZPath, access: Access<'_>) -> Result<()> {
        let violation = |rule: &str| violation(path, format!("schema {:?}: {rule}", self.name));
        let require = |allowance, is_so, what| match (allowance, is_so) {
            (Allowance::Must, false) => Err(violation(&format!("the node must be {what}"))),
            (Allowance::Cannot, true) => Err(violation(&format!("the node cannot be {what}"))),
            _ => Ok(()),
        };
        let (data, acl) = match access {
            Access::Create(mode, data, acl) => {
                require(self.ephemeral, mode.is_ephemeral(), "ephemeral")?;
                require(self.sequential, mode.is_sequential(), "sequential")?;
                (Some(data), Some(acl))
            }
            Access::Set(data) => (Some(data), None),
            Access::SetAcl(acl) => (None, Some(acl)),
            Access::Delete => return require(Allowance::Cannot, !self.can_be_deleted, "deleted"),
            Access::Read => return require(self.watched, false, "watched"),
            Access::Watch => return require(self.watched, true, "watched"),
        };
        let Some(Validator(validate)) = &self.validator else { return Ok(()) };
        validate(Content { path, data, acl })
            .map_err(|cause| violation("the content is not valid").with_source(cause))
    }
}

/// Documentation for people.
impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            documentation,
            metadata,
            ephemeral,
            sequential,
            watched,
            can_be_deleted,
            ..
        } = self;
        let kind = if matches!(self.paths, Paths::Exact(_)) { "path" } else { "regex" };
        writeln!(f, "{name} ({kind} {})", self.path())?;
        documentation.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        metadata.iter().try_for_each(|(key, value)| writeln!(f, "  {key}: {value}"))?;
        writeln!(
            f,
            "  ephemeral: {ephemeral:?}, sequential: {sequential:?}, watched: {watched:?}, can be deleted: {can_be_deleted}"
        )
    }
}

fn violation(path: &ZPath, detail: String) -> Error {
    Error::not_sent(ErrorKind::SchemaViolation, detail).with_path(path.clone())
}

fn invalid(detail: String) -> Error {
    Error::not_sent(ErrorKind::InvalidArgument, detail)
}
