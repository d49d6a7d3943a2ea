//! Making, formatting and removing a cluster's znodes.

use std::fmt;

use curator_framework::{Curator, ErrorKind};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::progress::Observer;
use super::{AdminError, Progress, under_replication};
use crate::metadata::{
    Folder, ZooKeeperStore, children_or_none, get_fresh, level_number, tidy_root,
};
use crate::{Error, Layout, Result};

const DELETES_IN_FLIGHT: usize = 256;

/// What BookKeeper keeps under the root, beside the ledgers.
const SERVICE_NODES: [&str; 6] =
    ["available", "cookies", "underreplication", "idgen", "idgen-long", "disableHealthCheck"];
/// The nodes that identify a cluster. They are removed last, so that an interrupted removal can be
/// repeated.
pub(super) const IDENTITY_NODES: [&str; 2] = ["INSTANCEID", "LAYOUT"];

/// The znode that a cluster lives under, whether or not there is one yet.
#[derive(Clone)]
pub struct Root {
    pub(super) zk: Curator,
    pub(super) path: String,
    pub(super) observer: Observer,
}

/// A node below the root. A *level* is a parent of ledger znodes, and is yielded after everything
/// in it.
enum Found {
    Ledger(String),
    Level(String),
    Foreign(String),
}

impl Root {
    /// The root at `path`, which is relative to the namespace of `zk`.
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        let path = tidy_root(path.as_ref())?;
        Ok(Self { zk: zk.unpinned(), path, observer: Observer::default() })
    }

    /// Has long calls report to `observe`, which must not block.
    #[must_use]
    pub fn on_progress(self, observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Observer::new(observe), ..self }
    }

    /// The znode's path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The id that ties bookies to this cluster. Very old clusters have none.
    ///
    /// # Errors
    ///
    /// [`Error::Unformatted`] if there is no cluster.
    #[doc(alias = "whatisinstanceid")]
    pub async fn instance_id(&self) -> Result<Option<String>> {
        match get_fresh(&self.zk, &self.below("INSTANCEID")).await? {
            Some(node) => Ok(Some(String::from_utf8_lossy(&node.data).into_owned())),
            None => self.layout().await.map(|_| None),
        }
    }

    /// Makes a new cluster in one transaction, and gives its instance id.
    ///
    /// # Errors
    ///
    /// [`AdminError::RootInUse`] if the root has any children.
    #[doc(alias = "initnewcluster")]
    pub async fn init(&self, layout: Layout) -> Result<String> {
        let in_use = || AdminError::RootInUse { root: self.path.clone() }.into();
        if get_fresh(&self.zk, &self.path).await?.is_some_and(|root| root.stat.num_children > 0) {
            return Err(in_use());
        }
        let folder = Folder::at(&self.zk, &self.path).await?;
        folder.make().await?;
        let id = curator_framework::host::unique_id();
        let create = (self.zk.transaction().uncompressed())
            .op(folder.op(&self.below("available"), "")?)
            .op(folder.op(&self.below("available/readonly"), "")?)
            .op(folder.op(&self.below("INSTANCEID"), id.clone())?)
            .op(folder.op(&self.below("LAYOUT"), layout.encode())?);
        match create.commit_once().await {
            Ok(_) => Ok(id),
            Err(error) if error.kind() == ErrorKind::NodeExists => Err(in_use()),
            Err(error) => Err(error.into()),
        }
    }

    /// Deletes all ledgers, cookies and marks of under-replication, and gives the new instance id.
    /// Bookies then start only on empty disks.
    ///
    /// `instance_id` must be the cluster's current id. The layout stays unless another is given,
    /// and nodes that are not BookKeeper's stay too.
    ///
    /// The counters of ledger ids are kept, so an old reference to a ledger never finds a new
    /// ledger under the same id. That does not hold if the layout changes to or from the flat one,
    /// which has a counter of its own.
    ///
    /// # Errors
    ///
    /// Before anything is changed: [`Error::Unformatted`], [`AdminError::WrongInstance`] or
    /// [`AdminError::BookiesRunning`].
    ///
    /// # Cancel safety
    ///
    /// A format that is cut short leaves some ledgers. Repeat it, with the instance id that the
    /// cluster has by then.
    #[doc(alias = "metaformat")]
    pub async fn format(
        &self,
        instance_id: Option<&str>,
        layout: Option<Layout>,
    ) -> Result<String> {
        let old_layout = self.check_removal(instance_id).await?;
        let (ledgers, _) = self.survey(old_layout).await?;
        // List the cookies before the id changes. A cookie that is created later belongs to the new
        // cluster, and must stay.
        let cookies = children_or_none(&self.zk, &self.below("cookies")).await?;
        // Change the id before deleting anything. Otherwise a bookie that restarts midway would
        // join the cluster, and erase the ledgers whose metadata is already gone.
        let id = self.renew_id(instance_id).await?;
        self.delete_ledgers(old_layout, ledgers).await?;
        for cookie in cookies {
            self.zk.delete(self.below(&format!("cookies/{cookie}"))).quiet().await?;
        }
        let readonly = self.below("available/readonly");
        Folder::in_cluster(&self.zk, &self.path, &readonly).await?.make().await?;
        if let Some(layout) = layout.filter(|layout| *layout != old_layout) {
            // A root that Pulsar has made lacks the node.
            let root = Folder::at(&self.zk, &self.path).await?;
            root.create(&self.below("LAYOUT"), layout.encode())?.or_set().await?;
        }
        Ok(id)
    }

    /// Removes the cluster and its root. `instance_id` must be the present one.
    ///
    /// # Errors
    ///
    /// Before anything is changed: those of [`format`](Self::format), or
    /// [`AdminError::ForeignNode`] if the root holds anything that is not BookKeeper's.
    ///
    /// # Cancel safety
    ///
    /// A removal that is cut short can be repeated with the same instance id.
    #[doc(alias = "nukeexistingcluster")]
    pub async fn nuke(&self, instance_id: Option<&str>) -> Result<()> {
        let layout = self.check_removal(instance_id).await?;
        let (ledgers, foreign) = self.survey(layout).await?;
        if let Some(path) = foreign {
            return Err(AdminError::ForeignNode { path }.into());
        }
        // The survey can take long, so check again that no bookie has started.
        self.check_removal(instance_id).await?;
        // These deletes fail if a bookie has registered since the check. Once they succeed, no
        // bookie can register.
        self.zk.delete(self.below("available/readonly")).quiet().await?;
        self.zk.delete(self.below("available")).quiet().await?;
        self.delete_ledgers(layout, ledgers).await?;
        let mut last = self.zk.transaction();
        for name in children_or_none(&self.zk, &self.path).await? {
            if IDENTITY_NODES.contains(&name.as_str()) {
                last = last.delete(self.below(&name));
            } else if is_service_node(&name) {
                self.zk.delete(self.below(&name)).recursive().quiet().await?;
            }
        }
        last.delete(&self.path).commit_once().await?;
        Ok(())
    }

    fn below(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// Replaces the instance id if the cluster may still be removed. Of two formats that were
    /// given the same id, only one gets past this.
    async fn renew_id(&self, expected: Option<&str>) -> Result<String> {
        let (path, id) = (self.below("INSTANCEID"), curator_framework::host::unique_id());
        loop {
            let old = get_fresh(&self.zk, &path).await?;
            self.check_removal(expected).await?;
            let written = match old {
                Some(old) => {
                    let set = self.zk.set(&path, &id).uncompressed().version(old.stat.version);
                    set.idempotent().await.map(drop)
                }
                None => {
                    let root = Folder::above(&self.zk, &self.path, &path).await?;
                    root.create(&path, id.clone())?.once().await.map(drop)
                }
            };
            match written {
                Err(error)
                    if matches!(error.kind(), ErrorKind::BadVersion | ErrorKind::NodeExists) => {}
                written => return Ok(written.map(|()| id)?),
            }
        }
    }

    async fn layout(&self) -> Result<Layout> {
        ZooKeeperStore::read_layout(&self.zk, &self.path).await
    }

    async fn check_removal(&self, expected: Option<&str>) -> Result<Layout> {
        let (layout, found) = (self.layout().await?, self.instance_id().await?);
        if found.as_deref().map(str::trim) != expected.map(str::trim) {
            let (root, expected) = (self.path.clone(), expected.map(String::from));
            return Err(AdminError::WrongInstance { root, expected, found }.into());
        }
        let mut names = children_or_none(&self.zk, &self.below("available")).await?;
        names.extend(children_or_none(&self.zk, &self.below("available/readonly")).await?);
        let mut bookies: Vec<_> = names.iter().filter_map(|name| name.parse().ok()).collect();
        bookies.sort();
        bookies.dedup();
        if bookies.is_empty() {
            Ok(layout)
        } else {
            Err(AdminError::BookiesRunning { bookies }.into())
        }
    }

    /// Counts the ledgers, and names a node that is not the cluster's if there is one.
    async fn survey(&self, layout: Layout) -> Result<(u64, Option<String>)> {
        let (mut ledgers, mut foreign) = (0, None);
        let mut nodes = self.nodes(layout);
        while let Some(found) = nodes.try_next().await? {
            match found {
                Found::Ledger(_) => ledgers += 1,
                Found::Level(_) => {}
                Found::Foreign(path) => foreign = foreign.or(Some(path)),
            }
        }
        Ok((ledgers, foreign))
    }

    /// Deletes the ledgers, their marks and the levels that become empty.
    async fn delete_ledgers(&self, layout: Layout, total: u64) -> Result<()> {
        let meter = self.observer.begin("deleting ledgers", total);
        let marks = under_replication::nodes(self.zk.clone(), &self.path)
            .map_ok(|(path, _)| Found::Level(path));
        let zk = self.zk.clone();
        // Requests are sent in order, so a level is deleted after its ledgers. A delayed copy of a
        // delete is harmless: ledger ids are not reused, and a level can only be deleted while it
        // is empty.
        let delete = move |found| {
            let (count, delete) = match found {
                Found::Ledger(path) => (1, Some(zk.delete(path).unique().send())),
                Found::Level(path) => (0, Some(zk.delete(path).unique().send())),
                Found::Foreign(_) => (0, None),
            };
            async move {
                match futures::future::OptionFuture::from(delete).await {
                    Some(Err(error)) if count == 1 || error.kind() != ErrorKind::NotEmpty => {
                        Err(Error::from(error))
                    }
                    _ => Ok(count),
                }
            }
        };
        let nodes = self.nodes(layout).chain(marks);
        let mut deleted = nodes.map_ok(delete).try_buffered(DELETES_IN_FLIGHT).boxed();
        while let Some(count) = deleted.try_next().await? {
            meter.advance(count, 0);
        }
        Ok(())
    }

    /// All nodes below the root, except the service and identity nodes.
    fn nodes(&self, layout: Layout) -> BoxStream<'static, Result<Found>> {
        let is_kept = |name: &str| is_service_node(name) || IDENTITY_NODES.contains(&name);
        walk(self.zk.clone(), self.path.clone(), layout.shapes().to_vec(), is_kept)
    }
}

/// Whether BookKeeper uses this child of the root for something other than ledgers. That includes
/// the nodes `ID-…` from which the flat layout takes its ledger ids.
pub(super) fn is_service_node(name: &str) -> bool {
    SERVICE_NODES.contains(&name)
        || name.starts_with("ID-") && name.ends_with(|last: char| last.is_ascii_digit())
}

/// Walks the nodes below `path`. A node that fits one of the `shapes` of a ledger's path is a
/// ledger or a level, and any other is foreign.
fn walk(
    zk: Curator,
    path: String,
    shapes: Vec<&'static [usize]>,
    skip: fn(&str) -> bool,
) -> BoxStream<'static, Result<Found>> {
    let level = async move {
        let mut names = children_or_none(&zk, &path).await?;
        names.retain(|name| !skip(name));
        let below = names.into_iter().map(move |name| {
            let child = format!("{path}/{name}");
            match shapes.iter().copied().find(|shape| level_number(shape, &name).is_some()) {
                None => stream::iter([Ok(Found::Foreign(child))]).boxed(),
                Some([_]) => stream::iter([Ok(Found::Ledger(child))]).boxed(),
                Some(shape) => walk(zk.clone(), child.clone(), vec![&shape[1..]], |_| false)
                    .chain(stream::iter([Ok(Found::Level(child))]))
                    .boxed(),
            }
        });
        Ok::<_, Error>(stream::iter(below).flatten())
    };
    stream::once(level).try_flatten().boxed()
}

impl fmt::Debug for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Root").field("path", &self.path).finish_non_exhaustive()
    }
}
