//! Processes that die, pause or lose a reply at any step, while others take their log over.
//!
//! A process is a runtime with a client of its own, whose ZooKeeper session goes through a proxy.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use curator_test::{Match, Op, Proxy, Rule, ZooKeeper, proptest_config, within};
use futures::future::OptionFuture;
use ledger_client::log::{Log, Position};
use ledger_client::{Bytes, Curator, Error, LedgerClient, Result};
use parking_lot::Mutex;
use proptest::prelude::*;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};

use super::{Site, collect, fill};
use crate::support::patient;

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Sends this many records without waiting for them.
    Append(u8),
    Flush,
    Roll,
    /// Truncates all but this many records.
    Truncate(u64),
    /// The place of a fault that is not tied to a request.
    Stall,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    DieBefore,
    DieAfter,
    /// Until the next process has run.
    PauseBefore,
    PauseAfter,
    LoseReply,
}

const FAULTS: [Fault; 5] =
    [Fault::DieBefore, Fault::DieAfter, Fault::PauseBefore, Fault::PauseAfter, Fault::LoseReply];

/// A writer's life, with a fault at its ZooKeeper write number `step`, or at an earlier stall.
#[derive(Clone, Debug)]
struct Life {
    actions: Vec<Action>,
    fault: Fault,
    step: usize,
}

/// What the writers have been told, and what readers have seen.
#[derive(Default)]
struct History {
    acknowledged: BTreeMap<Position, Bytes>,
    refused: HashSet<Bytes>,
    truncated: Position,
    read: BTreeMap<Position, Bytes>,
}

#[derive(Default)]
struct Stall {
    reached: Notify,
    ended: Notify,
}

struct Process {
    runtime: Option<Runtime>,
    work: Option<JoinHandle<()>>,
    rule: Option<Rule>,
    proxy: Proxy,
    stall: Arc<Stall>,
}

impl Process {
    /// Runs `work` up to its fault. Returns whether that came, and the process if it is paused.
    async fn run<F: Future<Output = ()> + Send>(
        site: &Site,
        (fault, step): (Fault, usize),
        work: impl FnOnce(Log, Arc<Stall>) -> F + Send + 'static,
    ) -> (bool, Option<Self>) {
        let proxy = ZooKeeper::shared().await.proxy();
        let is_before = matches!(fault, Fault::DieBefore | Fault::PauseBefore);
        let writes = (if is_before { Match::requests() } else { Match::replies() })
            .when(|frame| matches!(frame.op, Op::Multi | Op::Create | Op::SetData | Op::Delete))
            // A barrier checks the root, and changes nothing.
            .when(|frame| *frame.paths != ["/"]);
        let rule = proxy.on(writes).skip(step);
        let rule = if fault == Fault::LoseReply { rule.cut() } else { rule.hold() };

        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (hosts, root) = (proxy.connect_string(), site.bk.root().to_owned());
        let (path, stall) = (site.log.path().to_string(), Arc::<Stall>::default());
        let its_stall = stall.clone();
        let mut work = runtime.spawn(async move {
            let zk = Curator::builder(hosts)
                .connection_timeout(curator_test::PATIENCE)
                .connect()
                .await
                .unwrap();
            let bk = patient().build(&zk, &root).await.unwrap();
            work(bk.log(path).unwrap(), its_stall).await;
            zk.close().await;
        });
        let mut process =
            Self { runtime: Some(runtime), work: None, rule: None, proxy, stall: stall.clone() };
        tokio::select! {
            ended = &mut work => return (ended.map(|()| rule.has_fired()).unwrap(), None),
            _ = rule.fired() => {}
            () = stall.reached.notified() => {}
        }
        (process.work, process.rule) = (Some(work), Some(rule));
        match fault {
            Fault::DieBefore | Fault::DieAfter => {}
            Fault::PauseBefore | Fault::PauseAfter => return (true, Some(process)),
            Fault::LoseReply => process.resume().await,
        }
        (true, None)
    }

    async fn resume(mut self) {
        self.rule = None;
        self.stall.ended.notify_one();
        within("the process ends", self.work.take().unwrap()).await.unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The link goes first, so that no destructor reaches ZooKeeper.
        self.proxy.sever();
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// Writes records named `<name> <serial number>`.
async fn write(
    log: Log,
    name: usize,
    actions: Vec<Action>,
    stall: Arc<Stall>,
    history: Arc<Mutex<History>>,
) {
    let (mut appends, mut serial, mut stall) = (JoinSet::new(), 0, Some(stall));
    let outcome: Result<()> = async {
        let writer = log.writer().roll_bytes(150).await?;
        for action in actions {
            match action {
                Action::Append(count) => {
                    for _ in 0..count {
                        let record = Bytes::from(format!("{name} {serial}"));
                        let (append, history) = (writer.append(record.clone()), history.clone());
                        serial += 1;
                        appends.spawn(async move { note(&history, record, append.await) });
                        tokio::task::yield_now().await;
                    }
                }
                Action::Flush => drop(writer.flush().await?),
                Action::Roll => drop(writer.roll().await?),
                Action::Truncate(kept) => {
                    let before = Position(writer.end().0.saturating_sub(kept));
                    let truncated = history.lock().truncated.max(before);
                    history.lock().truncated = truncated;
                    log.truncate(before).await?;
                }
                Action::Stall => {
                    if let Some(stall) = stall.take() {
                        stall.reached.notify_one();
                        stall.ended.notified().await;
                    }
                }
            }
        }
        writer.close().await
    }
    .await;
    appends.join_all().await;
    assert!(outcome.as_ref().err().is_none_or(Error::is_fenced), "{outcome:?}");
}

fn note(history: &Mutex<History>, record: Bytes, outcome: Result<Position>) {
    match outcome {
        Ok(position) => assert_eq!(history.lock().acknowledged.insert(position, record), None),
        Err(Error::LogWriterStopped { .. }) => assert!(history.lock().refused.insert(record)),
        Err(error) => assert!(error.is_fenced(), "{error}"),
    }
}

/// Reads the log, which must agree with every earlier reading.
async fn observe(site: &Site, history: &Mutex<History>) {
    let records = loop {
        match collect(site.log.read_confirmed(..)).await {
            // A paused process has only its link to ZooKeeper held, and may get a request out.
            Err(Error::LogTruncated { .. }) => {}
            records => break records.unwrap(),
        }
    };
    for record in records {
        let (position, payload) = (record.position(), record.into_payload());
        assert_eq!(history.lock().read.entry(position).or_insert(payload.clone()), &payload);
    }
}

/// Runs the lives one after the other on a new log. Returns whether the first met its fault.
async fn check(bk: &LedgerClient, lives: &[Life]) -> bool {
    let site = Site::on(bk.clone()).await.with_small_pages().await;
    let history = Arc::<Mutex<History>>::default();
    let (mut paused, mut met_faults) = (None, Vec::new());
    for (name, life) in lives.iter().enumerate() {
        let (actions, shared) = (life.actions.clone(), history.clone());
        let work = move |log, stall| write(log, name, actions, stall, shared);
        let (met_fault, process) = Process::run(&site, (life.fault, life.step), work).await;
        met_faults.push(met_fault);
        observe(&site, &history).await;
        OptionFuture::from(std::mem::replace(&mut paused, process).map(Process::resume)).await;
    }
    // The last request of a dead process may still be on its way, and be a takeover.
    let is_closed = async || site.log.writer().await?.close().await;
    while is_closed().await.inspect_err(|error| assert!(error.is_fenced(), "{error}")).is_err() {}
    OptionFuture::from(paused.map(Process::resume)).await;
    observe(&site, &history).await;
    site.assert_no_leak().await;

    let (info, records) = (site.log.info().await.unwrap(), collect(site.log.read(..)).await);
    let positions = records.unwrap().into_iter().map(|record| record.position().0);
    assert!(positions.eq(info.first.0..info.end.0));
    let history = history.lock();
    assert!(info.first <= history.truncated, "more was truncated than asked for");
    for (position, record) in &history.acknowledged {
        let is_truncated = *position < info.first && !history.read.contains_key(position);
        assert!(is_truncated || history.read.get(position) == Some(record), "{record:?} is lost");
    }
    // Each writer's records form one run, in the order of its calls: so none is there twice, none
    // lacks a predecessor, and no writer has added any after its successor.
    let mut run_starts = BTreeMap::new();
    for (position, record) in history.read.iter().chain(&history.acknowledged) {
        assert!(!history.refused.contains(record), "{record:?} was refused");
        let (name, serial) = str::from_utf8(record).unwrap().split_once(' ').unwrap();
        let start = position.0.checked_sub(serial.parse().unwrap()).unwrap();
        assert_eq!(*run_starts.entry(name).or_insert(start), start, "{record:?} at {position}");
    }
    met_faults[0]
}

fn life() -> impl Strategy<Value = Life> {
    let action = prop_oneof![
        6 => (1..30_u8).prop_map(Action::Append),
        2 => Just(Action::Flush),
        2 => Just(Action::Roll),
        2 => (0..40_u64).prop_map(Action::Truncate),
        1 => Just(Action::Stall),
    ];
    (prop::collection::vec(action, 1..8), prop::sample::select(&FAULTS[..]), 0..20_usize)
        .prop_map(|(actions, fault, step)| Life { actions, fault, step })
}

#[test]
fn takeovers_and_crashes_lose_no_record_and_leak_no_ledger() {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let bk = runtime.block_on(crate::support::client());
    let config = ProptestConfig { max_shrink_iters: 32, ..proptest_config(24) };
    proptest!(config, |(lives in prop::collection::vec(life(), 2..6))| {
        runtime.block_on(check(&bk, &lives));
    });
}

/// Lets `fault` strike each step of a writer's life, and then of a deletion.
async fn check_each_step(fault: Fault) {
    use Action::{Append, Roll, Truncate};
    let bk = crate::support::client().await;
    let actions = vec![Append(2), Roll, Append(2), Roll, Truncate(0), Append(2)];
    let life = |step| Life { actions: actions.clone(), fault, step };
    let successor = Life { actions: vec![Append(2)], fault, step: usize::MAX };
    let mut step = 0;
    while check(&bk, &[life(step), successor.clone()]).await {
        step += 1;
    }
    assert!(step >= 16, "a life of only {step} steps");

    // A deletion that has not taken its first step has not begun.
    step = 1;
    while check_deletion(&bk, fault, step).await {
        step += 1;
    }
    assert!(step >= 10, "a deletion of only {step} steps");
}

/// Returns whether the deletion met its fault.
async fn check_deletion(bk: &LedgerClient, fault: Fault, step: usize) -> bool {
    let site = Site::on(bk.clone()).await.with_small_pages().await;
    let _writer = fill(&site.log, 2).await;
    let work = |log: Log, _| async move { assert!(log.delete().await.unwrap()) };
    let (met_fault, paused) = Process::run(&site, (fault, step), work).await;
    assert!(matches!(site.log.info().await, Err(Error::NoSuchLog { .. })));

    // The next log at the path starts afresh, and a late deleter leaves it alone.
    fill(&site.log, 1).await.close().await.unwrap();
    OptionFuture::from(paused.map(Process::resume)).await;
    assert_eq!(site.log.info().await.unwrap().records(), 10);
    site.assert_no_leak().await;
    met_fault
}

/// For the list, dying after one write is dying before the next.
#[tokio::test]
async fn a_process_may_die_at_each_step() {
    check_each_step(Fault::DieBefore).await;
}

#[tokio::test]
async fn a_process_may_pause_at_each_step() {
    check_each_step(Fault::PauseBefore).await;
}

#[tokio::test]
async fn a_process_may_lose_the_reply_to_each_step() {
    check_each_step(Fault::LoseReply).await;
}
