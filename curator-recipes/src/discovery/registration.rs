//! Keeps one instance of a service registered.

use super::{ServiceInstance, spring};
use crate::nodes::{NodeState, PersistentNode};
use crate::{Curator, Error, ErrorKind, Result, ZPath};

/// Keeps one instance registered. Dropping it, or closing the client, unregisters the instance.
///
/// The node is created again if it is deleted or its session ends. Unlike in Java, a reconnect in
/// the same session does not rewrite the node, so the instance's clients see no change.
#[derive(Debug)]
#[must_use = "dropping it unregisters the instance"]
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
        // Java names the node after the id alone, so it gets no protection prefix.
        let node =
            PersistentNode::builder(zk, path).mode(instance.service_type.mode()).unprotected();
        Ok(Self { node: node.data(encode(&instance)?).await? })
    }

    /// The instance as it was last written.
    pub fn instance(&self) -> ServiceInstance {
        serde_json::from_slice(&self.node.data()).expect("only JSON that parses is written")
    }

    /// The last known state of the instance's node.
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
            let detail = "an update cannot change the name, id or type; register a new instance";
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        spring::reconcile(&mut new, old.enabled);
        self.node.set_data(encode(&new)?).await
    }

    /// Unregisters the instance. It stays unregistered even if the client reconnects at that moment
    /// (CURATOR-164).
    ///
    /// # Errors
    /// Those of [`PersistentNode::close`].
    #[doc(alias = "unregisterService")]
    pub async fn unregister(self) -> Result<()> {
        self.node.close().await
    }

    /// Stops keeping the instance, and leaves its node in place. Use this to let a static instance
    /// outlive the program that registered it.
    pub fn detach(self) {
        self.node.detach();
    }
}

/// Encodes the instance. Fails if the JSON cannot be parsed back, as when a payload is nested too
/// deeply.
fn encode(instance: &ServiceInstance) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(instance)
        .and_then(|json| serde_json::from_slice::<ServiceInstance>(&json).map(|_| json));
    json.map_err(|cause| {
        Error::not_sent(ErrorKind::InvalidData, "the instance has no usable JSON")
            .with_source(cause)
    })
}
