//! Which ledgers a verification or a repair is about.

use futures::future::ready;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Admin;
use super::ledgers::Scanned;
use super::progress::Meter;
use crate::{BookieId, LedgerId, Result};

/// The ledgers to [verify](Admin::verify) or [repair](Admin::repair).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All of the cluster.
    #[default]
    All,
    /// One ledger, which must exist.
    Ledger(LedgerId),
    /// Those that name a bookie, which the cluster must know.
    Bookie(BookieId),
    /// Those of the log at this path, which must exist.
    Log(String),
}

impl Admin {
    /// The metadata of the ledgers in `scope`, and a progress meter that the caller advances by one
    /// for each ledger.
    pub(super) async fn scan_scope(
        &self,
        scope: &Scope,
        stage: &'static str,
    ) -> Result<(BoxStream<'static, Result<Scanned>>, Meter)> {
        Ok(match scope {
            Scope::All => (self.scan(), self.begin(stage).await?),
            Scope::Ledger(id) => (self.scan_one(*id).await?, self.observer.begin(stage, 1)),
            Scope::Bookie(bookie) => {
                self.require_known(bookie).await?;
                // Report the other ledgers as deleted, so that the caller counts them as progress
                // and skips them.
                let bookies = [bookie.clone()];
                let hide = move |(id, record): Scanned| {
                    ready(Ok((id, record.map(|it| it.filter(|it| it.names_any(&bookies))))))
                };
                (self.scan().and_then(hide).boxed(), self.begin(stage).await?)
            }
            Scope::Log(path) => {
                let log = self.client().log(path)?;
                log.require_existence().await?;
                let spans = log.spans().await?;
                let meter = self.observer.begin(stage, spans.len() as u64);
                (self.scan_ids(stream::iter(spans.into_keys().map(Ok)).boxed()), meter)
            }
        })
    }
}
