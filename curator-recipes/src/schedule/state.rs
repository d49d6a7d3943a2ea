//! What a schedule stores.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::timetable::Millis;
use crate::guard::ExclusiveGuard;
use crate::{Curator, Error, ErrorKind, Result, ZPath, unless};

/// The name of the node, below the schedule's path, that holds the state.
const NODE: &str = "state";

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// Every time slot up to this time has been taken or skipped. Such a slot starts again only to
    /// repeat a crashed run.
    pub(super) handled: Millis,
    pub(super) last: Option<LastRun>,
}

impl State {
    /// Reads the state of the schedule at `schedule`. `None` if no process has waited there yet.
    pub(super) async fn load(zk: &Curator, schedule: &ZPath) -> Result<Option<Self>> {
        let path = schedule.child(NODE)?;
        let Some(node) = unless(ErrorKind::NoNode, zk.get(&path).await)? else { return Ok(None) };
        serde_json::from_slice(&node.data).map(Some).map_err(|cause| {
            let detail = format!("not the state of a schedule: {cause}");
            Error::not_sent(ErrorKind::InvalidData, detail).with_path(path)
        })
    }

    /// Writes the state, provided that `guard` still holds the schedule's lock.
    pub(super) async fn store(&self, guard: &ExclusiveGuard, schedule: &ZPath) -> Result<()> {
        let json = serde_json::to_vec(self).expect("the state has only text as keys");
        guard.transaction().create_or_set(schedule.child(NODE)?, json).commit_once().await.map(drop)
    }
}

/// The record of a schedule's latest run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastRun {
    pub(super) slot: Millis,
    pub(super) attempt: u32,
    pub(super) started: Millis,
    pub(super) took: Option<Millis>,
    pub(super) outcome: RunOutcome,
    /// The name of the runner's node in the lock.
    pub(super) node: String,
}

/// How a run has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RunOutcome {
    /// It is still under way.
    Running,
    /// The job returned `Ok`.
    Succeeded,
    /// The job returned an error with this text.
    Failed(String),
    /// Its process died or lost its guard before it had finished.
    Interrupted,
}

impl LastRun {
    /// The time at which the job was due.
    pub fn slot(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.slot)
    }

    /// 1 for the first run of the slot, and more for each repeat.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// When it started, by the clock of ZooKeeper's leader.
    pub fn started(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.started)
    }

    /// How long it took, if it has finished.
    pub fn duration(&self) -> Option<Duration> {
        self.took.map(Duration::from_millis)
    }

    /// How it has ended.
    pub fn outcome(&self) -> &RunOutcome {
        &self.outcome
    }
}
