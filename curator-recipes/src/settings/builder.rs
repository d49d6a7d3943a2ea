//! Chooses the nodes that settings come from, and the checks that they must pass.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::{Settings, deserializer};
use crate::cache::{Cache, CacheBuilder, Snapshot};
use crate::{BoxError, Codec, Curator, Error, ErrorKind, Outcome, Result, ZPath};

/// [`Settings`] that have not started. Awaiting it reads the first value.
///
/// # Errors
/// [`ErrorKind::InvalidData`], with the node's path and the cause, if the value does not decode or
/// is not valid. [`ErrorKind::NoNode`] if there is no value and no default. The server's error if a
/// node cannot be read. The other errors of [`Cache::ready`].
#[must_use = "a builder does nothing until it is awaited"]
pub struct SettingsBuilder<T> {
    zk: Curator,
    cache: CacheBuilder,
    reader: Reader<T>,
}

/// Decodes and validates a value from a cache's nodes.
pub(super) struct Reader<T> {
    decode: Decode<T>,
    default: Option<Arc<T>>,
    checks: Vec<Check<T>>,
}

/// Decodes a value from the cached nodes, given the path of their root. It is called only while the
/// root exists.
type Decode<T> = Arc<dyn Fn(&Snapshot, &ZPath) -> Result<T> + Send + Sync>;
type Check<T> = Arc<dyn Fn(&T) -> Result<(), BoxError> + Send + Sync>;

impl<T: DeserializeOwned + 'static> Settings<T> {
    /// Settings from the JSON in one node.
    pub fn node(zk: &Curator, path: impl AsRef<str>) -> SettingsBuilder<T> {
        SettingsBuilder::new(zk, Cache::node(zk, path), Arc::new(deserializer::decode))
    }

    /// Settings from a tree, in which each child is a field, or an entry of a map.
    ///
    /// A node without children holds its value as JSON. Text needs no quotes, and white space
    /// around a value is ignored. An empty node stands for `None`, or for a struct or map with no
    /// fields. The data of a node with children is ignored.
    pub fn tree(zk: &Curator, path: impl AsRef<str>) -> SettingsBuilder<T> {
        SettingsBuilder::new(zk, Cache::tree(zk, path), Arc::new(deserializer::decode))
    }
}

impl<T: 'static> Settings<T> {
    /// Settings from one node in a format of your own.
    pub fn node_with(
        zk: &Curator,
        path: impl AsRef<str>,
        codec: impl Codec<T>,
    ) -> SettingsBuilder<T> {
        let decode = move |nodes: &Snapshot, root: &ZPath| {
            let data = nodes.get(root).map_or(&[][..], |node| node.value());
            codec.decode(data).map_err(|cause| invalid(root, cause))
        };
        SettingsBuilder::new(zk, Cache::node(zk, path), Arc::new(decode))
    }
}

impl<T> SettingsBuilder<T> {
    fn new(zk: &Curator, cache: CacheBuilder, decode: Decode<T>) -> Self {
        Self { zk: zk.unpinned(), cache, reader: Reader { decode, default: None, checks: vec![] } }
    }

    /// Refuses each value for which `check` fails. It runs once for each edit, and must be quick.
    pub fn validate<E: Into<BoxError>>(
        mut self,
        check: impl Fn(&T) -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        self.reader.checks.push(Arc::new(move |value| check(value).map_err(Into::into)));
        self
    }

    /// The value to use while the node is missing. Without this, a missing node is refused like a
    /// bad edit.
    pub fn if_missing(mut self, value: T) -> Self {
        self.reader.default = Some(Arc::new(value));
        self
    }
}

impl<T> Reader<T> {
    pub(super) fn read(&self, nodes: &Snapshot) -> Result<Arc<T>> {
        let root = nodes.root();
        if let Some(fault) = nodes.faults().next() {
            return Err(fault.clone());
        }
        let value = match (nodes.is_empty(), &self.default) {
            (false, _) => Arc::new((self.decode)(nodes, root)?),
            (true, Some(default)) => default.clone(),
            (true, None) => {
                return Err(Error::new(ErrorKind::NoNode, Outcome::Refused).with_path(root.clone()));
            }
        };
        self.checks.iter().try_for_each(|check| check(&value)).map_err(|it| invalid(root, it))?;
        Ok(value)
    }
}

fn invalid(path: &ZPath, cause: BoxError) -> Error {
    let error = Error::not_sent(ErrorKind::InvalidData, cause.to_string());
    error.with_path(path.clone()).with_source(cause)
}

impl<T: Send + Sync + 'static> IntoFuture for SettingsBuilder<T> {
    type Output = Result<Settings<T>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move { Settings::start(self.zk, self.cache.await?, self.reader).await }.boxed()
    }
}

impl<T> Clone for SettingsBuilder<T> {
    fn clone(&self) -> Self {
        let Reader { decode, default, checks } = &self.reader;
        let reader =
            Reader { decode: decode.clone(), default: default.clone(), checks: checks.clone() };
        Self { zk: self.zk.clone(), cache: self.cache.clone(), reader }
    }
}

impl<T> fmt::Debug for SettingsBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SettingsBuilder").field(&self.cache).finish()
    }
}
