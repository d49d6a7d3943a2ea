//! Ledger ids, drawn from the same sequence numbers as Java clients draw theirs.

use curator_framework::{CreateMode, Curator, ErrorKind};

use super::children_or_none;
use super::layout::FIRST_LONG_ID;
use super::zookeeper::CREATE_ATTEMPTS;
use crate::{Error, Layout, LedgerId, Result};

/// Tries the short counter until it overflows, and from then on the newest of the long ones.
pub(super) async fn generate(zk: &Curator, root: &str, layout: Layout) -> Result<LedgerId> {
    if layout == Layout::Flat {
        let exhausted = || Error::BadMetadata {
            path: root.into(),
            reason: "the flat layout has no ledger ids left".into(),
        };
        return draw(zk, root, layout).await?.map(LedgerId).ok_or_else(exhausted);
    }
    let long = format!("{root}/idgen-long");
    if zk.exists(&long).await?.is_none()
        && let Some(id) = draw(zk, &format!("{root}/idgen"), layout).await?
    {
        return Ok(LedgerId(id));
    }
    let counters = children_or_none(zk, &long).await?;
    let numbers = counters.iter().filter_map(|name| name.strip_prefix("HOB-")?.parse::<u64>().ok());
    for high in numbers.max().unwrap_or(1).max(1)..FIRST_LONG_ID {
        if let Some(low) = draw(zk, &format!("{long}/HOB-{high:010}"), layout).await? {
            return Ok(LedgerId(high << 32 | low));
        }
    }
    Err(Error::BadMetadata { path: long, reason: "no ledger ids are left".into() })
}

/// The next sequence number under `counter`, unless it has overflowed.
///
/// The counter must be a persistent node: a container would be reaped, and start again at 0.
async fn draw(zk: &Curator, counter: &str, layout: Layout) -> Result<Option<u64>> {
    let create = zk.create(format!("{counter}/ID-")).mode(CreateMode::EphemeralSequential);
    // In the flat layout the node lies among the ledgers, where Java skips it only by this exact
    // name. There, one whose reply is lost stays until the session ends.
    let create = if layout == Layout::Flat { create } else { create.protected() }.with_parents();
    let mut attempts = 0;
    let created = loop {
        attempts += 1;
        match create.clone().await {
            // An exhausted counter gives everyone the same name.
            Err(error) if error.kind() == ErrorKind::NodeExists => return Ok(None),
            Err(error)
                if attempts < CREATE_ATTEMPTS
                    && error.may_have_written()
                    && error.kind().is_transient() => {}
            created => break created?,
        }
    };
    drop(zk.delete(&created.path).quiet().guaranteed().send());
    let sequence = created.path.rsplit_once("ID-").and_then(|(_, digits)| digits.parse().ok());
    Ok(sequence.filter(|sequence| *sequence < FIRST_LONG_ID))
}
