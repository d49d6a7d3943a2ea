//! Work at full speed: bursts of appends whose futures are dropped, and many readers at once.
//!
//! A burst is one operation in the history. Its entries are numbered, so they need no record.

use futures::future::try_join_all;
use ledger_client::{LedgerClient, LedgerId};

use super::prelude::*;

const LEDGER: Work = Work("FloodLedger");
const LOG: Work = Work("FloodLog");

/// If `close` succeeds, every append that was called is there, in its place.
const FLOOD: Rule = Rule("Flood");

#[derive(Debug)]
pub(super) struct Flood;

/// What a reader found of a burst that was closed without an error.
#[derive(Serialize, Deserialize)]
struct Found {
    op: String,
    appended: usize,
    /// How many entries the reader found.
    entries: usize,
    /// How many entries, counted from the first, are the ones that were appended.
    in_order: usize,
}

#[async_trait(?Send)]
impl Workload for Flood {
    fn works(&self) -> Vec<Work> {
        vec![LEDGER, LOG]
    }

    fn needs_bookies(&self) -> bool {
        true
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        let flooding = async {
            let bk = worker.bk().await;
            loop {
                for work in [LEDGER, LOG] {
                    sleep_about(6000).await;
                    let (operation, burst) = (worker.begin(work), Burst::any(worker));
                    let read = match work {
                        LEDGER => burst.on_ledger(worker, bk).await,
                        _ => burst.on_log(worker, bk, &operation.name).await,
                    };
                    for values in operation.end(read).into_iter().flatten() {
                        let in_order =
                            values.iter().zip(0..).take_while(|(it, n)| **it == n.to_string());
                        let (in_order, entries) = (in_order.count(), values.len());
                        let (op, appended) = (operation.name.clone(), burst.count);
                        worker.history.note(&Found { op, appended, entries, in_order });
                    }
                }
            }
        };
        worker.until_rest(flooding).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        for (_, Found { op, appended, entries, in_order }) in notes(index.records) {
            if [entries, in_order] != [appended; 2] {
                let found = format!("{entries} are there and {in_order} in order");
                findings.add(FLOOD, format!("{op} appended {appended}, of which {found}"));
            }
        }
    }
}

struct Burst {
    count: usize,
    size: usize,
    /// Whether the writer waits for room before each append.
    obeys_ready: bool,
    readers: usize,
}

impl Burst {
    /// A random burst. It has up to twice the bytes that a writer keeps in flight, so that it can
    /// overrun a writer.
    fn any(worker: &Worker) -> Self {
        let (count, obeys_ready) = (fastrand::usize(50..worker.plan.max_burst), fastrand::bool());
        let size = fastrand::usize(..2 * worker.plan.max_pending_bytes / count);
        let readers = if fastrand::u8(..8) == 0 { worker.plan.crowd } else { 1 };
        Self { count, size, obeys_ready, readers }
    }

    fn payload(&self, number: usize) -> Vec<u8> {
        let mut payload = number.to_string().into_bytes();
        payload.resize(self.size.max(payload.len()), b' ');
        payload
    }

    async fn on_ledger(
        &self,
        worker: &Worker,
        bk: &LedgerClient,
    ) -> ledger_client::Result<Vec<Vec<String>>> {
        let (ensemble, write, ack) = worker.plan.any_quorum();
        let writer = bk.create_ledger().quorum(ensemble, write, ack).await?;
        for number in 0..self.count {
            if self.obeys_ready {
                writer.ready().await?;
            }
            drop(writer.append(self.payload(number)));
        }
        writer.close().await?;
        let read = async |id: LedgerId| {
            let entries = bk.open_ledger(id).await?.read(..);
            entries.map_ok(|entry| number_of(entry.payload())).try_collect().await
        };
        try_join_all((0..self.readers).map(|_| read(writer.id()))).await
    }

    async fn on_log(
        &self,
        worker: &Worker,
        bk: &LedgerClient,
        op: &str,
    ) -> ledger_client::Result<Vec<Vec<String>>> {
        let log = bk.log(format!("{}/floods/{}", paths::ROOT, op.replace('/', "-")))?;
        let (ensemble, write, ack) = worker.plan.any_quorum();
        let open = log.writer().quorum(ensemble, write, ack);
        let writer = open.max_pending_bytes(worker.plan.max_pending_bytes).await?;
        for number in 0..self.count {
            if self.obeys_ready {
                writer.ready().await?;
            }
            drop(writer.append(self.payload(number)));
        }
        writer.close().await?;
        let read = || log.read(..).map_ok(|record| number_of(record.payload())).try_collect();
        try_join_all((0..self.readers).map(|_| read())).await
    }
}

/// The number at the start of a payload, without a look at all of its padding.
fn number_of(payload: &[u8]) -> String {
    value_of(&payload[..payload.len().min(8)])
}

#[test]
fn a_burst_that_is_short_long_or_out_of_order_fails() {
    for (entries, in_order, broken) in
        [(9, 9, &[][..]), (4, 4, &[FLOOD]), (10, 9, &[FLOOD]), (9, 3, &[FLOOD])]
    {
        let found = Found { op: "burst".into(), appended: 9, entries, in_order };
        crate::trial::check::tests::check(broken, |history| history.note(9, "rust-0.1", &found));
    }
}
