//! Works with Spring Cloud Zookeeper, which expects its own payload, and disables an instance
//! through a status in that payload.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Payload, ServiceInstance, UriSpec};

/// The class of the payload that Spring reads and writes.
const CLASS: &str = "org.springframework.cloud.zookeeper.discovery.ZookeeperInstance";

const STATUS: &str = "instance_status";
const UP: &str = "UP";
const OUT_OF_SERVICE: &str = "OUT_OF_SERVICE";

impl ServiceInstance {
    /// Adds the payload that Spring Cloud Zookeeper expects. If the instance has no URI spec, this
    /// also adds one for its present ports, because Java cannot build a URI without a spec.
    #[must_use]
    pub fn for_spring(mut self, metadata: &BTreeMap<String, String>) -> Self {
        let class = Some(CLASS.into());
        let value = json!({ "id": self.id, "name": self.name, "metadata": metadata });
        self.uri_spec = self.uri_spec.take().or_else(|| Some(UriSpec::plain(&self)));
        Self { payload: Some(Payload { class, value }), ..self }
    }
}

/// Whether Spring's load balancer would use the instance. It does if the status is missing, blank
/// or `UP`. An instance with another kind of payload has no status.
pub(super) fn is_up(instance: &ServiceInstance) -> bool {
    let payload = instance.payload.as_ref().filter(|it| it.class.as_deref() == Some(CLASS));
    let status = payload.and_then(|payload| payload.value["metadata"][STATUS].as_str());
    status.is_none_or(|status| status.trim().is_empty() || status.eq_ignore_ascii_case(UP))
}

/// Makes `enabled` and the status agree before an instance is written.
///
/// Before the caller's change, both said `was_enabled`. If they disagree now, the one that differs
/// from `was_enabled` is the one that the caller changed, and the other is set to match it.
pub(super) fn reconcile(instance: &mut ServiceInstance, was_enabled: bool) {
    let (is_up, enabled) = (is_up(instance), instance.enabled);
    let Some(metadata) = metadata(instance).filter(|_| is_up != enabled) else { return };
    // If the caller has put in a new payload with no status, `enabled` decides.
    if enabled != was_enabled || !metadata.contains_key(STATUS) {
        metadata.insert(STATUS.into(), if enabled { UP } else { OUT_OF_SERVICE }.into());
    } else {
        instance.enabled = is_up;
    }
}

/// The metadata in Spring's payload, which is added if it is missing. `None` for any other payload.
fn metadata(instance: &mut ServiceInstance) -> Option<&mut Map<String, Value>> {
    let payload = instance.payload.as_mut().filter(|it| it.class.as_deref() == Some(CLASS))?;
    let metadata = payload.value.as_object_mut()?.entry("metadata").or_insert(Value::Null);
    if metadata.is_null() {
        *metadata = Map::new().into();
    }
    metadata.as_object_mut()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(was_enabled: bool, given: (bool, Option<&str>), written: (bool, Option<&str>)) {
        let metadata = given.1.iter().map(|status| (STATUS.into(), status.to_string())).collect();
        let mut instance = ServiceInstance::new("a", "host", 1).for_spring(&metadata);
        instance.enabled = given.0;
        reconcile(&mut instance, was_enabled);
        assert_eq!(instance.enabled, is_up(&instance));
        let status = instance.payload.as_ref().unwrap().value["metadata"][STATUS].as_str();
        assert_eq!((instance.enabled, status), written);
    }

    #[test]
    fn the_flag_or_the_status_follows_whichever_was_changed() {
        check(true, (true, None), (true, None));
        check(true, (true, Some("up")), (true, Some("up")));
        check(true, (false, None), (false, Some(OUT_OF_SERVICE)));
        check(true, (false, Some(UP)), (false, Some(OUT_OF_SERVICE)));
        check(true, (true, Some("DOWN")), (false, Some("DOWN")));
        check(false, (true, Some(OUT_OF_SERVICE)), (true, Some(UP)));
        check(false, (false, Some(UP)), (true, Some(UP)));
        check(false, (false, None), (false, Some(OUT_OF_SERVICE)));
    }
}
