//! A circuit breaker for connection states.

use std::pin::Pin;

use futures::{Stream, StreamExt};
use tokio::time::Instant;

use crate::retry::RetryPolicy;
use crate::{ConnectionState, Continuity, Curator, Deadline};

impl Curator {
    /// The [`connection_states`](Self::connection_states), calmed for a listener that does costly
    /// work at each change while the connection flaps.
    ///
    /// It reports the first bad state and one `Lost` at once. It hides the rest for `policy`'s first
    /// pause, and for each further one that ends without a connection, and then reports the latest
    /// state. A reconnect never says `SameSession` if a change of session was hidden.
    #[doc(alias = "CircuitBreakingConnectionStateListener")]
    pub fn damped_connection_states<P: RetryPolicy>(
        &self,
        policy: P,
    ) -> impl Stream<Item = ConnectionState> + Send + Unpin + use<P> {
        // Whatever a lag has dropped may have been a lost session.
        damp(self.connection_states().map(|state| state.unwrap_or(ConnectionState::Lost)), policy)
    }
}

struct Breaker<S, P> {
    states: S,
    policy: P,
    reported: Option<ConnectionState>,
    latest: Option<ConnectionState>,
    /// The worst break that has not been reported yet.
    continuity: Continuity,
    open: Option<Open>,
}

struct Open {
    since: Instant,
    pauses: u32,
    until: Deadline,
}

fn damp<S, P>(states: S, policy: P) -> Pin<Box<impl Stream<Item = ConnectionState> + Send>>
where
    S: Stream<Item = ConnectionState> + Send + Unpin,
    P: RetryPolicy,
{
    let continuity = Continuity::SameSession;
    let breaker = Breaker { states, policy, reported: None, latest: None, continuity, open: None };
    Box::pin(futures::stream::unfold(breaker, |mut breaker| async {
        Some((breaker.next().await?, breaker))
    }))
}

impl<S: Stream<Item = ConnectionState> + Unpin, P: RetryPolicy> Breaker<S, P> {
    async fn next(&mut self) -> Option<ConnectionState> {
        loop {
            let until = self.open.as_ref().map_or(Deadline::Never, |open| open.until);
            let is_due = match until.run(self.states.next()).await {
                Some(state) => self.note(state?),
                None => {
                    let is_down = !self.latest?.is_connected();
                    let open = self.open.take().filter(|_| is_down);
                    self.open = open.and_then(|open| self.pause(open.since, open.pauses + 1));
                    self.open.is_none()
                }
            };
            if is_due && self.reported != self.latest {
                self.reported = self.latest;
                return Some(match self.latest? {
                    ConnectionState::Reconnected(_) => ConnectionState::Reconnected(
                        std::mem::replace(&mut self.continuity, Continuity::SameSession),
                    ),
                    state => state,
                });
            }
        }
    }

    /// Takes in a state, and says whether it passes.
    fn note(&mut self, state: ConnectionState) -> bool {
        self.latest = Some(state);
        self.continuity = match (self.continuity, state) {
            (_, ConnectionState::Reconnected(worst @ Continuity::HistoryWentBackwards)) => worst,
            (Continuity::SameSession, ConnectionState::Reconnected(continuity)) => continuity,
            (Continuity::SameSession, ConnectionState::Lost) => Continuity::NewSession,
            (earlier, _) => earlier,
        };
        if self.open.is_some() {
            return state == ConnectionState::Lost;
        }
        if !state.is_connected() {
            self.open = self.pause(Instant::now(), 0);
        }
        true
    }

    fn pause(&self, since: Instant, pauses: u32) -> Option<Open> {
        Some(Open {
            since,
            pauses,
            until: Deadline::after(self.policy.delay(pauses, since.elapsed())?),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ConnectionState::{Connected, Lost, Reconnected, Suspended};
    use Continuity::{NewSession, SameSession};
    use futures::stream::{iter, pending};

    use super::*;
    use crate::retry::NTimes;

    async fn check(retries: u32, states: &[ConnectionState], expected: &[ConnectionState]) {
        let policy = NTimes { retries, pause: Duration::from_millis(1) };
        let damped = damp(iter(states.to_vec()).chain(pending()), policy);
        assert_eq!(damped.take(expected.len()).collect::<Vec<_>>().await, expected);
    }

    #[tokio::test]
    async fn flapping_is_hidden_but_a_lost_session_is_not() {
        let (same, new) = (Reconnected(SameSession), Reconnected(NewSession));
        let flapping = [
            Connected, Suspended, same, Suspended, Lost, new, Suspended, Lost, new, Suspended, same,
        ];
        check(3, &flapping, &[Connected, Suspended, Lost, new]).await;
        check(0, &flapping, &flapping).await;
        check(3, &[Suspended, same, Suspended, same], &[Suspended, same]).await;
        check(3, &[Suspended, Lost, new, Suspended], &[Suspended, Lost, Suspended]).await;
    }
}
