//! How much work the clients of a run do.

use std::time::Duration;

use tests::trial::Plan;

/// The workloads of a brief run. The others are left to long runs and to the simulation.
const BRIEF: [&str; 11] = [
    "Contend(Mutex)",
    "Contend(Election)",
    "Contend(RwLock)",
    "Contend(Semaphore)",
    "Counter",
    "Writes",
    "Fifo",
    "CachedTree",
    "Ledgers",
    "WholeLog",
    "Flood",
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
            Self::Brief => plan.workloads.retain(|it| BRIEF.contains(&format!("{it:?}").as_str())),
            Self::Full => (plan.max_burst, plan.crowd) = (2000, 50),
        }
        plan
    }
}

#[test]
fn each_name_is_that_of_a_workload() {
    assert_eq!(Load::Brief.plan("/").workloads.len(), BRIEF.len());
}
