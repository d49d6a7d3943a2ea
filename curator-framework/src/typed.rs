//! Nodes that hold a value.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ops::{Create, Get, Set};
use crate::{
    BoxError, Bytes, Codec, Curator, Deadline, Error, ErrorKind, Json, Node, Outcome, Receipts,
    Result, Stat, Watch, ZPath, pause_after_conflict, unless,
};

impl Curator {
    /// A handle to a node that holds a `T` as JSON.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn typed<T: Serialize + DeserializeOwned>(
        &self,
        path: impl AsRef<str>,
    ) -> Result<TypedNode<T>> {
        self.typed_with(path, Json)
    }

    /// A handle to a node that holds a `T` as `codec` writes it.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn typed_with<T>(
        &self,
        path: impl AsRef<str>,
        codec: impl Codec<T>,
    ) -> Result<TypedNode<T>> {
        let path = ZPath::new(path)?;
        Ok(TypedNode {
            zk: self.clone(),
            receipts: Receipts::near(&path)?,
            path,
            codec: Arc::new(codec),
            compressed: false,
            timeout: None,
            turn: Arc::default(),
        })
    }
}

/// A value and the metadata of the node that it was read from.
#[doc(alias = "VersionedValue")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versioned<T> {
    /// The value.
    pub value: T,
    /// The metadata.
    pub stat: Stat,
}

/// A handle to a node, which need not exist, that holds a `T`.
///
/// ```
/// # use curator_framework::Curator;
/// # async fn run(zk: Curator) -> curator_framework::Result<()> {
/// let hosts = zk.typed::<Vec<String>>("/config/hosts")?;
/// hosts.create(&vec!["a".to_owned()])?.with_parents().await?;
/// hosts.update(|hosts| hosts.push("b".to_owned())).await?;
/// assert_eq!(hosts.get().await?.value, ["a", "b"]);
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// A value that the codec refuses, in either direction, is an [`ErrorKind::InvalidData`].
#[doc(alias = "ModeledFramework")]
pub struct TypedNode<T> {
    zk: Curator,
    path: ZPath,
    codec: Arc<dyn Codec<T>>,
    compressed: bool,
    timeout: Option<Duration>,
    receipts: Receipts,
    /// Held during an update. Clones share it, so that their updates do not conflict.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// Applies the node's deadline to a builder. If the node is compressed, it also calls the builder's
/// method `$compress`.
macro_rules! configured {
    ($node:expr, $builder:expr, $compress:ident) => {{
        let builder = $builder.deadline($node.deadline());
        if $node.compressed { builder.$compress() } else { builder }
    }};
}

impl<T: 'static> TypedNode<T> {
    /// Compresses and decompresses the data.
    #[must_use]
    pub fn compressed(self) -> Self {
        Self { compressed: true, ..self }
    }

    /// How long each call may take, in place of the client's operation timeout.
    #[must_use]
    pub fn operation_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Keeps the [write slots](crate#writes-and-lost-replies) of updates in `folder` instead of
    /// `/_receipts`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn receipts_in(self, folder: impl AsRef<str>) -> Result<Self> {
        Ok(Self { receipts: Receipts::in_folder(folder)?, ..self })
    }

    /// The node's path.
    pub fn path(&self) -> &ZPath {
        &self.path
    }

    /// A handle with the same settings to the child called `name`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`] unless `name` is one valid segment.
    pub fn child(&self, name: impl AsRef<str>) -> Result<Self> {
        Ok(Self { path: self.path.child(name)?, turn: Arc::default(), ..self.clone() })
    }

    /// Reads the value.
    pub async fn get(&self) -> Result<Versioned<T>> {
        self.decode(self.read().await?)
    }

    /// Reads the value, and watches for the node to be set or deleted.
    pub async fn get_watched(&self) -> Result<(Versioned<T>, Watch)> {
        let (node, watch) = self.read().watched().await?;
        Ok((self.decode(node)?, watch))
    }

    /// The builder that creates the node with `value`.
    pub fn create(&self, value: &T) -> Result<Create> {
        Ok(configured!(self, self.zk.create(&self.path).data(self.encode(value)?), compressed))
    }

    /// The builder that replaces the value.
    pub fn set(&self, value: &T) -> Result<Set> {
        Ok(configured!(self, self.zk.set(&self.path, self.encode(value)?), compressed))
    }

    /// The data for `value`, before compression, as a transaction takes it.
    pub fn encode(&self, value: &T) -> Result<Bytes> {
        self.encoded(self.codec.encode(value))
    }

    /// Changes the value by compare-and-set, exactly once, and returns the new value.
    ///
    /// JSON fields that `T` does not know [are kept](Json). [`set`](Self::set) would erase them.
    ///
    /// If another writer changes the node first, `change` runs again on the new value. The write is
    /// a [`commit_once`](crate::Transaction::commit_once), so a lost reply never applies it twice.
    ///
    /// Updates through this handle and its clones take turns instead of racing each other. The wait
    /// for a turn counts towards the [timeout](Self::operation_timeout).
    ///
    /// ZooKeeper compares only versions. If the node is deleted and created again in between, and
    /// reaches the same version, the update does not notice.
    ///
    /// # Errors
    /// [`ErrorKind::NoNode`] if there is no value to change.
    ///
    /// # Cancel safety
    /// A write that has been sent may still be applied. Dropping the future gives up its turn. A
    /// future that is kept but no longer polled holds the turn, and makes other updates time out.
    pub async fn update(&self, mut change: impl FnMut(&mut T)) -> Result<T> {
        self.try_update(|value| {
            let no_node =
                || Error::new(ErrorKind::NoNode, Outcome::Refused).with_path(self.path.clone());
            let mut value = value.ok_or_else(no_node)?;
            change(&mut value);
            Ok(value)
        })
        .await
    }

    /// As [`update`](Self::update), but `change` can give up with an error, and gets `None` if the
    /// node is missing. The node is then created, with any missing parents.
    pub async fn try_update<E: From<Error>>(
        &self,
        mut change: impl FnMut(Option<T>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (deadline, mut conflicts) = (self.deadline(), 0);
        let _turn = deadline.run(self.turn.lock()).await.ok_or_else(|| {
            Error::not_sent(ErrorKind::Timeout, "earlier updates of this node have not finished")
                .with_path(self.path.clone())
        })?;
        loop {
            let found = unless(ErrorKind::NoNode, self.read().deadline(deadline).await)?;
            let version = found.as_ref().map(|node| node.stat.version);
            let stored = found.as_ref().map(|node| node.data.clone());
            let value =
                change(found.map(|node| self.decode(node)).transpose()?.map(|old| old.value))?;
            let data = match stored {
                Some(stored) => self.encoded(self.codec.encode_update(&value, &stored))?,
                None => self.encode(&value)?,
            };
            let write = configured!(self, self.zk.transaction(), compressed).deadline(deadline);
            let write = match version {
                Some(version) => write.compare_and_set(&self.path, data, version),
                None => write.create(&self.path, data),
            };
            let Err(error) = self.receipts.commit(write).await else { return Ok(value) };
            match (error.kind(), self.path.parent()) {
                _ if error.may_have_written() || error.operation().is_none() => {
                    return Err(error.into());
                }
                (ErrorKind::NoNode, Some(parent)) if version.is_none() => {
                    self.zk.ensure_path(parent).deadline(deadline).await?;
                }
                (ErrorKind::BadVersion | ErrorKind::NodeExists | ErrorKind::NoNode, _) => {
                    conflicts += 1;
                    deadline.run(pause_after_conflict(conflicts)).await;
                }
                _ => return Err(error.with_operation(None).into()),
            }
        }
    }

    fn deadline(&self) -> Deadline {
        self.timeout.map_or_else(|| self.zk.default_deadline(), Deadline::after)
    }

    fn read(&self) -> Get {
        configured!(self, self.zk.get(&self.path), decompressed)
    }

    fn encoded(&self, data: Result<Bytes, BoxError>) -> Result<Bytes> {
        data.map_err(|cause| self.invalid("the value cannot be encoded", cause))
    }

    fn decode(&self, Node { data, stat }: Node) -> Result<Versioned<T>> {
        match self.codec.decode(&data) {
            Ok(value) => Ok(Versioned { value, stat }),
            Err(cause) if data.is_empty() => Err(self.invalid("the node is empty", cause)),
            Err(cause) => Err(self.invalid("the data cannot be decoded", cause)),
        }
    }

    fn invalid(&self, detail: &str, cause: BoxError) -> Error {
        Error::not_sent(ErrorKind::InvalidData, detail)
            .with_path(self.path.clone())
            .with_source(cause)
    }
}

impl<T> Clone for TypedNode<T> {
    fn clone(&self) -> Self {
        Self {
            zk: self.zk.clone(),
            path: self.path.clone(),
            codec: self.codec.clone(),
            receipts: self.receipts.clone(),
            turn: self.turn.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Debug for TypedNode<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TypedNode").field("path", &self.path).finish_non_exhaustive()
    }
}
