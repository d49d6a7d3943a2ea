//! Taking locks, holding them through trouble, and writing under them.

use std::pin::pin;
use std::time::Duration;

use curator_recipes::guard::Guard;
use curator_recipes::leader::LeaderLatch;
use curator_recipes::locks::{Mutex, RwLock, Semaphore};
use curator_recipes::{CreateMode, Error, ErrorKind};
use tokio::time::{sleep, timeout};

use super::{Worker, about, paths, rest};
use crate::Result;
use crate::history::{self, Event, Hold, Work};

/// How often a holder asks its guard.
const GLANCE: Duration = Duration::from_millis(150);

struct Grant {
    guard: Guard,
    weight: u32,
    token: Option<i64>,
}

impl Worker {
    pub(super) async fn contend(&self, lock: Work) -> Result<()> {
        loop {
            rest(600).await;
            let operation = self.begin(lock);
            // Some contenders are dropped in the middle of a request, and some while they wait.
            let patience = about(if fastrand::u8(..6) == 0 { 10 } else { 8000 });
            let gave_up = |_| Err(Error::not_sent(ErrorKind::Timeout, "the contender was dropped"));
            let grant = timeout(patience, self.acquire(lock)).await.unwrap_or_else(gave_up);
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
        let shared = |guard, weight| Grant { guard, weight, token: None };
        let exclusive = |token, guard| Grant { guard, weight: lock.capacity(), token: Some(token) };
        Ok(match lock {
            Work::Semaphore => {
                let semaphore = Semaphore::new(zk, path, lock.capacity() as usize)?;
                let permits = fastrand::u32(1..=2);
                shared(semaphore.acquire(permits as usize).await?, permits)
            }
            Work::RwLock if fastrand::bool() => shared(RwLock::new(zk, path)?.read().await?, 1),
            Work::RwLock => {
                let guard = RwLock::new(zk, path)?.write().await?;
                if fastrand::u8(..4) == 0 {
                    return Ok(shared(guard.downgrade().await?, 1));
                }
                exclusive(guard.fencing_token().get(), guard.into())
            }
            Work::Election => {
                let term = LeaderLatch::new(zk, path)?.lead().await?;
                exclusive(term.fencing_token().get(), term.into())
            }
            _ => {
                let guard = Mutex::new(zk, path)?.lock().await?;
                exclusive(guard.fencing_token().get(), guard.into())
            }
        })
    }

    /// Holds until a request has come back, so that a holder which is cut off stays for as long as
    /// its guard lets it. If the guard is lost, it writes all the same.
    async fn hold(&self, op: &str, lock: Work, grant: &Grant) {
        let Grant { ref guard, weight, token } = *grant;
        // If the guard is still held after this, then this is its session.
        let (from, session) = (history::now(), self.zk.session().id().map(|id| id.0));
        let glance = || {
            let until = history::now();
            if guard.is_held() {
                let hold = Hold { op: op.into(), lock, weight, token, session, from, until };
                self.history.record(Event::Held(hold));
            }
        };
        let mut business = pin!(async {
            rest(if fastrand::u8(..30) == 0 { 4000 } else { 250 }).await;
            while !self.act(lock, grant).await && guard.is_held() {
                sleep(GLANCE).await;
            }
        });
        glance();
        while timeout(GLANCE, &mut business).await.is_err() {
            glance();
        }
        glance();
        if !guard.is_held() {
            // Time for a successor to begin.
            rest(2000).await;
            self.act(lock, grant).await;
        }
    }

    async fn act(&self, lock: Work, grant: &Grant) -> bool {
        let transaction = grant.guard.transaction();
        if grant.token.is_none() {
            return transaction
                .check(paths::TREE, curator_recipes::Version::Any)
                .commit()
                .await
                .is_ok();
        }
        let journal = paths::journal(lock);
        let write = self.begin_write(Work::GuardedWrite, Some(&journal), grant.token);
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
