//! What the clients do. A new workload is one file here, and one line in [`ALL`].
//!
//! Most workloads need no rule of their own. An operation can add its name to a *stream*, which is
//! a ledger, a log, or a *journal* of sequential nodes. The checker then verifies that the name is
//! there once if the operation was confirmed, and not at all if it failed. It also checks that each
//! [`Hold`](super::history::Hold) overlaps with no other that it excludes. For anything else,
//! [note](super::history::Recorder::note) values of your own type and judge them in
//! [`Workload::check`]; `barriers.rs` is a short example.
//!
//! The simulation must be able to replay a workload. So take chance from `fastrand`, time from
//! tokio and `history::now`, and make each `select!` biased.

use std::fmt::Debug;

use self::prelude::*;

mod barriers;
mod countdown;
mod counter;
mod database;
mod flood;
mod ledgers;
mod locks;
mod migrations;
mod partitions;
mod presence;
mod queues;
mod schedule;
mod settings;
mod shards;
mod transfers;
mod tree;
mod writes;

pub const ALL: &[&dyn Workload] = &[
    &locks::Contend(Work::MUTEX),
    &locks::Contend(Work::ELECTION),
    &locks::Contend(Work::RW_LOCK),
    &locks::Contend(Work::SEMAPHORE),
    &locks::Contend(Work::MULTI_LOCK),
    &locks::Contend(Work::KEYED_LOCK),
    &locks::Contend(Work::KEYED_LOCK_WITH_SLASH),
    &barriers::Barriers,
    &barriers::DoubleBarriers,
    &countdown::CountDowns,
    &counter::Counter,
    &writes::Writes,
    &queues::Queues::Fifo,
    &queues::Queues::Simple,
    &queues::Queues::Priority,
    &queues::Queues::Delay,
    &queues::Queues::Id,
    &shards::Shards,
    &tree::CachedTree,
    &settings::EditedSettings,
    &presence::Presence,
    &partitions::Partitions,
    &schedule::Job,
    &transfers::Transfers,
    &migrations::Migrate,
    &ledgers::Ledgers,
    &ledgers::Logs::WholeLog,
    &ledgers::Logs::TrimmedLog,
    &database::Database,
    &flood::Flood,
];

/// One use of the library, by all clients of a run at once. The methods come in the order of a run.
#[async_trait(?Send)]
pub trait Workload: Debug + Sync {
    /// Its kinds of operation. Once the faults are over, every client must complete one of each.
    fn works(&self) -> Vec<Work>;

    fn needs_bookies(&self) -> bool {
        false
    }

    /// Makes the nodes that the clients expect.
    async fn prepare(&self, _: &Auditor<'_>) -> Result<()> {
        Ok(())
    }

    /// What each client does. It must stop writing with [`Worker::until_rest`], and may keep its
    /// recipes until it is dropped. An error ends the client and fails the run.
    async fn work(&self, worker: &Worker) -> Result<()>;

    /// Called once the clients have stopped writing. It records what the servers hold, and returns
    /// how many things have yet to settle, such as unconsumed items. It is called again until that
    /// number is 0 or has stopped falling.
    async fn inspect(&self, _: &Auditor<'_>, _history: &[Record]) -> Result<usize> {
        Ok(0)
    }

    /// Once the clients have dropped their recipes: records what [`check`](Self::check) needs.
    async fn conclude(&self, _: &Auditor<'_>, _history: &[Record]) -> Result<()> {
        Ok(())
    }

    /// Its own rules. It is called for every history, also for one without this workload.
    fn check(&self, _: &Index<'_>, _: &mut Findings) {}
}

/// What nearly every workload needs.
mod prelude {
    pub(super) use std::cell::RefCell;
    pub(super) use std::collections::{BTreeMap, BTreeSet};
    pub(super) use std::time::Duration;

    pub(super) use async_trait::async_trait;
    pub(super) use futures::future::try_join;
    pub(super) use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
    pub(super) use serde::{Deserialize, Serialize};
    pub(super) use tokio::time::{sleep, timeout};

    pub(super) use super::Workload;
    pub(super) use crate::trial::audit::Auditor;
    pub(super) use crate::trial::check::{Findings, Index, Rule};
    pub(super) use crate::trial::history::{self, Event, Record, Verdict, Work, notes};
    pub(super) use crate::trial::worker::{Worker, about, sleep_about, value_of};
    pub(super) use crate::trial::{Result, paths};

    /// How often a client that rests records what it sees.
    pub(super) const REPORT: Duration = Duration::from_secs(1);

    /// A consumer's pause of about `mean` milliseconds. Queues are not fair, so the fastest
    /// consumer could win every item and the others would fail the rule on progress. To prevent
    /// that, all consumers wait for the end of the first 4 s of every 20 s, while items pile up.
    pub(super) async fn sleep_between_items(mean: u64) {
        sleep(Duration::from_micros(4_000_000_u64.saturating_sub(history::now() % 20_000_000)))
            .await;
        sleep_about(mean).await;
    }

    /// The clients that were still alive when they were told to stop writing.
    pub(super) fn resting(history: &[Record]) -> impl Iterator<Item = &str> {
        history.iter().filter(|it| matches!(it.event, Event::Resting)).map(|it| it.by.as_str())
    }
}
