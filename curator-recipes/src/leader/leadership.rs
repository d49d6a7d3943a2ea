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
    /// Lets only one call to `publish` run at a time. `None` if the candidate was not made with
    /// `publishing`.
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
    /// The term and its fencing token do not change. A [`LeaderObserver`](super::LeaderObserver)
    /// reports the new id, and so does Java's `getLeader`. The next term starts with the
    /// candidate's original id again.
    ///
    /// It takes two round trips. During an outage it keeps trying for as long as the term lasts.
    ///
    /// # Errors
    /// [`ErrorKind::GuardLost`], the server's refusal, or [`ErrorKind::InvalidArgument`] unless the
    /// candidate was made with [`publishing`](super::LeaderLatch::publishing).
    ///
    /// # Cancel safety
    /// If the future is dropped, the value may still be published. It never overwrites the value of
    /// a later call.
    #[doc(alias = "proclaim")]
    pub async fn publish(&self, value: impl IntoData) -> Result<()> {
        let (node, value) = (&self.0.owned_nodes()[0], value.into_data());
        let Some(turn) = &self.1 else {
            let detail = "to publish, make the candidate with `publishing()`";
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

    /// Ends the term, and waits as [`Guard::release`] does. It takes `&self` so that a term in an
    /// `Arc` can be released. The term then ends for every holder of that `Arc`.
    #[doc(alias = "resign")]
    pub async fn release(&self) -> Result<()> {
        self.0.release_shared().await
    }
}

/// Ends a shared leadership when dropped, even if the user still holds a clone of the `Arc`.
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
