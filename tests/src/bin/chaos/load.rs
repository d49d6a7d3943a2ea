//! How much work the clients of a run do.

use std::time::Duration;

use tests::trial::Plan;
use tests::trial::history::Work;

/// A kind of operation of each workload that a brief run leaves out. The simulation has them too.
const ONLY_IN_FULL: [&str; 9] = [
    "MultiLock",
    "BarrierSet",
    "DoubleBarrier",
    "PutSimple",
    "PutPriority",
    "PutDelay",
    "PutId",
    "PresenceUpdate",
    "LogTrim",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Load {
    /// For a run that shares the machine with other tests.
    Brief,
    Full,
}

impl Load {
    pub(crate) fn of_run(length: Duration) -> Self {
        if length < Duration::from_secs(120) { Self::Brief } else { Self::Full }
    }

    pub(crate) fn plan(self, ledger_root: &str) -> Plan {
        let mut plan = Plan::whole(ledger_root);
        match self {
            Self::Brief => {
                let is_left_out = |work: &Work| ONLY_IN_FULL.contains(&work.0);
                plan.workloads.retain(|workload| !workload.works().iter().any(is_left_out));
            }
            Self::Full => (plan.max_burst, plan.crowd) = (2000, 50),
        }
        plan
    }
}

#[test]
fn each_name_leaves_one_workload_out() {
    let [brief, full] = [Load::Brief, Load::Full].map(|load| load.plan("/").workloads.len());
    assert_eq!(brief + ONLY_IN_FULL.len(), full);
}
