//! Which schema a path has.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::{Access, Paths, Schema, invalid, violation};
use crate::{Result, ZPath};

/// A client's schemas. The schema of a path is the one that names that exact path, or else the
/// first whose regular expression matches. The default set is empty, and allows everything.
#[derive(Clone, Debug, Default)]
pub struct SchemaSet {
    schemas: Vec<Schema>,
    /// Positions in `schemas`.
    exact: HashMap<ZPath, usize>,
    regexes: Vec<usize>,
    is_strict: bool,
}

impl SchemaSet {
    /// A set that allows everything at paths that have no schema.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if two schemas have the
    /// same name or the same exact path.
    pub fn new(schemas: impl IntoIterator<Item = Schema>) -> Result<Self> {
        let mut set = Self { schemas: schemas.into_iter().collect(), ..Self::default() };
        let mut names = HashSet::new();
        for (index, Schema { name, paths, .. }) in set.schemas.iter().enumerate() {
            if !names.insert(name) {
                return Err(invalid(format!("two schemas are called {name:?}")));
            }
            match paths {
                Paths::Regex(..) => set.regexes.push(index),
                Paths::Exact(path) if set.exact.insert(path.clone(), index).is_some() => {
                    return Err(invalid(format!("two schemas have the path {path}")));
                }
                Paths::Exact(_) => {}
            }
        }
        Ok(set)
    }

    /// Forbids every path that has no schema.
    #[doc(alias = "useDefaultSchema")]
    #[must_use]
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// The schema of this name.
    pub fn named(&self, name: impl AsRef<str>) -> Option<&Schema> {
        let name = name.as_ref();
        self.schemas.iter().find(|schema| schema.name == name)
    }

    /// The schema that applies at `path`.
    pub fn for_path(&self, path: impl AsRef<str>) -> Option<&Schema> {
        let path = path.as_ref();
        let is_match = |&&index: &&usize| matches!(&self.schemas[index].paths, Paths::Regex(_, whole) if whole.is_match(path));
        let index = self.exact.get(path).or_else(|| self.regexes.iter().find(is_match))?;
        Some(&self.schemas[*index])
    }

    pub(crate) fn check(&self, path: &ZPath, access: Access<'_>) -> Result<()> {
        self.check_as(path, path, access)
    }

    /// Checks `access` to `path` against the schema for `text`. The two differ only in a sequential
    /// create, whose text may end in a slash.
    pub(crate) fn check_as(&self, text: &str, path: &ZPath, access: Access<'_>) -> Result<()> {
        match self.for_path(text) {
            Some(schema) => schema.check(path, access),
            None if self.is_strict => Err(violation(path, "no schema has this path".to_owned())),
            None => Ok(()),
        }
    }
}

/// Documentation for people.
impl fmt::Display for SchemaSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schemas.iter().try_for_each(|schema| schema.fmt(f))
    }
}
