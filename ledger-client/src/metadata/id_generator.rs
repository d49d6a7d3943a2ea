//! Ledger ids, drawn from the same sequence numbers as Java clients draw theirs.

use bytes::Bytes;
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
    let mut token = (layout == Layout::Flat).then(|| Token::new(zk, counter));
    let create = match &token {
        Some(token) => create.data(token.data.clone()).uncompressed(),
        None => create.protected(),
    };
    let create = create.with_parents();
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
    if let Some(token) = &mut token {
        token.may_be_left = attempts > 1;
    }
    drop(zk.delete(&created.path).quiet().guaranteed().send());
    let sequence = created.path.rsplit_once("ID-").and_then(|(_, digits)| digits.parse().ok());
    Ok(sequence.filter(|sequence| *sequence < FIRST_LONG_ID))
}

/// Marks the nodes of one draw by their data, and deletes those that are left when it is dropped.
///
/// In the flat layout they lie among the ledgers, where Java skips them only if their names start
/// with `ID-`, which a protected name does not.
struct Token<'a> {
    zk: &'a Curator,
    counter: &'a str,
    data: Bytes,
    may_be_left: bool,
}

impl<'a> Token<'a> {
    fn new(zk: &'a Curator, counter: &'a str) -> Self {
        Self { zk, counter, data: curator_framework::host::unique_id().into(), may_be_left: true }
    }
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        if self.may_be_left {
            let (counter, data) = (self.counter.to_owned(), self.data.clone());
            drop(self.zk.in_background(|zk| delete_marked(zk, counter, data)));
        }
    }
}

async fn delete_marked(zk: Curator, counter: String, data: Bytes) -> curator_framework::Result<()> {
    // The create may have gone to a server that is ahead of the present one.
    zk.sync(&counter).await?;
    for name in zk.children(&counter).await?.names.iter().filter(|name| name.starts_with("ID-")) {
        let path = format!("{counter}/{name}");
        match zk.get(&path).uncompressed().await {
            Ok(node) if node.data == data => zk.delete(&path).quiet().await?,
            Err(error) if error.kind() != ErrorKind::NoNode => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
