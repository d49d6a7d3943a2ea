//! How every run begins and ends, whether its servers are real or simulated.

use std::time::Duration;

use curator_recipes::Receipts;
use curator_test::PATIENCE;
use tokio::time::{Instant, sleep};

use super::audit::Auditor;
use super::history::{Event, HistoryReader, Record, Recorder, Remains, Time};
use super::worker::Order;
use super::{Plan, Result, check, copies, paths};

/// The clients and servers of a run, as its conductor reaches them.
#[expect(async_fn_in_trait, reason = "a conductor stays on one thread")]
pub trait Deployment {
    fn parts(&mut self) -> &mut HistoryReader;

    /// The names of the clients that are running.
    fn clients(&self) -> Vec<String>;

    /// Gives all clients an order. The answers go to the history.
    fn tell(&mut self, order: Order) -> Result<()>;

    /// The entries of `ledger` that a bookie holds.
    async fn entries(&self, bookie: &str, ledger: u64) -> Result<Vec<u64>>;

    fn stop_bookies(&self);

    /// The session and path of each ephemeral node.
    async fn ephemerals(&self) -> Vec<(i64, String)>;

    /// A line for each server that has watches.
    async fn watches(&self) -> Vec<String>;
}

/// Calls `count_problems` once a second, until it returns 0 or has not fallen for two minutes. A
/// slow machine thus gets all the time that it needs. Problems that remain are not an error here:
/// the checker reports them.
pub async fn settle(mut count_problems: impl AsyncFnMut() -> Result<usize>) -> Result<()> {
    let (mut least, mut since) = (usize::MAX, Instant::now());
    loop {
        let count = count_problems().await?;
        if count < least {
            (least, since) = (count, Instant::now());
        }
        if count == 0 || since.elapsed() > 2 * PATIENCE {
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Makes the nodes that the clients expect.
pub async fn prepare(servers: &str, plan: &Plan, history: &Recorder) -> Result<()> {
    let auditor = Auditor::connect(servers, plan, history).await?;
    for workload in &plan.workloads {
        workload.prepare(&auditor).await?;
    }
    auditor.zk.close().await;
    Ok(())
}

/// Waits until each client has done each of its kinds of work after `since`.
pub async fn all_progress(deployment: &mut impl Deployment, since: Time) -> Result<()> {
    let names = deployment.clients();
    settle(async || {
        let history = deployment.parts().catch_up()?;
        let living = check::living(history, Time::MAX);
        let all_joined = names.iter().all(|name| living.contains_key(name.as_str()));
        Ok(if all_joined { check::stalled(history, &living, since).len() } else { usize::MAX })
    })
    .await
}

/// Stops the clients step by step, and records what the servers hold after each step.
pub async fn wind_down(
    deployment: &mut impl Deployment,
    servers: &str,
    plan: &Plan,
    history: &Recorder,
) -> Result<()> {
    ask(deployment, Order::Rest, |event| matches!(event, Event::Resting)).await?;
    let auditor = Auditor::connect(servers, plan, history).await?;
    for workload in &plan.workloads {
        settle(async || workload.inspect(&auditor, deployment.parts().catch_up()?).await).await?;
    }
    let is_last = |event: &Event| matches!(event, Event::Left(Remains::Sockets, _));
    ask(deployment, Order::DropRecipes, is_last).await?;
    for workload in &plan.workloads {
        workload.conclude(&auditor, deployment.parts().catch_up()?).await?;
    }
    auditor.read_back(deployment.parts().catch_up()?).await?;
    if plan.needs_bookies() {
        copies::count(deployment, &auditor).await?;
    }
    find_remains(deployment, auditor).await?;
    ask(deployment, Order::Close, is_last).await?;
    find_slots(deployment, servers, plan, history).await
}

/// Records the write slots that are left once all clients have closed. Until then they are in use.
///
/// A client deletes its own slots when it closes. A killed client's slots must stay for as long as
/// its calls could have needed them, and then the next client that writes removes them. The same
/// goes for a slot whose create was applied after its client had given up on it.
async fn find_slots(
    deployment: &impl Deployment,
    servers: &str,
    plan: &Plan,
    history: &Recorder,
) -> Result<()> {
    const PAUSE: Duration = Duration::from_secs(3);
    let all_due = Instant::now() + plan.operation_timeout + plan.session_timeout + PAUSE;
    let auditor = Auditor::connect(servers, plan, history).await?;
    let mut left = Vec::new();
    for client in deployment.clients() {
        for slot in auditor.children(&paths::receipts(&client)).await? {
            // The request that makes a slot also writes to it once.
            let was_used = auditor.zk.exists(&slot).await?.is_some_and(|stat| stat.version > 1);
            left.extend(was_used.then_some(slot));
        }
    }
    let own = auditor.children(paths::OWN_RECEIPTS).await?;
    for folder in own.iter().map(String::as_str).chain([paths::SHARED_RECEIPTS]) {
        left.extend(loop {
            let is_last_try = Instant::now() > all_due;
            let next = Auditor::connect(servers, plan, history).await?.zk;
            next.set("/", "").receipts(&Receipts::in_folder(folder)?).await?;
            next.close().await;
            let slots = auditor.children(folder).await?;
            if slots.is_empty() || is_last_try {
                break slots;
            }
            sleep(PAUSE).await;
        });
    }
    history.record(Event::Left(Remains::Nodes, left));
    auditor.zk.close().await;
    Ok(())
}

/// Gives all clients an order, and waits for the answer of each.
async fn ask(
    deployment: &mut impl Deployment,
    order: Order,
    is_answer: impl Fn(&Event) -> bool,
) -> Result<()> {
    let known = deployment.parts().catch_up()?.len();
    deployment.tell(order)?;
    for name in deployment.clients() {
        let deadline = Instant::now() + 5 * PATIENCE;
        let is_it = |record: &Record| record.by == name && is_answer(&record.event);
        while !deployment.parts().catch_up()?[known..].iter().any(is_it) {
            if Instant::now() > deadline {
                return Err(format!("{name} does not answer to {order:?}").into());
            }
            sleep(Duration::from_millis(200)).await;
        }
    }
    Ok(())
}

/// Records the nodes and watches that are left after the clients have dropped their recipes. The
/// clients' sessions are still open.
async fn find_remains(deployment: &impl Deployment, auditor: Auditor<'_>) -> Result<()> {
    // The servers give only the total number of watches on children, not their owners. So the
    // bookies must be stopped before we can expect that number to be 0.
    deployment.stop_bookies();
    let (mut nodes, mut watches) = (Vec::new(), Vec::new());
    settle(async || {
        let ephemerals = deployment.ephemerals().await.into_iter();
        let ours = ephemerals.filter(|(_, path)| !path.starts_with(&auditor.plan.ledger_root));
        nodes = ours.map(|(session, path)| format!("{path} of {session:#x}")).collect();
        Ok(nodes.len())
    })
    .await?;
    auditor.zk.close().await;
    settle(async || {
        watches = deployment.watches().await;
        Ok(watches.len())
    })
    .await?;
    auditor.history.record(Event::Left(Remains::Nodes, nodes));
    auditor.history.record(Event::Left(Remains::Watches, watches));
    Ok(())
}
