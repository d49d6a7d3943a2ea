//! The map of racks that Pulsar keeps beside a cluster's root.

use std::collections::BTreeMap;

use curator_framework::{Curator, ErrorKind};
use serde::Deserialize;

use crate::metadata::get_or_none;
use crate::{Bookie, Error, Result};

/// The rack of each bookie that has one, by the name that the operator gave: its id or its address.
#[derive(Debug, Default)]
pub(crate) struct Racks(BTreeMap<String, String>);

#[derive(Deserialize)]
struct Listed {
    rack: Option<String>,
}

impl Racks {
    /// Where the map would be. Pulsar's root is always called `ledgers`.
    pub(super) fn path(root: &str) -> Option<String> {
        Some(format!("{}/bookies", root.strip_suffix("/ledgers")?))
    }

    /// Reads the map. The node may belong to another program, so data that cannot be used counts as
    /// no map.
    pub(super) async fn read(zk: &Curator, root: &str) -> Result<Self> {
        let Some(path) = Self::path(root) else { return Ok(Self::default()) };
        let racks = match get_or_none(zk, &path).await {
            Ok(Some(node)) if !node.data.is_empty() => {
                Self::decode(&node.data).map_err(|error| error.to_string())
            }
            Ok(_) => Ok(Self::default()),
            Err(Error::ZooKeeper(error))
                if matches!(error.kind(), ErrorKind::NoAuth | ErrorKind::TooLarge { .. }) =>
            {
                Err(error.to_string())
            }
            Err(error) => return Err(error),
        };
        Ok(racks.unwrap_or_else(|error| {
            tracing::warn!(path, error, "cannot read Pulsar's rack map, so racks are ignored");
            Self::default()
        }))
    }

    /// The bookies are listed in groups, which matter only to Pulsar's brokers.
    pub(crate) fn decode(data: &[u8]) -> serde_json::Result<Self> {
        let groups: BTreeMap<String, BTreeMap<String, Listed>> = serde_json::from_slice(data)?;
        let racks = groups.into_values().flatten().filter_map(|(bookie, listed)| {
            let rack = listed.rack?;
            // Pulsar takes `a` and `/a` for the same rack, and `/` for none.
            let name = rack.trim().trim_start_matches('/');
            (!name.is_empty()).then(|| (bookie, format!("/{name}")))
        });
        Ok(Self(racks.collect()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn of(&self, bookie: &Bookie) -> Option<String> {
        let by_address = || self.0.get(&bookie.address.as_ref()?.to_string());
        self.0.get(bookie.id.as_str()).or_else(by_address).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bookies_are_found_in_any_group_by_id_or_address() {
        let map = br#"{"default": {"a:1": {"rack": "r1", "hostname": "a"}, "b:1": {"rack": "/"}},
                       "fast": {"named": {"rack": "/eu/r2"}, "c:1": {"hostname": "c"}}}"#;
        let racks = Racks::decode(map).unwrap();
        let bookie = |id: &str| Bookie::new(id.parse().unwrap());
        let found = ["a:1", "b:1", "c:1", "named"].map(|id| racks.of(&bookie(id)));
        assert_eq!(found, [Some("/r1".into()), None, None, Some("/eu/r2".into())]);
        let renamed = Bookie { id: "other".parse().unwrap(), ..bookie("a:1") };
        assert_eq!(racks.of(&renamed).as_deref(), Some("/r1"));
    }
}
