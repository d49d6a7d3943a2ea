//! An instance's announcement of itself.

use super::{ServiceInstance, spring};
use crate::nodes::{NodeState, PersistentNode};
use crate::{Curator, Error, ErrorKind, Result, ZPath};

/// Keeps one instance announced. Dropping it, or closing the client, withdraws the instance.
///
/// The node is made again if it is deleted or its session ends. Unlike in Java, a reconnect in the
/// same session leaves it alone, so the instance's clients see nothing.
#[derive(Debug)]
#[must_use = "dropping it withdraws the instance"]
pub struct Registration {
    node: PersistentNode,
}

impl Registration {
    pub(super) async fn start(
        zk: &Curator,
        path: ZPath,
        mut instance: ServiceInstance,
    ) -> Result<Self> {
        spring::reconcile(&mut instance, true);
        // The id is unique, so a sequential node can be found by it after a lost reply.
        let node =
            PersistentNode::builder(zk, path).mode(instance.service_type.mode()).unprotected();
        Ok(Self { node: node.data(encode(&instance)?).await? })
    }

    /// The instance as it was last written.
    pub fn instance(&self) -> ServiceInstance {
        serde_json::from_slice(&self.node.data()).expect("only JSON that parses is written")
    }

    /// What was last seen of the instance's node.
    pub fn state(&self) -> NodeState {
        self.node.state()
    }

    /// Changes the instance in place, for example to disable it while it drains.
    ///
    /// # Errors
    /// Those of [`PersistentNode::set_data`], or [`ErrorKind::InvalidArgument`] if `change` touches the
    /// name, the id or the type.
    #[doc(alias = "updateService")]
    pub async fn update(&mut self, change: impl FnOnce(&mut ServiceInstance)) -> Result<()> {
        let old = self.instance();
        let mut new = old.clone();
        change(&mut new);
        if (&new.name, &new.id, new.service_type) != (&old.name, &old.id, old.service_type) {
            let detail = "another name, id or type makes another instance; register that";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        spring::reconcile(&mut new, old.enabled);
        self.node.set_data(encode(&new)?).await
    }

    /// Withdraws the instance. Nothing brings it back, not even a reconnect at that moment (CURATOR-164).
    ///
    /// # Errors
    /// Those of [`PersistentNode::close`].
    #[doc(alias = "unregisterService")]
    pub async fn unregister(self) -> Result<()> {
        self.node.close().await
    }

    /// Stops keeping the instance and leaves its node, which is how a static one outlives the program
    /// that registered it.
    pub fn detach(self) {
        self.node.detach();
    }
}

/// Refuses what no reader could parse, such as a payload that is nested too deeply.
fn encode(instance: &ServiceInstance) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(instance)
        .and_then(|json| serde_json::from_slice::<ServiceInstance>(&json).map(|_| json));
    json.map_err(|cause| {
        Error::not_sent(ErrorKind::InvalidData, "the instance has no usable JSON")
            .with_source(cause)
    })
}
