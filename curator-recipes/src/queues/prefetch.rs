//! Claims the next items while the consumer is still busy with the present one.
//!
//! A claim takes a round trip. A consumer whose work takes about as long would spend half of its
//! time waiting, so it claims some items ahead. [`Pace`] decides how many.
//!
//! Each such claim is an ordinary [`Claim`], made by its own background job. The job goes through
//! these states:
//!
//! 1. *Claiming.* If the claim fails for any reason, the job ends. The item is then either gone or
//!    still free, and if it is free, the consumer's own attempt later reports the error.
//! 2. *Offering.* The claim lies in an [`Offer`], from which the consumer can take it at once.
//! 3. *Giving back.* If the claim is still in the offer after its [`hold_limit`] (100 ms to 1 s), or
//!    when the consumer is dropped, the job releases it. The job has its own timer, so this happens
//!    even if nobody calls the consumer again.
//!
//! Invariants:
//!
//! - Either the consumer or the job takes the claim out of an offer, never both.
//! - Giving an item back does not change the order of takes. The consumer takes no later item until
//!   the job has ended. By then the watch has reported the release, so the item counts as free again.
//! - Nothing is written to the item itself, so an unused claim leaves no trace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::claim::Claim;
use super::layout::Place;
use super::pace::{Pace, hold_limit};
use super::store::Store;
use crate::{Bytes, Deadline, Result, ZPath};

/// The items that one consumer has claimed ahead in one session. Dropping it gives them back.
#[derive(Default)]
pub(super) struct Prefetch {
    /// [`Pace::depth`] bounds it.
    jobs: BTreeMap<Place, Job>,
    pub(super) pace: Pace,
}

/// The consumer's end of one background job.
struct Job {
    /// `None` once it is known that there is no claim to take.
    offer: Option<oneshot::Receiver<Offer>>,
    ended: BoxFuture<'static, Result<()>>,
}

struct Offer {
    /// The claim and the item's data, until the consumer or the job takes them.
    claimed: Arc<Mutex<Option<(Claim, Bytes)>>>,
    /// When the claim was made.
    since: Instant,
    round_trip: Duration,
    /// Dropping this wakes the job.
    _wake_job: oneshot::Sender<()>,
}

impl Prefetch {
    /// The earliest item that is claimed ahead.
    pub(super) fn first(&self) -> Option<&Place> {
        self.jobs.keys().next()
    }

    /// Starts to claim the first of `candidates`, as many as the pace allows.
    pub(super) fn fill<'a>(&mut self, store: &Store, candidates: impl Iterator<Item = &'a Place>) {
        for place in candidates {
            if self.jobs.len() >= self.pace.depth() {
                break;
            }
            if !self.jobs.contains_key(place)
                && let Ok(item) = store.path.child(&place.name)
            {
                self.jobs.insert(place.clone(), Job::start(store, item, self.pace.shards()));
            }
        }
        self.pace.note_filled(self.jobs.len());
    }

    /// Forgets the items whose claims have failed or have been given back.
    pub(super) fn forget_ended(&mut self) {
        let before = self.jobs.len();
        self.jobs.retain(|_, job| (&mut job.ended).now_or_never().is_none());
        if self.jobs.len() < before {
            self.pace.start_over();
        }
    }

    /// Takes the claim on the [`first`](Self::first) item, with the item's data and the time that the
    /// claim took. `None` if the claim has failed or has been given back.
    ///
    /// # Cancel safety
    /// The item stays claimed ahead, and its time limit keeps running.
    pub(super) async fn take_first(&mut self) -> Option<(Claim, Bytes, Duration)> {
        let (mut entry, asked) = (self.jobs.first_entry()?, Instant::now());
        let job = entry.get_mut();
        if let Some(offer) = &mut job.offer {
            let offer = offer.await.ok();
            job.offer = None;
            if let Some(offer) = offer
                && let Some((claim, data)) = offer.take_if_current()
            {
                entry.remove();
                self.pace.note_claim(offer.round_trip, offer.since > asked);
                return Some((claim, data, offer.round_trip));
            }
        }
        // The job fails only when its session or client ends, which the next request reports.
        _ = (&mut job.ended).await;
        entry.remove();
        self.pace.start_over();
        None
    }
}

impl Offer {
    /// Leaves the claim for the job to release if the item has changed since it was read. It does
    /// the same while we are disconnected, because the session may have been closed without our
    /// knowing.
    fn take_if_current(&self) -> Option<(Claim, Bytes)> {
        self.claimed.lock().take_if(|(claim, _)| claim.is_current())
    }
}

impl Job {
    fn start(store: &Store, item: ZPath, shards: u32) -> Self {
        let ((sender, offer), deadline) = (oneshot::channel(), store.zk.default_deadline());
        let store = store.clone();
        let ended = store
            .zk
            .clone()
            .in_background(move |zk| run(store.on(zk), item, shards, deadline, sender));
        Self { offer: Some(offer), ended: ended.boxed() }
    }
}

async fn run(
    store: Store,
    item: ZPath,
    shards: u32,
    deadline: Deadline,
    consumer: oneshot::Sender<Offer>,
) -> Result<()> {
    let started = Instant::now();
    let claimed = match Claim::new(store.clone(), item).acquire(deadline).await {
        Ok(Some(claimed)) => Arc::new(Mutex::new(Some(claimed))),
        Ok(None) => return Ok(()),
        Err(error) => {
            tracing::debug!(%error, "could not claim an item ahead");
            return Ok(());
        }
    };
    let (since, (_wake_job, offer_dropped)) = (Instant::now(), oneshot::channel());
    let round_trip = since - started;
    drop(consumer.send(Offer { claimed: claimed.clone(), since, round_trip, _wake_job }));
    tokio::select! {
        biased;
        _ = offer_dropped => {}
        () = store.zk.closing() => {}
        () = tokio::time::sleep(hold_limit(round_trip * shards)) => {}
    }
    let Some((mut unused, _)) = claimed.lock().take() else { return Ok(()) };
    if let Err(error) = unused.release().await
        && store.zk.session().end_reason().is_none()
    {
        store.zk.report_background_error(error);
    }
    Ok(())
}
