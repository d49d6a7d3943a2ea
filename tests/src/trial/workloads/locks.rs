//! Taking locks, holding them through trouble, and writing under them.

use std::pin::pin;

use curator_recipes::guard::Guard;
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{KeyedLocks, MultiLock, Mutex, RwLock, Semaphore};
use curator_recipes::{CreateMode, Error, ErrorKind, SessionId, Version};
use curator_test::sim;

use super::prelude::*;
use crate::trial::history::{Hold, Time};

impl Work {
    pub const MUTEX: Self = Self("Mutex");
    pub const ELECTION: Self = Self("Election");
    pub const RW_LOCK: Self = Self("RwLock");
    pub const SEMAPHORE: Self = Self("Semaphore");
    /// The mutex and the write lock together.
    pub const MULTI_LOCK: Self = Self("MultiLock");
    /// Two keys in one folder. They are taken seldom, so their paths keep being deleted and made.
    pub const KEYED_LOCK: Self = Self("KeyedLock");
    pub const KEYED_LOCK_WITH_SLASH: Self = Self("KeyedLock-eu");
    pub const GUARDED_WRITE: Self = Self("GuardedWrite");

    fn key(self) -> Option<&'static str> {
        match self {
            Self::KEYED_LOCK => Some("acme"),
            Self::KEYED_LOCK_WITH_SLASH => Some("acme/eu"),
            _ => None,
        }
    }

    /// The weight that a lock's holders may have in all. An exclusive holder has all of it.
    pub fn capacity(self) -> u32 {
        match self {
            Self::SEMAPHORE => 3,
            Self::RW_LOCK => 1000,
            _ => 1,
        }
    }
}

/// Contending for one kind of lock.
#[derive(Debug)]
pub(super) struct Contend(pub(super) Work);

#[async_trait(?Send)]
impl Workload for Contend {
    fn works(&self) -> Vec<Work> {
        if self.0 == Work::SEMAPHORE { vec![self.0] } else { vec![self.0, Work::GUARDED_WRITE] }
    }

    async fn prepare(&self, auditor: &Auditor<'_>) -> Result<()> {
        let lock = if self.0 == Work::MULTI_LOCK { Work::MUTEX } else { self.0 };
        auditor.make(&paths::journal(lock)).await
    }

    async fn work(&self, worker: &Worker) -> Result<()> {
        worker.until_rest(worker.contend(self.0)).await
    }

    fn check(&self, index: &Index<'_>, findings: &mut Findings) {
        for (Record { at, .. }, Margin { op, lock, promised, due }) in notes(index.records) {
            if lock == self.0 && promised > due {
                let detail = format!("at {at} {op} was promised until {promised}");
                findings.add(Rule::LEASE, format!("{detail}, but its session was due at {due}"));
            }
        }
    }
}

/// When a lease ends (`promised`), and when ZooKeeper's leader may expire its session (`due`). Only
/// a simulated leader can be asked for `due`. A holder notes this whenever the two are closer than
/// before.
#[derive(Serialize, Deserialize)]
struct Margin {
    op: String,
    lock: Work,
    promised: Time,
    due: Time,
}

/// How often a holder checks that its guard is still held.
const CHECK_INTERVAL: Duration = Duration::from_millis(150);

/// How long before the end of its lease a holder checks for the last time.
const LAST_CHECK: Duration = Duration::from_millis(5);

struct Grant {
    guard: Guard,
    /// The locks that the guard covers. The holder writes to the journal of the first.
    shares: Vec<Share>,
}

/// What a holder has of one lock.
#[derive(Clone, Copy)]
struct Share {
    lock: Work,
    weight: u32,
    token: Option<i64>,
}

impl Worker {
    async fn contend(&self, lock: Work) -> Result<()> {
        // The mean time to wait for the lock, in milliseconds. It grows with each failure, so that
        // a contender gets its turn on a slow machine too.
        let mut longest = 8000;
        loop {
            // Sometimes the client first stays idle. Its last contact with the servers is then old,
            // which is the hardest start for a lease.
            let idle = self.plan.session_timeout.as_millis() as u64 / 2;
            let usual = if lock.key().is_some() { 3000 } else { 600 };
            sleep_about(if fastrand::u8(..4) == 0 { idle } else { usual }).await;
            let operation = self.begin(lock);
            // Some contenders are dropped in the middle of a request, and some while they wait.
            let patience = about(if fastrand::u8(..6) == 0 { 10 } else { longest });
            let gave_up = |_| Err(Error::not_sent(ErrorKind::Timeout, "the contender was dropped"));
            let grant = timeout(patience, self.acquire(lock)).await.unwrap_or_else(gave_up);
            longest = if grant.is_ok() { 8000 } else { longest + 8000 };
            let Some(grant) = operation.end(grant) else { continue };
            self.hold(&operation.name, lock, &grant).await;
            if fastrand::bool() {
                // A release that fails goes on in the background, like that of a dropped guard.
                _ = grant.guard.release().await;
            }
        }
    }

    async fn acquire(&self, lock: Work) -> curator_recipes::Result<Grant> {
        let (zk, path) = (&self.zk, paths::lock(lock));
        let shared =
            |guard, weight| Grant { guard, shares: vec![Share { lock, weight, token: None }] };
        let whole = |lock: Work, token| Share { lock, weight: lock.capacity(), token };
        let exclusive = |token, guard| Grant { guard, shares: vec![whole(lock, Some(token))] };
        Ok(match lock {
            Work::SEMAPHORE => {
                let semaphore = Semaphore::new(zk, path, lock.capacity() as usize)?;
                let permits = fastrand::u32(1..=2);
                shared(semaphore.acquire(permits as usize).await?, permits)
            }
            Work::RW_LOCK if fastrand::bool() => shared(RwLock::new(zk, path)?.read().await?, 1),
            Work::RW_LOCK => {
                let guard = RwLock::new(zk, path)?.write().await?;
                if fastrand::u8(..4) == 0 {
                    return Ok(shared(guard.downgrade().await?, 1));
                }
                exclusive(guard.fencing_token().get(), guard.into())
            }
            Work::ELECTION => {
                let term = LeaderLatch::new(zk, path)?.lead().await?;
                exclusive(term.fencing_token().get(), term.into())
            }
            Work::MULTI_LOCK => {
                let locks = [Work::MUTEX, Work::RW_LOCK];
                let [mutex, rw_lock] = locks.map(paths::lock);
                let guard = MultiLock::new(zk).write(rw_lock)?.mutex(mutex)?.lock().await?;
                let token = |lock| guard.fencing_token(paths::lock(lock)).map(|token| token.get());
                Grant { shares: locks.map(|it| whole(it, token(it))).into(), guard: guard.into() }
            }
            _ => {
                let mutex = match lock.key() {
                    Some(key) => KeyedLocks::new(zk, format!("{}/keys", paths::ROOT))?.mutex(key),
                    None => Mutex::new(zk, path)?,
                };
                let guard = mutex.lock().await?;
                exclusive(guard.fencing_token().get(), guard.into())
            }
        })
    }

    /// Holds the lock until a guarded request has succeeded. A holder that is cut off therefore
    /// stays until its guard is lost. It then tries one more guarded write, which must not commit
    /// once a successor has begun.
    async fn hold(&self, op: &str, kind: Work, grant: &Grant) {
        let guard = &grant.guard;
        // A hold is recorded only if the guard is still held later. In that case the session has
        // not changed, so this is the guard's session.
        let (from, session) = (history::now(), self.zk.session().id().map(|id| id.0));
        let mut least_margin = Time::MAX;
        // Records the hold so far, and returns the time until the next check. The last check comes
        // just before the lease ends.
        let mut check_guard = || {
            let until = history::now();
            let Ok(left) = guard.time_left() else { return CHECK_INTERVAL };
            let promised = until + left.as_micros() as Time;
            if let Some(due) = session.and_then(|id| sim::expiry_of(SessionId(id))) {
                let due = due.as_micros() as Time;
                if due.saturating_sub(promised) < least_margin {
                    least_margin = due.saturating_sub(promised);
                    self.history.note(&Margin { op: op.into(), lock: kind, promised, due });
                }
            }
            for &Share { lock, weight, token } in &grant.shares {
                let (op, promised) = (op.into(), Some(promised));
                let hold = Hold { op, lock, weight, token, session, from, until, promised };
                self.history.record(Event::Held(hold));
            }
            Some(left.saturating_sub(LAST_CHECK))
                .filter(|it| !it.is_zero())
                .unwrap_or(CHECK_INTERVAL)
                .min(CHECK_INTERVAL)
        };
        let mut work = pin!(async {
            sleep_about(if fastrand::u8(..30) == 0 { 4000 } else { 250 }).await;
            while !self.act(grant).await && guard.is_held() {
                sleep(CHECK_INTERVAL).await;
            }
        });
        while timeout(check_guard(), &mut work).await.is_err() {}
        check_guard();
        if !guard.is_held() {
            // Time for a successor to begin.
            sleep_about(2000).await;
            self.act(grant).await;
        }
    }

    async fn act(&self, grant: &Grant) -> bool {
        let Share { lock, token, .. } = grant.shares[0];
        let transaction = grant.guard.transaction();
        if token.is_none() {
            return transaction.check(paths::ROOT, Version::Any).commit().await.is_ok();
        }
        let journal = paths::journal(lock);
        let write = self.begin_write(Work::GUARDED_WRITE, Some(&journal), token);
        let transaction = transaction
            .create_as(format!("{journal}/write-"), &write.name, CreateMode::PersistentSequential)
            .receipts_in(paths::receipts(&self.history.name));
        let result = match fastrand::bool() {
            true => transaction.commit().await.map(drop),
            false => transaction.commit_once().await.map(drop),
        };
        write.end(result).is_some()
    }
}

#[test]
fn a_lease_that_reaches_past_the_leaders_own_deadline_fails() {
    for (promised, broken) in [(20, &[][..]), (21, &[Rule::LEASE])] {
        let margin = Margin { op: "hold".into(), lock: Work::ELECTION, promised, due: 20 };
        crate::trial::check::tests::check(broken, |history| history.note(9, "rust-0.1", &margin));
    }
}
