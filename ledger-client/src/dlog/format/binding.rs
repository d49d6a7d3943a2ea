//! The data of a namespace's znode: two header lines, and a struct in Thrift's JSON protocol.

use serde_json::{Value, json};

const HEADER: &str = "1\nBKDL\n";

/// Where a namespace keeps its ledgers and its streams. Java's binding can name separate servers
/// for readers. This client ignores those, and always uses the writers' servers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    /// The ZooKeeper of the BookKeeper cluster, and the cluster's root there.
    pub(crate) ledger_hosts: String,
    pub(crate) ledger_root: String,
    /// The ZooKeeper of the streams, unless it is the one in the namespace's URI.
    pub(crate) stream_hosts: Option<String>,
    /// The number of a new stream's first segment.
    pub(crate) first_segment: u64,
}

impl Binding {
    pub(crate) fn decode(data: &[u8]) -> Result<Self, String> {
        let fields = (data.strip_prefix(HEADER.as_bytes()))
            .ok_or("its data is not the binding of a DistributedLog namespace")?;
        let fields: Value = serde_json::from_slice(fields)
            .map_err(|error| format!("the namespace's binding is damaged: {error}"))?;
        let text = |id: &str| fields[id]["str"].as_str().map(str::to_owned);
        if fields["10"]["tf"] == 1 {
            return Err("the namespace is federated, which this client does not support".into());
        }
        let first_segment = match &fields["9"] {
            Value::Null => 1,
            field => (field["i64"].as_i64().and_then(|number| number.try_into().ok()))
                .ok_or("the binding's first segment number is not a number from 0 up")?,
        };
        Ok(Self {
            ledger_hosts: text("1").ok_or("the binding names no ZooKeeper for the ledgers")?,
            ledger_root: text("2").ok_or("the binding names no ledger root")?,
            stream_hosts: text("6"),
            first_segment,
        })
    }

    pub(crate) fn encode(&self) -> String {
        let mut fields = json!({
            "1": { "str": self.ledger_hosts },
            "2": { "str": self.ledger_root },
        });
        if let Some(hosts) = &self.stream_hosts {
            fields["6"] = json!({ "str": hosts });
        }
        if self.first_segment != 1 {
            fields["9"] = json!({ "i64": self.first_segment });
        }
        format!("{HEADER}{fields}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(fields: &str) -> Result<Binding, String> {
        Binding::decode(format!("{HEADER}{fields}").as_bytes())
    }

    #[test]
    fn the_writers_servers_are_used() {
        let binding = decode(
            r#"{"1":{"str":"bw"},"2":{"str":"/l"},"3":{"tf":1},"5":{"str":"br"},"6":{"str":"sw"},
                "7":{"str":"sr"},"9":{"i64":40},"10":{"tf":0}}"#,
        );
        let expected = Binding {
            ledger_hosts: "bw".into(),
            ledger_root: "/l".into(),
            stream_hosts: Some("sw".into()),
            first_segment: 40,
        };
        assert_eq!(binding.as_ref(), Ok(&expected));
        assert_eq!(Binding::decode(expected.encode().as_bytes()), binding);
    }

    #[test]
    fn unusable_bindings_are_explained() {
        for (fields, cause) in [
            (r#"{"1":{"str":"a"},"2":{"str":"/l"},"10":{"tf":1}}"#, "federated"),
            (r#"{"1":{"str":"a"},"2":{"str":"/l"},"9":{"i64":-1}}"#, "first segment"),
            (r#"{"1":{"str":"a"}}"#, "ledger root"),
            ("[]", "no ZooKeeper"),
            ("{", "damaged"),
        ] {
            assert!(decode(fields).unwrap_err().contains(cause), "{fields}");
        }
    }
}
