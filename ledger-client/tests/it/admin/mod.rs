//! Administration, against real bookies, Java's shell and Java's autorecovery.

mod cookies;
mod doctor;
mod inspection;
mod lifecycle;
mod rename;
mod repair;
mod retirement;
mod shell;
mod verify;

use std::sync::Arc;

use curator_test::{BookKeeper, Match, PATIENCE, ZooKeeper};
use ledger_client::admin::{Doctor, Progress};
use ledger_client::{
    Bookie, BookieId, Curator, LedgerClient, LedgerId, LedgerWriter, PlacementPolicy, Quorum,
};
use parking_lot::Mutex;

use crate::support::{append, patient};

/// Checks that a call failed with an `AdminError` of this form.
macro_rules! assert_refused {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result {
            Err(ledger_client::Error::Admin($pattern)) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}
use assert_refused;

fn id(bookie: &curator_test::Bookie) -> BookieId {
    bookie.id().parse().expect("a valid id")
}

async fn session() -> Curator {
    let servers = ZooKeeper::shared().await.connect_string();
    Curator::builder(servers).connection_timeout(PATIENCE).connect().await.expect("ZooKeeper is up")
}

/// A formatted root without bookies.
async fn empty_cluster() -> BookKeeper {
    BookKeeper::builder().bookies(0).start(ZooKeeper::shared().await).await
}

/// Fills each gap with the first of its bookies that is on offer.
#[derive(Debug)]
struct InOrder(Vec<BookieId>);

impl PlacementPolicy for InOrder {
    fn place(
        &self,
        _: Quorum,
        ensemble: &[Option<BookieId>],
        candidates: &[Bookie],
    ) -> Option<Vec<BookieId>> {
        let mut free = self.0.iter().filter(|id| candidates.iter().any(|bookie| bookie.id == **id));
        ensemble.iter().map(|member| member.clone().or_else(|| free.next().cloned())).collect()
    }
}

/// A client that uses these of the cluster's bookies, in this order.
async fn client_on(cluster: &BookKeeper, order: &[usize]) -> LedgerClient {
    let order = order.iter().map(|&index| id(&cluster.bookie(index))).collect();
    patient().placement(InOrder(order)).connect(&cluster.uri()).await.expect("the cluster is up")
}

/// An open ledger with a password, whose entries are on all of their `copies` bookies.
async fn written(bk: &LedgerClient, ensemble: usize, copies: usize, entries: u64) -> LedgerWriter {
    let create = bk.create_ledger().quorum(ensemble, copies, copies).password("secret");
    let writer = create.await.expect("enough bookies");
    append(&writer, 0..entries).await.expect("the bookies are up");
    writer
}

fn lock_path(cluster: &BookKeeper, ledger: LedgerId) -> String {
    format!("{}/underreplication/locks/urL{:010}", cluster.root(), ledger.0)
}

/// Requests for the ledgers with the lowest ids, or for the levels above them.
fn ledger_requests(cluster: &BookKeeper) -> Match {
    Match::requests().path_contains(format!("{}/00", cluster.root()))
}

/// An observer, and the last that it has been told.
fn last_progress() -> (impl Fn(Progress) + Send + Sync, Arc<Mutex<Option<Progress>>>) {
    let last = Arc::new(Mutex::new(None));
    let slot = last.clone();
    (move |progress| *slot.lock() = Some(progress), last)
}

fn doctor_of(cluster: &BookKeeper) -> Doctor {
    Doctor::new().ledger_uri(cluster.uri()).request_timeout(PATIENCE).ensemble_size(1)
}

/// The sorted codes of the findings, each of which must have advice. Test clusters seldom run an
/// auditor, so its absence is left out.
async fn codes(doctor: &Doctor) -> Vec<&'static str> {
    let findings = doctor.run().await.expect("valid settings").findings;
    assert!(findings.iter().all(|finding| finding.advice().ends_with('.')), "{findings:?}");
    let mut codes: Vec<_> = findings.iter().map(|finding| finding.code()).collect();
    codes.retain(|code| *code != "no-auditor");
    codes.sort_unstable();
    codes
}
