//! Membership of a group, and a view of its members.

use std::collections::BTreeMap;
use std::fmt;

use super::{NodeState, PersistentNode};
use crate::cache::Cache;
use crate::{Bytes, Curator, IntoData, Result, ZPath};

/// One member of a group, with a view of all members.
///
/// ```
/// # use curator_recipes::nodes::GroupMember;
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let member = GroupMember::join(&zk, "/indexers", "indexer-1", "10.0.0.7:9200").await?;
/// for (id, address) in member.members() {
///     println!("{id} is at {address:?}");
/// }
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Dropping it leaves the group. To follow a group without joining it, use [`Cache::children`].
///
/// # Layout
/// Each member is an ephemeral `<path>/<id>` that holds its data, under temporary parents.
///
/// # Suspension and expiry
/// During an outage the list of members stays as it was. If this member's session expires, the
/// others see it leave. It joins again in its next session.
#[must_use = "dropping it leaves the group"]
pub struct GroupMember {
    path: ZPath,
    node: PersistentNode,
    cache: Cache,
}

impl GroupMember {
    /// Joins the group at `path`, and loads its members. If another session already uses `id`, this
    /// waits for that session to end. That happens when a process restarts before its old session
    /// has expired.
    ///
    /// # Errors
    /// Those of [`PersistentNode::wait_until_present`] and [`Cache::ready`].
    ///
    /// # Cancel safety
    /// Dropping the future leaves no node.
    pub async fn join(
        zk: &Curator,
        path: impl AsRef<str>,
        id: impl AsRef<str>,
        data: impl IntoData,
    ) -> Result<Self> {
        let group = ZPath::new(path.as_ref())?;
        let path = group.child(id.as_ref())?;
        let node = PersistentNode::builder(zk, &path).data(data).await?;
        let cache = Cache::children(zk, group).skip_undecodable().await?;
        Ok(Self { path, node, cache })
    }

    /// This member's id.
    pub fn id(&self) -> &str {
        self.path.name()
    }

    /// Each member's id and data. This member is always among them, as in Java;
    /// [`state`](Self::state) says whether the others can see it.
    #[doc(alias = "getCurrentMembers")]
    pub fn members(&self) -> BTreeMap<String, Bytes> {
        let now = self.cache.snapshot();
        let members = now.iter().map(|node| (node.path().name().to_owned(), node.value().clone()));
        let mut members: BTreeMap<_, _> = members.collect();
        members.entry(self.id().to_owned()).or_insert_with(|| self.node.data());
        members
    }

    /// The cache of the members' nodes, for its events and its status.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The last known state of this member's node.
    pub fn state(&self) -> NodeState {
        self.node.state()
    }

    /// Replaces this member's data, and waits until [`members`](Self::members) shows that.
    ///
    /// # Errors
    /// Those of [`PersistentNode::set_data`] and [`Cache::catch_up`].
    #[doc(alias = "setThisData")]
    pub async fn set_data(&self, data: impl IntoData) -> Result<()> {
        self.node.set_data(data).await?;
        self.cache.catch_up().await.map(drop)
    }

    /// Leaves the group.
    ///
    /// # Errors
    /// Those of [`PersistentNode::close`].
    pub async fn leave(self) -> Result<()> {
        self.node.close().await
    }
}

impl fmt::Debug for GroupMember {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupMember").field(&self.node).finish()
    }
}
