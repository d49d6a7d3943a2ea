use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use parking_lot::Mutex;

/// A recorder for the `metrics` crate, so that a test can assert on metrics. It keeps each
/// counter's value, each histogram's number of samples, and each gauge's value as
/// [bits](f64::from_bits).
///
/// ```
/// let counts = curator_test::Counts::default();
/// let _recording = counts.record_this_thread();
/// metrics::counter!("jobs_total", "kind" => "mail").increment(2);
/// assert_eq!(counts.get("jobs_total kind=mail"), Some(2));
/// ```
#[derive(Debug, Default)]
pub struct Counts(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Counts {
    /// Records until the result is dropped. A `#[tokio::test]` runs all its tasks on one thread.
    #[must_use = "dropping it ends the recording"]
    pub fn record_this_thread(&self) -> impl Drop {
        metrics::set_default_local_recorder(self)
    }

    /// The count of a metric, whose name is followed by ` label=value` for each of its labels.
    pub fn get(&self, name: impl AsRef<str>) -> Option<u64> {
        let name = name.as_ref();
        self.0.lock().get(name).map(|count| count.load(Ordering::Relaxed))
    }

    /// The names of all metrics so far.
    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let labels: String = key.labels().map(|l| format!(" {}={}", l.key(), l.value())).collect();
        self.0.lock().entry(format!("{}{labels}", key.name())).or_default().clone()
    }
}

struct Samples(Arc<AtomicU64>);

impl HistogramFn for Samples {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Recorder for Counts {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Samples(self.cell(key))))
    }
}
