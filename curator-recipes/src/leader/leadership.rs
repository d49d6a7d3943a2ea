//! One term as leader.

use std::sync::Arc;

use crate::guard::{Guard, guard_wrapper};
use crate::locks::{Contender, Role};
use crate::{Error, ErrorKind, IntoData, Result};

/// The [`Guard`] of one term as leader.
#[derive(Debug)]
#[must_use = "dropping a leadership releases it"]
pub struct Leadership(
    Guard,
    /// Makes calls to `publish` take turns. `None` if the candidate does not publish.
    Option<tokio::sync::Mutex<()>>,
);

guard_wrapper!(conversions Leadership);
guard_wrapper!(fencing_token Leadership);

impl Leadership {
    pub(super) fn new(guard: Guard, candidate: &Contender) -> Self {
        Self(guard, (candidate.role == Role::Publisher).then(Default::default))
    }

    /// Replaces the id that others see of this leader, without a new election.
    ///
    /// The term and its fencing token stay. A [`LeaderObserver`](super::LeaderObserver) reports the
    /// change, and so does Java's `getLeader`. The next term starts with the candidate's id again.
    ///
    /// It takes two round trips, and goes on through an outage for as long as the term does.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`], the server's refusal, or [`ErrorKind::InvalidArgument`] unless the
    /// candidate was made with [`publishing`](super::LeaderLatch::publishing).
    ///
    /// # Cancel safety
    /// The value may still be published, but never over that of a later call.
    #[doc(alias = "proclaim")]
    pub async fn publish(&self, value: impl IntoData) -> Result<()> {
        let (node, value) = (&self.0.owned_nodes()[0], value.into_data());
        let Some(turn) = &self.1 else {
            let detail = "to publish, stand with `publishing()`";
            let error = Error::not_sent(ErrorKind::InvalidArgument, detail);
            return Err(error.with_path(node.path().clone()));
        };
        self.0
            .time_left()
            .map_err(|lost| Error::not_sent(ErrorKind::GuardLost, lost.to_string()))?;
        let publish = async {
            let _turn = turn.lock().await;
            self.0.set_own_data(value).await
        };
        self.0.run_fallible(publish).await
    }

    /// Ends the term for everyone who shares it, and waits as [`Guard::release`] does.
    #[doc(alias = "resign")]
    pub async fn release(&self) -> Result<()> {
        self.0.release_shared().await
    }
}

/// A leadership that ends when this is dropped, whoever else has kept a reference to it.
pub(super) struct Term(pub(super) Arc<Leadership>);

impl Term {
    pub(super) fn new(guard: Guard, candidate: &Contender) -> Self {
        Self(Arc::new(Leadership::new(guard, candidate)))
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
