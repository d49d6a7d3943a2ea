//! What the client reports through the `metrics` facade.

use curator_test::Counts;

use crate::support::{Rig, append, assert_recovers};

#[tokio::test]
async fn appends_reads_failures_and_recoveries_are_counted() {
    let counts = Counts::default();
    let _recording = counts.record_this_thread();
    let rig = Rig::take().await;
    let bk = rig.client().await;
    let writer = bk.create_ledger().await.unwrap();
    let failing = writer.metadata().fragments()[0].ensemble[0].clone();
    rig.member(&writer.metadata(), 0).proxy().sever();
    let (appends, pending) = (append(&writer, 0..20), || counts.get("ledger_pending_appends"));
    assert_eq!(pending().map(f64::from_bits), Some(20.0));
    appends.await.unwrap();
    assert_eq!(pending().map(f64::from_bits), Some(0.0));
    assert_eq!(counts.get("ledger_append_seconds"), Some(20));
    assert_recovers(&bk, writer.id(), 20).await;

    let count = |name: &str| counts.get(format!("ledger_{name}_total")).unwrap();
    assert_eq!((count("appended_entries"), count("appended_bytes")), (20, writer.length()));
    assert_eq!((count("read_entries"), count("ensemble_changes"), count("recoveries")), (20, 1, 1));
    assert!(count("bookie_connections") >= 3);
    assert!(counts.get(format!("ledger_bookie_failures_total bookie={failing}")) >= Some(1));
}
