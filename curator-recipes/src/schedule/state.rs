//! What a schedule stores.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::timetable::Millis;
use crate::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// No slot up to this time is started any more, except to repeat a crashed run.
    pub(super) handled: Millis,
    pub(super) last: Option<LastRun>,
}

impl State {
    pub(super) fn read(data: &[u8]) -> Result<Self> {
        serde_json::from_slice(data).map_err(|cause| {
            Error::not_sent(ErrorKind::InvalidData, format!("not the state of a schedule: {cause}"))
        })
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("the state has only text as keys")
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
