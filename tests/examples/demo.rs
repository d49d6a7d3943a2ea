//! `cargo xtask demo`: workers share a lock, and its holder loses its link in the middle of a ledger.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use curator_recipes::guard::FencingToken;
use curator_recipes::locks::{Mutex, participants};
use curator_recipes::{BoxError, Curator};
use curator_test::{BookKeeper, Framing, Proxy, ZooKeeper, eventually, eventually_some, within};
use futures::TryStreamExt;
use ledger_client::{LedgerClient, LedgerId, LedgerWriter, MetadataUri};
use tokio::task::JoinHandle;

const LOCK: &str = "/demo/lock";

/// A holder keeps its lock through a stall of a third of this. The demo is short so that nobody has
/// to wait. The test is longer so that it passes on a busy machine.
const SESSION_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 12 } else { 6 });

/// How many entries a worker appends, unless it is to go on until it loses the lock.
const ENTRIES: usize = 20;

type Result<T> = std::result::Result<T, BoxError>;

/// What one worker did while it held the lock.
struct Term {
    worker: &'static str,
    token: FencingToken,
    began: Instant,
    ended: Instant,
    was_lost: bool,
    ledger: LedgerId,
    acknowledged: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let is_real = std::env::args().any(|argument| argument == "--real");
    let outcome = if is_real { on_given_cluster().await } else { on_embedded_servers().await };
    if let Err(error) = outcome {
        eprintln!("The demo failed: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

async fn on_embedded_servers() -> Result<()> {
    println!("ZooKeeper and three bookies run in memory. `--real` uses Apache's servers instead.");
    let zk = ZooKeeper::embedded();
    let cluster = BookKeeper::embedded(&zk, 3).await;
    demo(zk.connect_string().parse()?, cluster.uri().parse()?).await
}

async fn on_given_cluster() -> Result<()> {
    let setting = |name| {
        std::env::var(name).map_err(|_| format!("run `cargo xtask demo --real` to set {name}"))
    };
    demo(setting("CURATOR_CONNECT")?.parse()?, setting("CURATOR_LEDGER_URI")?.parse()?).await
}

async fn demo(server: SocketAddr, uri: MetadataUri) -> Result<()> {
    let zk = Curator::builder(server.to_string()).connect().await?;
    let bk = LedgerClient::new(&zk, &uri.root).await?;
    let contenders = async || participants(&zk, LOCK).await.map_or(0, |all| all.len());

    let link = Proxy::start(server, Framing::ZooKeeper);
    let first = start_worker("A", link.address(), &uri, None).await?;
    let record = async || zk.get("/demo/ledger-of-A").await.ok();
    let record = eventually_some("A holds the lock", record).await;
    let reader = bk.open_ledger(str::from_utf8(&record.data)?.parse::<LedgerId>()?).await?;
    // Bookies that have just started can take longer over their first entry than a lease lasts.
    within("A's first entry is confirmed", reader.tail(0).try_next()).await?;
    let second = start_worker("B", server, &uri, Some(ENTRIES)).await?;
    let third = start_worker("C", server, &uri, Some(ENTRIES)).await?;
    eventually("the rivals wait", async || contenders().await == 3).await;
    println!("B and C wait for the lock.");

    within("A has written for a while", reader.tail(50).try_next()).await?;
    link.silence();
    println!("A's link to ZooKeeper is cut. A can still reach the bookies.");

    let mut terms = Vec::new();
    for worker in [first, second, third] {
        terms.push(within("a worker ends", worker).await??);
    }
    terms.sort_by_key(|term| term.began);
    check_exclusion(&terms)?;
    for term in &terms {
        check_ledger(&bk, term).await?;
    }
    zk.close().await;
    println!("There was one holder at a time, and no acknowledged entry was lost.");
    Ok(())
}

async fn start_worker(
    worker: &'static str,
    server: SocketAddr,
    uri: &MetadataUri,
    entries: Option<usize>,
) -> Result<JoinHandle<Result<Term>>> {
    let zk =
        Curator::builder(server.to_string()).session_timeout(SESSION_TIMEOUT).connect().await?;
    let bk = LedgerClient::new(&zk, &uri.root).await?;
    Ok(tokio::spawn(async move {
        let guard = Mutex::new(&zk, LOCK)?.lock().await?;
        let (began, token) = (Instant::now(), guard.fencing_token());
        let writer = bk.create_ledger().quorum(3, 2, 2).await?;
        let ledger = writer.id();
        println!("{worker} holds the lock (fencing token {token}) and appends to ledger {ledger}.");
        let record = format!("/demo/ledger-of-{worker}");
        guard.transaction().create(record, ledger.to_string()).commit().await?;

        let mut acknowledged = 0;
        let outcome = guard.run(append(&writer, worker, entries, &mut acknowledged)).await;
        let (ended, was_lost) = (Instant::now(), outcome.is_err());
        match outcome {
            Err(lost) => {
                println!("{worker} is told to stop, after {acknowledged} entries: {lost}.")
            }
            Ok(appended) => {
                appended?;
                writer.close().await?;
                guard.release().await?;
            }
        }
        Ok(Term { worker, token, began, ended, was_lost, ledger, acknowledged })
    }))
}

async fn append(
    writer: &LedgerWriter,
    worker: &str,
    entries: Option<usize>,
    acknowledged: &mut usize,
) -> Result<()> {
    while Some(*acknowledged) != entries {
        writer.append(payload(worker, *acknowledged)).await?;
        *acknowledged += 1;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

fn payload(worker: &str, index: usize) -> String {
    format!("entry {index} of {worker}")
}

fn check_exclusion(terms: &[Term]) -> Result<()> {
    for [earlier, later] in terms.array_windows() {
        let (old, new) = (earlier.worker, later.worker);
        let Some(gap) = later.began.checked_duration_since(earlier.ended) else {
            return Err(format!("{new} began before {old} had stopped").into());
        };
        if later.token <= earlier.token {
            return Err(format!("{new}'s fencing token is not above {old}'s").into());
        }
        if earlier.was_lost {
            println!("Checked: {old} stopped {gap:.1?} before {new} took over.");
        }
    }
    Ok(())
}

/// Checks that the ledger holds every acknowledged entry. Opening it with `recover` stops a writer
/// that never closed it, and decides its last entry.
async fn check_ledger(bk: &LedgerClient, term: &Term) -> Result<()> {
    let Term { worker, ledger, acknowledged, .. } = *term;
    let entries: Vec<_> = bk.open_ledger(ledger).recover().await?.read(..).try_collect().await?;
    let is_intact = |index: usize| entries[index].payload() == payload(worker, index).as_bytes();
    if acknowledged == 0 || entries.len() < acknowledged || !(0..entries.len()).all(is_intact) {
        return Err(
            format!("ledger {ledger} does not hold {worker}'s {acknowledged} entries").into()
        );
    }
    println!(
        "Checked: ledger {ledger} has all {acknowledged} entries acknowledged to {worker}, in order."
    );
    Ok(())
}

#[tokio::test]
async fn every_check_of_the_demo_holds_on_embedded_servers() {
    on_embedded_servers().await.unwrap();
}

#[tokio::test]
async fn every_check_of_the_demo_holds_on_real_servers() {
    let zk = ZooKeeper::builder().start().await;
    let cluster = BookKeeper::builder().bookies(3).start(&zk).await;
    demo(zk.connect_string().parse().unwrap(), cluster.uri().parse().unwrap()).await.unwrap();
}
