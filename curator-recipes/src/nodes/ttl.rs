//! A node that outlives its owner by a set time.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;

use super::{NodeState, PersistentNode, PersistentNodeBuilder};
use crate::{Bytes, CreateMode, Curator, Deadline, ErrorKind, IntoData, Receipts, Result, ZPath};

/// A node that stays for as long as its owner can reach ZooKeeper, in any session. The server
/// deletes it once the owner has been silent for the time to live (TTL). The servers need
/// `extendedTypesEnabled`.
///
/// ```
/// # use std::time::Duration;
/// # use curator_recipes::nodes::TtlNode;
/// # use curator_recipes::Curator;
/// # async fn run(zk: Curator) -> curator_recipes::Result<()> {
/// let node = TtlNode::builder(&zk, "/jobs/import", Duration::from_secs(600)).data("17%").await?;
/// node.set_data("18%").await?;
/// # Ok(())
/// # }
/// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
/// ```
///
/// Dropping the handle deletes nothing: a process that restarts in time takes the node over.
///
/// # Layout
/// The owner keeps the node alive by writing to its child, `touch`, so that watches on the node
/// itself do not fire. Both nodes have the TTL, so the node expires even if its owner dies before
/// the first write.
///
/// # Suspension and expiry
/// Neither node belongs to a session, and the writes continue in the next session. If the node
/// expires during an outage, it is created again afterwards.
#[doc(alias = "PersistentTtlNode")]
#[derive(Debug)]
#[must_use = "dropping it lets the node expire"]
pub struct TtlNode(PersistentNode);

/// A [`TtlNode`] that has not started. Awaiting it starts the node and waits until it is present.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited or started"]
pub struct TtlNodeBuilder {
    zk: Curator,
    node: PersistentNodeBuilder,
    child: String,
    ttl: Duration,
    touches_per_ttl: u32,
}

impl TtlNode {
    /// A builder for an empty node. Missing parents are created as temporary parents.
    pub fn builder(zk: &Curator, path: impl AsRef<str>, ttl: Duration) -> TtlNodeBuilder {
        let mut node = PersistentNode::builder(zk, path).mode(CreateMode::PersistentWithTtl(ttl));
        node.outlives_handle = true;
        TtlNodeBuilder { zk: zk.unpinned(), node, child: "touch".into(), ttl, touches_per_ttl: 2 }
    }

    /// See [`PersistentNode::state`].
    pub fn state(&self) -> NodeState {
        self.0.state()
    }

    /// See [`PersistentNode::wait_until_present`].
    ///
    /// # Errors
    /// As for that method, or [`ErrorKind::Unsupported`] if the servers do not allow TTL nodes.
    pub async fn wait_until_present(&self, deadline: impl Into<Deadline>) -> Result<ZPath> {
        self.0.wait_until_present(deadline).await
    }

    /// See [`PersistentNode::set_data`].
    ///
    /// # Errors
    /// As for that method.
    pub async fn set_data(&self, data: impl IntoData) -> Result<()> {
        self.0.set_data(data).await
    }
}

impl TtlNodeBuilder {
    /// The node's data.
    pub fn data(self, data: impl IntoData) -> Self {
        Self { node: self.node.data(data), ..self }
    }

    /// The name of the child that is written to, in place of `touch`.
    pub fn child_name(self, name: impl Into<String>) -> Self {
        Self { child: name.into(), ..self }
    }

    /// How many times the child is written to within one TTL. The default and the minimum are 2.
    #[doc(alias = "touchScheduleFactor")]
    pub fn touches_per_ttl(self, touches: u32) -> Self {
        Self { touches_per_ttl: touches.max(2), ..self }
    }

    /// Starts keeping the node, without waiting for it.
    ///
    /// # Errors
    /// Those of [`PersistentNodeBuilder::start`].
    pub fn start(self) -> Result<TtlNode> {
        let child = ZPath::root().child(&self.child)?;
        let node = self.node.start()?;
        let period = self.ttl / self.touches_per_ttl;
        let states = node.state.clone();
        drop(self.zk.in_background(|zk| keep_touching(zk, states, child, self.ttl, period)));
        Ok(TtlNode(node))
    }
}

impl IntoFuture for TtlNodeBuilder {
    type Output = Result<TtlNode>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let node = self.start()?;
            node.0.first_present().await.map(|()| node)
        }
        .boxed()
    }
}

/// Writes to the child once in each `period` while the node is present. Ends when the node is no
/// longer kept.
async fn keep_touching(
    zk: Curator,
    mut states: watch::Receiver<NodeState>,
    child: ZPath,
    ttl: Duration,
    period: Duration,
) -> Result<()> {
    loop {
        let state = states.borrow_and_update().clone();
        let touch_in_turn = async {
            let NodeState::Present(parent) = &state else { return std::future::pending().await };
            let (child, mut outage, mut last_failure) = (parent.join(&child), zk.outage(), None);
            loop {
                let pause = tokio::time::sleep(period);
                match touch(&zk, &child, ttl).await {
                    Ok(()) => last_failure = None,
                    Err(error) if error.kind().is_outage() => match outage.pause().await {
                        Ok(()) => continue,
                        Err(_) => return,
                    },
                    Err(error) => {
                        if last_failure.replace(error.kind()) != Some(error.kind()) {
                            zk.report_background_error(error);
                        }
                    }
                }
                pause.await;
            }
        };
        tokio::select! {
            biased;
            changed = states.changed() => if changed.is_err() { return Ok(()) },
            () = touch_in_turn => return Ok(()),
        }
    }
}

/// Creates the child, or writes to it.
///
/// A missing parent is no error, because the keeper is about to create it again. A conflict is no
/// error either, because the other write has renewed the TTL too. The write names a version, so
/// that a delayed copy cannot renew the TTL after this process has died.
async fn touch(zk: &Curator, child: &ZPath, ttl: Duration) -> Result<()> {
    let touched = match zk.exists(child).await? {
        Some(stat) => zk.set(child, Bytes::new()).version(stat.version).await.map(drop),
        None => {
            let create = zk.create(child).mode(CreateMode::PersistentWithTtl(ttl));
            create.receipts(&Receipts::near(&ZPath::root())?).timeout(ttl).await.map(drop)
        }
    };
    let harmless = [ErrorKind::NoNode, ErrorKind::NodeExists, ErrorKind::BadVersion];
    touched.or_else(|error| if harmless.contains(&error.kind()) { Ok(()) } else { Err(error) })
}
