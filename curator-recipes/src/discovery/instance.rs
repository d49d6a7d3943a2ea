//! One instance of a service, in Java Curator's JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

use super::{Payload, UriSpec};
use crate::CreateMode;

/// Where one instance of a service can be reached.
///
/// ```
/// # use curator_recipes::discovery::ServiceInstance;
/// let instance = ServiceInstance::new("billing", "10.0.0.7", 8080);
/// let secure = ServiceInstance { id: "billing-1".into(), ssl_port: Some(8443), ..instance };
/// assert_eq!(secure.uri(), "https://10.0.0.7:8443");
/// ```
// Java clients depend on the names of the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceInstance {
    /// The service.
    pub name: String,
    /// Unique within the service.
    pub id: String,
    /// A host name or an IP address.
    pub address: Option<String>,
    /// The port without TLS.
    pub port: Option<u16>,
    /// The port with TLS.
    pub ssl_port: Option<u16>,
    /// Anything else that its clients should know.
    pub payload: Option<Payload>,
    /// When it started, in milliseconds since the Unix epoch.
    #[serde(rename = "registrationTimeUTC", default)]
    pub registration_time_utc: i64,
    /// How long its node lives.
    #[serde(default, deserialize_with = "null_as_default")]
    pub service_type: ServiceType,
    /// How its [`uri`](Self::uri) is made.
    pub uri_spec: Option<UriSpec>,
    /// Whether providers may choose it. It is written only when false, as Java's readers before
    /// Curator 2.12 refuse the field (CURATOR-275).
    #[serde(default = "is_enabled_by_default", skip_serializing_if = "Clone::clone")]
    pub enabled: bool,
}

/// How long an instance's node lives if its process dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ServiceType {
    /// It ends with its session.
    #[default]
    Dynamic,
    /// It ends with its session, and its name is the id and a number.
    DynamicSequential,
    /// It stays, though Java's REST server removes it once it is old.
    Static,
    /// It stays.
    Permanent,
}

impl ServiceInstance {
    /// A dynamic instance with a random id, which starts now.
    pub fn new(name: impl Into<String>, address: impl Into<String>, port: u16) -> Self {
        let now = curator_framework::host::unix_time();
        Self {
            name: name.into(),
            id: curator_framework::host::unique_id(),
            address: Some(address.into()),
            port: Some(port),
            ssl_port: None,
            payload: None,
            registration_time_utc: now.as_millis().try_into().unwrap_or(i64::MAX),
            service_type: ServiceType::Dynamic,
            uri_spec: None,
            enabled: true,
        }
    }

    /// Adds the payload that Spring Cloud Zookeeper expects and, unless there is one, a URI spec for
    /// the present ports: Java makes no URI without it.
    #[must_use]
    pub fn for_spring(mut self, metadata: &BTreeMap<String, String>) -> Self {
        let class = Some("org.springframework.cloud.zookeeper.discovery.ZookeeperInstance".into());
        let value = json!({ "id": self.id, "name": self.name, "metadata": metadata });
        self.uri_spec = self.uri_spec.take().or_else(|| Some(UriSpec::plain(&self)));
        Self { payload: Some(Payload { class, value }), ..self }
    }

    /// What its URI spec makes of it. With none, its scheme, its address and the port of that scheme.
    #[doc(alias = "buildUriSpec")]
    pub fn uri(&self) -> String {
        match &self.uri_spec {
            Some(spec) => spec.build(self),
            None => UriSpec::plain(self).build(self),
        }
    }
}

impl ServiceType {
    pub(super) fn mode(self) -> CreateMode {
        match self {
            Self::Dynamic => CreateMode::Ephemeral,
            Self::DynamicSequential => CreateMode::EphemeralSequential,
            Self::Static | Self::Permanent => CreateMode::Persistent,
        }
    }

    pub(super) fn lower_case(self) -> &'static str {
        match self {
            Self::Dynamic => "dynamic",
            Self::DynamicSequential => "dynamic_sequential",
            Self::Static => "static",
            Self::Permanent => "permanent",
        }
    }
}

fn is_enabled_by_default() -> bool {
    true
}

fn null_as_default<'de, D: Deserializer<'de>>(json: D) -> Result<ServiceType, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_null_and_unknown_fields_are_accepted() {
        let json = r#"{"name":"a","id":"1","serviceType":null,"zone":"b"}"#;
        let instance: ServiceInstance = serde_json::from_str(json).unwrap();
        assert_eq!((instance.enabled, instance.service_type), (true, ServiceType::Dynamic));
        assert!(serde_json::from_str::<ServiceInstance>("{}").is_err());
    }

    #[test]
    fn enabled_is_written_only_when_false() {
        let instance = ServiceInstance::new("a", "host", 1);
        assert!(serde_json::to_value(&instance).unwrap().get("enabled").is_none());
        let disabled = ServiceInstance { enabled: false, ..instance };
        assert_eq!(serde_json::to_value(disabled).unwrap()["enabled"], false);
    }
}
