//! A circuit breaker for connection states.

use std::pin::Pin;

use futures::{Stream, StreamExt};
use tokio::time::Instant;

use crate::retry::RetryPolicy;
use crate::{ConnectionState, Continuity, Curator, Deadline};

impl Curator {
    /// The [`connection_states`](Self::connection_states), with rapid changes left out. This suits
    /// a listener that does costly work at each change.
    ///
    /// When the connection breaks, that is reported at once. The stream then stays quiet for
    /// `policy`'s first pause, except that it reports `Lost` once. If there is still no connection,
    /// it stays quiet for the next pause, and so on. When there is a connection or the policy gives
    /// up, it reports the latest state.
    ///
    /// If the session was replaced during the quiet time, the next `Reconnected` never says
    /// `SameSession`.
    #[doc(alias = "CircuitBreakingConnectionStateListener")]
    pub fn damped_connection_states<P: RetryPolicy>(
        &self,
        policy: P,
    ) -> impl Stream<Item = ConnectionState> + Send + Unpin + use<P> {
        // If we lagged, one of the dropped states may have been `Lost`, so we assume that it was.
        damp(self.connection_states().map(|state| state.unwrap_or(ConnectionState::Lost)), policy)
    }
}

struct Breaker<S, P> {
    states: S,
    policy: P,
    reported: Option<ConnectionState>,
    latest: Option<ConnectionState>,
    /// The worst loss of continuity since `Reconnected` was last reported.
    continuity: Continuity,
    /// `Some` while states are being hidden. A circuit breaker is then called *open*.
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

    /// Records a new state, and returns whether to report it now.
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
