//! The nodes of a partitioner, and their data. Names in paths and plans are escaped.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::locks::{escape_key, unescape_key};
use crate::{Bytes, Error, ErrorKind, Receipts, Result, ZPath};

/// The prefix of a worker's ephemeral node.
pub(super) const LIVE: &str = "live-";
/// The prefix of the persistent node of a worker that has a restart grace.
pub(super) const KEPT: &str = "kept-";

/// A single worker may have to own every partition. So all the names must fit in one node, and all
/// the lock nodes must fit in one session, provided that the paths are short.
const MAX_PARTITIONS: usize = 20_000;
const MAX_NAME_BYTES: usize = 512 << 10;

#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) root: ZPath,
    pub(super) group: ZPath,
    pub(super) plan: ZPath,
    pub(super) receipts: Receipts,
}

impl Layout {
    pub(super) fn new(root: ZPath) -> Result<Self> {
        let (group, plan) = (root.child("group")?, root.child("plan")?);
        Ok(Self { receipts: Receipts::near(&group)?, root, group, plan })
    }

    pub(super) fn member(&self, kind: &str, worker: &str) -> Result<ZPath> {
        self.group.child([kind, worker].concat())
    }

    pub(super) fn lock(&self, partition: &str) -> Result<ZPath> {
        self.root.child("owners")?.child(partition)
    }

    pub(super) fn checkpoint(&self, partition: &str) -> Result<ZPath> {
        self.root.child("checkpoints")?.child(partition)
    }
}

pub(super) fn unescape(name: &str) -> String {
    unescape_key(name).and_then(|it| String::from_utf8(it).ok()).unwrap_or_else(|| name.to_owned())
}

pub(super) fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("our own records have only text as keys").into()
}

/// Which partitions there are.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum PartitionSet {
    Count(u32),
    Names(BTreeSet<String>),
}

impl PartitionSet {
    pub(super) fn read(data: &[u8]) -> Result<Self> {
        if data.is_empty() {
            return Ok(Self::Count(0));
        }
        let set: Self = serde_json::from_slice(data).map_err(|cause| {
            Error::not_sent(ErrorKind::InvalidData, format!("not a set of partitions: {cause}"))
        })?;
        set.check().map(|()| set)
    }

    pub(super) fn check(&self) -> Result<()> {
        let (count, bytes) = match self {
            Self::Count(count) => (*count as usize, 0),
            Self::Names(names) => (names.len(), names.iter().map(|it| escape_key(it).len()).sum()),
        };
        if count > MAX_PARTITIONS || bytes > MAX_NAME_BYTES {
            let detail = format!(
                "a set has at most {MAX_PARTITIONS} partitions, with {MAX_NAME_BYTES} bytes of \
                 names; this one has {count}, with {bytes}"
            );
            return Err(Error::not_sent(ErrorKind::InvalidArgument, detail));
        }
        Ok(())
    }

    pub(super) fn into_names(self) -> Vec<String> {
        match self {
            Self::Count(count) => (0..count).map(|number| number.to_string()).collect(),
            Self::Names(names) => names.into_iter().collect(),
        }
    }
}

/// What a worker says about itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) weight: u32,
    /// The restart grace in milliseconds: how long the worker keeps its share after it has gone.
    pub(super) grace: u64,
}

/// One worker's part of the plan.
pub(super) type Share = BTreeSet<String>;

pub(super) fn read_share(data: &[u8]) -> Share {
    String::from_utf8_lossy(data).lines().map(str::to_owned).collect()
}

pub(super) fn write_share(share: &Share) -> Bytes {
    share.iter().flat_map(|partition| [partition, "\n"]).collect::<String>().into()
}
