//! What the client reports through the `metrics` facade.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;

use crate::support::{Rig, append, assert_recovers};

#[derive(Default)]
struct Counters(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Recorder for Counters {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.0.lock().entry(key.name().into()).or_default().clone())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn appends_reads_failures_and_recoveries_are_counted() {
    let counters = Counters::default();
    let _on_this_thread = metrics::set_default_local_recorder(&counters);
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().await.unwrap();
    rig.member(&writer.metadata(), 0).proxy().sever();
    append(&writer, 0..20).await.unwrap();
    assert_recovers(&bk, writer.id(), 20).await;

    let count =
        |name: &str| counters.0.lock()[&format!("ledger_{name}_total")].load(Ordering::Relaxed);
    assert_eq!((count("appended_entries"), count("appended_bytes")), (20, writer.length()));
    assert_eq!((count("read_entries"), count("ensemble_changes"), count("recoveries")), (20, 1, 1));
    assert!(count("bookie_failures") >= 1 && count("bookie_connections") >= 3);
}
