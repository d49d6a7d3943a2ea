//! Every metric of this crate. `docs/metrics.md` lists them for users.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::{ConnectionState, Continuity, ZPath};

pub(crate) fn state_changed(state: ConnectionState) {
    if state == ConnectionState::Reconnected(Continuity::HistoryWentBackwards) {
        tracing::error!("history went backwards: the ensemble was wiped or restored");
        counter!("curator_history_rewinds_total").increment(1);
    }
    tracing::info!(?state, "connection state changed");
    counter!("curator_connection_states_total", "state" => state.name()).increment(1);
}

/// Adds one to the `curator_clients` gauge of a state, and takes it off again when dropped.
#[derive(Debug)]
pub(crate) struct StateGauge(Gauge);

impl StateGauge {
    /// `None` stands for a client that has not been connected yet.
    pub(crate) fn new(state: Option<ConnectionState>) -> Self {
        let label = match state {
            None => "connecting",
            Some(ConnectionState::Reconnected(_)) => ConnectionState::Connected.name(),
            Some(state) => state.name(),
        };
        let clients = gauge!("curator_clients", "state" => label);
        clients.increment(1);
        Self(clients)
    }
}

impl Drop for StateGauge {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

pub(crate) fn attempt_failed() {
    counter!("curator_connect_failures_total").increment(1);
}

pub(crate) fn watch_fired() {
    counter!("curator_watch_events_total").increment(1);
}

pub(crate) fn retried() {
    counter!("curator_retries_total").increment(1);
}

/// The request metrics of one connection. Looking up a metric is slow, so each is cached by
/// operation.
#[derive(Debug, Default)]
pub(crate) struct RequestMeters(Vec<Meters>);

#[derive(Debug)]
struct Meters {
    operation: &'static str,
    requests: Counter,
    errors: Counter,
    seconds: Histogram,
}

impl RequestMeters {
    /// Counts a request that was sent and has now succeeded or failed.
    pub(crate) fn record(
        &mut self,
        operation: &'static str,
        path: Option<&ZPath>,
        failed: bool,
        took: Duration,
    ) {
        let known = self.0.iter().position(|meters| meters.operation == operation);
        let index = known.unwrap_or_else(|| {
            let labels = [("operation", operation)];
            self.0.push(Meters {
                operation,
                requests: counter!("curator_requests_total", &labels),
                errors: counter!("curator_request_errors_total", &labels),
                seconds: histogram!("curator_request_seconds", &labels),
            });
            self.0.len() - 1
        });
        let meters = &self.0[index];
        meters.requests.increment(1);
        meters.errors.increment(failed.into());
        meters.seconds.record(took);
        tracing::trace!(operation, path = path.map(ZPath::as_str), failed, ?took, "request ended");
    }
}
