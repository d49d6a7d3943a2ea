//! The switches of Java's autorecovery service.

use std::time::Duration;

use curator_framework::ErrorKind;
use prost::Message;

use super::{Admin, AdminError};
use crate::metadata::{children_or_none, get_fresh, get_or_none};
use crate::{BookieId, Error, Result};

const DISABLE: &str = "underreplication/disable";
const DELAY: &str = "underreplication/lostBookieRecoveryDelay";
const ELECTION: &str = "underreplication/auditorelection";
const PULSAR_AUDITOR: &str = "underreplication/leader";

/// A check that the auditor runs at long intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuditCheck {
    /// Reads from every fragment of every ledger.
    AllLedgers,
    /// Compares ensembles with the placement policy.
    Placement,
    /// Compares the entries that bookies have with those that they should have.
    Replicas,
}

#[derive(Message)]
struct LastRun {
    #[prost(uint64, required, tag = "1")]
    millis: u64,
}

impl Admin {
    /// Whether autorecovery is enabled. The service may be enabled and yet not be running.
    #[doc(alias = "autorecovery")]
    pub async fn is_autorecovery_enabled(&self) -> Result<bool> {
        Ok(get_fresh(&self.cluster.zk, &self.path(DISABLE)).await?.is_none())
    }

    /// Lets autorecovery work.
    pub async fn enable_autorecovery(&self) -> Result<()> {
        Ok(self.cluster.zk.delete(self.path(DISABLE)).quiet().await?)
    }

    /// Pauses autorecovery, as for a rolling restart of the bookies.
    pub async fn disable_autorecovery(&self) -> Result<()> {
        self.put(DISABLE, Vec::new()).await
    }

    /// The elected auditor.
    #[doc(alias = "whoisauditor")]
    pub async fn auditor(&self) -> Result<Option<BookieId>> {
        let election = self.path(ELECTION);
        self.cluster.zk.sync(&election).await?;
        let mut votes = children_or_none(&self.cluster.zk, &election).await?;
        votes.retain(|vote| vote.starts_with("V_"));
        votes.sort_unstable();
        for vote in votes {
            let path = format!("{election}/{vote}");
            if let Some(auditor) = self.read_text(path, |vote, _| vote.required("bookieId")).await?
            {
                return Ok(Some(auditor));
            }
        }
        // Pulsar's metadata driver has no election nodes. Its auditor holds a single node, with its
        // id in JSON.
        let path = self.path(PULSAR_AUDITOR);
        let Some(node) = get_or_none(&self.cluster.zk, &path).await? else { return Ok(None) };
        match serde_json::from_slice::<String>(&node.data).ok().and_then(|id| id.parse().ok()) {
            None => Err(Error::BadMetadata { path, reason: "it is no bookie id in JSON".into() }),
            auditor => Ok(auditor),
        }
    }

    /// How long the auditor waits for a lost bookie to return. `None` until it is set, or an
    /// auditor has started.
    #[doc(alias = "lostbookierecoverydelay")]
    pub async fn lost_bookie_delay(&self) -> Result<Option<Duration>> {
        let path = self.path(DELAY);
        let Some(node) = get_fresh(&self.cluster.zk, &path).await? else { return Ok(None) };
        match String::from_utf8_lossy(&node.data).trim().parse() {
            Ok(seconds) => Ok(Some(Duration::from_secs(seconds))),
            Err(_) => Err(Error::BadMetadata { path, reason: "it is no number of seconds".into() }),
        }
    }

    /// Sets the [delay](Self::lost_bookie_delay), in whole seconds. Setting it to zero, or to its
    /// current value, also makes the auditor audit at once.
    pub async fn set_lost_bookie_delay(&self, delay: Duration) -> Result<()> {
        let seconds = i32::try_from(delay.as_secs()).ok().filter(|_| delay.subsec_nanos() == 0);
        let seconds = seconds.ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the delay must be whole seconds below 2^31, not {delay:?}"
            ))
        })?;
        self.put(DELAY, seconds.to_string().into()).await
    }

    /// Has the auditor look for lost bookies now, whatever the delay.
    ///
    /// # Errors
    ///
    /// [`AdminError::AutoRecoveryDisabled`] or [`AdminError::NoAuditor`].
    #[doc(alias = "triggeraudit")]
    pub async fn trigger_audit(&self) -> Result<()> {
        if !self.is_autorecovery_enabled().await? {
            return Err(AdminError::AutoRecoveryDisabled.into());
        }
        self.auditor().await?.ok_or(AdminError::NoAuditor)?;
        let (zk, path) = (&self.cluster.zk, self.path(DELAY));
        // Rewriting the delay with its current value triggers an audit. If the node is missing, the
        // auditor is still starting and will audit anyway.
        while let Some(node) = get_fresh(zk, &path).await? {
            let set = zk.set(&path, node.data).uncompressed().version(node.stat.version);
            match set.idempotent().await {
                Err(error) if error.kind() == ErrorKind::BadVersion => {}
                set => return Ok(set.map(drop)?),
            }
        }
        Ok(())
    }

    /// Makes the next auditor that starts run `check`, by recording that its last run was 21 days
    /// ago.
    #[doc(alias = "forceauditchecks")]
    pub async fn force_audit_check(&self, check: AuditCheck) -> Result<()> {
        let node = match check {
            AuditCheck::AllLedgers => "underreplication/checkallledgersctime",
            AuditCheck::Placement => "underreplication/placementpolicycheckctime",
            AuditCheck::Replicas => "underreplication/replicascheckctime",
        };
        let now = curator_framework::host::unix_time();
        let millis = now.saturating_sub(Duration::from_hours(21 * 24)).as_secs() * 1000;
        self.put(node, LastRun { millis }.encode_to_vec()).await
    }

    async fn put(&self, node: &str, data: Vec<u8>) -> Result<()> {
        self.create_on(&self.cluster.zk, &self.path(node), data).await?.or_set().await?;
        Ok(())
    }
}
