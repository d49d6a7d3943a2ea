//! A ledger's record together with the version that it was seen at.

use std::sync::Arc;

use curator_framework::Stat;

use crate::{Error, LedgerMetadata, Result};

/// Rises with each change of a ledger's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    /// Tells a ledger from one that was created under its id after it had been deleted.
    pub(crate) incarnation: i64,
    pub(crate) number: i32,
}

impl From<Stat> for Version {
    fn from(stat: Stat) -> Self {
        Self { incarnation: stat.czxid.0, number: stat.version }
    }
}

/// A ledger's record and the version that it was seen at.
#[derive(Clone, Debug)]
pub(crate) struct Versioned {
    pub(crate) metadata: Arc<LedgerMetadata>,
    pub(crate) version: Version,
}

impl Versioned {
    /// Returns `fresh`, or an error if it describes another ledger that was created under the same
    /// id.
    pub(crate) fn same_ledger(&self, fresh: Self) -> Result<Self> {
        if fresh.version.incarnation == self.version.incarnation {
            Ok(fresh)
        } else {
            Err(Error::NoSuchLedger { ledger: self.metadata.id })
        }
    }
}
