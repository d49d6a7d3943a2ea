//! All that the client asks of the place where ledger metadata is kept.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;

use crate::{Error, LedgerId, LedgerMetadata, Result};

/// Rises with each change of a ledger's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    /// Tells a ledger from one that was created under its id after it had been deleted.
    pub(crate) incarnation: i64,
    pub(crate) number: i32,
}

/// A ledger's record and the version that it was seen at.
#[derive(Clone, Debug)]
pub(crate) struct Versioned {
    pub(crate) metadata: Arc<LedgerMetadata>,
    pub(crate) version: Version,
}

impl Versioned {
    /// Passes a later reading on, unless it is of another ledger with the same id.
    pub(crate) fn same_ledger(&self, fresh: Self) -> Result<Self> {
        if fresh.version.incarnation == self.version.incarnation {
            Ok(fresh)
        } else {
            Err(Error::NoSuchLedger { ledger: self.metadata.id })
        }
    }
}

#[async_trait]
pub(crate) trait MetadataStore: Send + Sync {
    /// An id that this method never returns again, to any client.
    async fn reserve_id(&self) -> Result<LedgerId>;

    /// Stores a new record, or fails with `LedgerExists` if another creator's is there.
    async fn create(&self, metadata: LedgerMetadata) -> Result<Versioned>;

    /// The record, at least as new as every change that ended before this call.
    async fn load(&self, ledger: LedgerId) -> Result<Versioned>;

    /// Replaces the record if it is at `expected`.
    ///
    /// `None` means that it was at another version, possibly through this very request. After
    /// an error the change may have been made, or may yet be.
    async fn store(&self, metadata: &LedgerMetadata, expected: Version) -> Result<Option<Version>>;

    /// Removes the record, if there is one.
    async fn delete(&self, ledger: LedgerId) -> Result<()>;

    /// The ids of all ledgers, rising.
    fn list(&self) -> BoxStream<'static, Result<LedgerId>>;

    /// Yields whenever the record may have changed since this call returned.
    async fn watch(&self, ledger: LedgerId) -> Result<BoxStream<'static, ()>>;
}
