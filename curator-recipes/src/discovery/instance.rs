//! One instance of a service, in Java Curator's JSON.

use serde::{Deserialize, Deserializer, Serialize};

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
    /// The port without TLS. A negative number in the JSON is read as `None`, because Druid writes
    /// one for a port that is switched off.
    #[serde(default, deserialize_with = "negative_as_none")]
    pub port: Option<u16>,
    /// The port with TLS. A negative number is read as `None` here too.
    #[serde(default, deserialize_with = "negative_as_none")]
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
    /// Whether providers may choose this instance. The field is written only when it is false,
    /// because Java Curator before 2.12 cannot parse it (CURATOR-275).
    ///
    /// Spring Cloud ignores this field, and uses `instance_status` in the payload's metadata
    /// instead. Discovery keeps the two consistent. A status other than `UP` is read as disabled,
    /// and a disabled instance with Spring's payload is written with the status `OUT_OF_SERVICE`.
    #[serde(default = "is_enabled_by_default", skip_serializing_if = "Clone::clone")]
    pub enabled: bool,
}

/// How long an instance's node lives if its process dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ServiceType {
    /// The node is deleted when its session ends.
    #[default]
    Dynamic,
    /// Like `Dynamic`, but the node's name is the id followed by a sequence number.
    DynamicSequential,
    /// The node outlives its session. Java's discovery REST server deletes it once it is old.
    Static,
    /// The node outlives its session, and nothing deletes it.
    Permanent,
}

impl ServiceInstance {
    /// A dynamic instance with a random id, and the present time as its registration time.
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

    /// The instance's URI, built from its [`uri_spec`](Self::uri_spec). Without a spec it is
    /// `https://<address>:<ssl_port>` if there is a TLS port, and otherwise
    /// `http://<address>:<port>`.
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

fn negative_as_none<'de, D: Deserializer<'de>>(json: D) -> Result<Option<u16>, D::Error> {
    let port = Option::<i64>::deserialize(json)?.filter(|port| *port >= 0);
    let too_high = |port| serde::de::Error::custom(format!("{port} is not a port"));
    port.map(|port| port.try_into().map_err(|_| too_high(port))).transpose()
}

fn null_as_default<'de, D: Deserializer<'de>>(json: D) -> Result<ServiceType, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn missing_null_and_unknown_fields_are_accepted() {
        let json = r#"{"name":"a","id":"1","serviceType":null,"zone":"b"}"#;
        let instance: ServiceInstance = serde_json::from_str(json).unwrap();
        assert_eq!((instance.enabled, instance.service_type), (true, ServiceType::Dynamic));
        assert!(serde_json::from_str::<ServiceInstance>("{}").is_err());
    }

    #[test]
    fn a_negative_port_is_off_and_a_huge_one_is_an_error() {
        let parse = |port: i32, ssl_port: i32| {
            let json = json!({"name": "broker", "id": "1", "port": port, "sslPort": ssl_port});
            serde_json::from_value::<ServiceInstance>(json).map_err(|error| error.to_string())
        };
        let plain = parse(8082, -1).unwrap();
        assert_eq!((plain.port, plain.ssl_port), (Some(8082), None));
        assert_eq!(parse(-1, 8282).unwrap().port, None);
        assert_eq!(parse(65536, -1).unwrap_err(), "65536 is not a port");
    }

    #[test]
    fn enabled_is_written_only_when_false() {
        let instance = ServiceInstance::new("a", "host", 1);
        assert!(serde_json::to_value(&instance).unwrap().get("enabled").is_none());
        let disabled = ServiceInstance { enabled: false, ..instance };
        assert_eq!(serde_json::to_value(disabled).unwrap()["enabled"], false);
    }
}
