//! Exporting a ledger's metadata, and restoring it only to the ledger that it came from.

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::{join, join_all};

use super::{Admin, AdminError, Safety};
use crate::metadata::get_fresh;
use crate::{BookieError, Entry, Error, LedgerId, LedgerMetadata, Result};

/// The start of an export's last line, which names the ledger, because the metadata itself does not
/// hold the ledger's id. Java accepts the line in both formats: in the binary format it stops
/// reading before it, and in the text format it is a comment.
const LABEL: &str = "\n# exported from ";

impl Admin {
    /// A ledger's metadata as it is stored, **including its password**, and a last line that names
    /// the ledger and its cluster. Java's shell can restore it too.
    #[doc(alias = "dumptofile")]
    pub async fn export_metadata(&self, ledger: LedgerId) -> Result<Bytes> {
        let node = get_fresh(&self.cluster.zk, &self.ledger_path(ledger)?).await?;
        let record = node.ok_or(Error::NoSuchLedger { ledger })?.data;
        let label = format!("{LABEL}{}\n", self.origin(ledger).await?);
        Ok([&record, label.as_bytes()].concat().into())
    }

    /// Stores exported metadata under the id that it was exported from.
    ///
    /// # Errors
    ///
    /// [`AdminError::WrongRecord`] for the export of another ledger, even if forced. An export by
    /// Java's shell does not name its ledger, so it is compared with the stored metadata and with
    /// the bookies' entries instead.
    ///
    /// If checked, [`Error::LedgerExists`] if the ledger exists. Old metadata could reopen a closed
    /// ledger, or name bookies that no longer have its entries.
    #[doc(alias = "restorefromfile")]
    pub async fn restore_metadata(
        &self,
        ledger: LedgerId,
        export: &[u8],
        safety: Safety,
    ) -> Result<()> {
        let (record, origin) = split(export);
        let metadata = LedgerMetadata::decode(ledger, record).map_err(|reason| {
            Error::InvalidArgument(format!("the record cannot be restored: {reason}"))
        })?;
        let objection = match origin {
            Some(origin) if origin == self.origin(ledger).await? => None,
            Some(origin) => Some(format!("it was exported from {origin}")),
            None => self.contradiction(&metadata).await?,
        };
        if let Some(reason) = objection {
            return Err(AdminError::WrongRecord { ledger, reason }.into());
        }
        match self.cluster.store.create(&metadata, Some(ledger)).await {
            Err(Error::LedgerExists { .. }) if safety == Safety::Forced => {
                let set = self.cluster.zk.set(self.ledger_path(ledger)?, record);
                Ok(set.uncompressed().once().await.map(drop)?)
            }
            created => created.map(drop),
        }
    }

    async fn origin(&self, ledger: LedgerId) -> Result<String> {
        let cluster = self.root().instance_id().await?;
        let cluster = cluster.as_deref().map_or("with no instance id", str::trim);
        Ok(format!("ledger {ledger} of the cluster {}", cluster.escape_debug()))
    }

    /// Looks for evidence that unlabelled metadata belongs to another ledger, and describes it.
    async fn contradiction(&self, record: &LedgerMetadata) -> Result<Option<String>> {
        match self.cluster.store.load(record.id).await {
            Ok(present) if !has_same_fixed_fields(&present.metadata, record) => {
                return Ok(Some("that ledger was created with other properties".into()));
            }
            Ok(_) | Err(Error::NoSuchLedger { .. } | Error::BadMetadata { .. }) => {}
            Err(error) => return Err(error),
        }
        // The creator token is random, so another ledger with the same token is the export's real
        // source. Java writes 0 for no token.
        if record.creator_token.is_some_and(|token| token != 0) {
            let mut ledgers = self.scan();
            while let Some((id, other)) = ledgers.try_next().await? {
                let token = other.ok().flatten().and_then(|other| other.creator_token);
                if id != record.id && token == record.creator_token {
                    return Ok(Some(format!("it is that of ledger {id}")));
                }
            }
        }
        let Some(last) = record.last_entry() else { return Ok(None) };
        let seal = record.seal();
        let read = |entry| {
            let read = |bookie| self.cluster.read_copy(bookie, record.id, &seal, entry);
            join_all(Vec::from_iter(record.bookies_of(last).map(read)))
        };
        let (copies, newest) = join(read(last.wire()), read(-1)).await;
        let is_denied = |copy: &Result<Entry, BookieError>| {
            matches!(copy, Err(BookieError::Absent | BookieError::Corrupt))
        };
        let ends_elsewhere = copies.iter().all(is_denied)
            || copies.iter().flatten().any(|entry| Some(entry.ledger_length()) != record.length())
            || newest.iter().flatten().any(|entry| entry.confirmed() > last.wire());
        Ok(ends_elsewhere
            .then(|| format!("on the bookies, that ledger does not end with entry {last}")))
    }
}

/// Whether two versions of metadata agree in the fields that never change.
fn has_same_fixed_fields(one: &LedgerMetadata, other: &LedgerMetadata) -> bool {
    // Not every client keeps the time and the token when it changes a record.
    let differ =
        |pair| matches!(pair, (Some(one), Some(other)) if one != other && one != 0 && other != 0);
    (one.quorum, one.digest, &one.password, &one.custom)
        == (other.quorum, other.digest, &other.password, &other.custom)
        && !differ((one.created, other.created))
        && !differ((one.creator_token, other.creator_token))
}

/// The record, and the origin that its label names.
fn split(export: &[u8]) -> (&[u8], Option<&str>) {
    let at = export.windows(LABEL.len()).rposition(|bytes| bytes == LABEL.as_bytes());
    let labelled = at.and_then(|at| {
        let origin = str::from_utf8(&export[at + LABEL.len()..]).ok()?.trim_end();
        (!origin.contains(char::is_control)).then_some((&export[..at], Some(origin)))
    });
    labelled.unwrap_or((export, None))
}
