//! Settings from a node or a tree.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use curator_recipes::cache::Status;
use curator_recipes::settings::{Settings, SettingsBuilder};
use curator_recipes::{Curator, ErrorKind, Json};
use curator_test::{Match, Op, eventually, within};
use futures::{FutureExt, StreamExt};
use serde::Deserialize;

use crate::support::Site;

#[derive(Debug, PartialEq, Deserialize)]
struct Pool {
    min: u32,
    max: u32,
}

fn pool(zk: &Curator) -> SettingsBuilder<Pool> {
    let check = |pool: &Pool| if pool.min <= pool.max { Ok(()) } else { Err("min is above max") };
    Settings::tree(zk, "/pool").validate(check)
}

async fn put(zk: &Curator, path: &str, data: &str) {
    zk.create(path).data(data).with_parents().or_set().await.unwrap();
}

async fn edit(zk: &Curator, min: &str, max: &str) {
    zk.transaction().set("/pool/min", min).set("/pool/max", max).commit().await.unwrap();
}

#[tokio::test]
async fn settings_do_not_start_without_a_good_value() {
    let zk = Site::new().await.client().await;
    let refusal = async || pool(&zk).await.unwrap_err().to_string();
    assert_eq!(refusal().await, "/pool: no such node");
    assert_eq!(pool(&zk).if_missing(Pool { min: 1, max: 2 }).await.unwrap().get().max, 2);
    put(&zk, "/pool/min", "5").await;
    assert_eq!(refusal().await, "/pool: invalid data: missing field `max`");
    put(&zk, "/pool/max", "-1").await;
    assert!(refusal().await.starts_with("/pool/max: invalid data: invalid value: integer `-1`"));
    put(&zk, "/pool/max", "4").await;
    assert_eq!(refusal().await, "/pool: invalid data: min is above max");

    assert_eq!(*Settings::<u8>::node_with(&zk, "/pool/max", Json).await.unwrap().get(), 4);
    let as_flag = Settings::<bool>::node_with(&zk, "/pool/max", Json).await;
    assert_eq!(as_flag.unwrap_err().kind(), ErrorKind::InvalidData);
}

#[tokio::test]
async fn a_bad_edit_keeps_the_whole_last_value_and_is_reported_once() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    put(&other, "/pool/min", "1").await;
    put(&other, "/pool/max", "2").await;
    let settings = pool(&zk).await.unwrap();
    let (mut changes, errors) = (settings.changes(), zk.background_errors());

    edit(&other, "2", "twenty").await;
    let error = within("a refusal", changes.next()).await.unwrap().unwrap_err();
    assert_eq!(*error.path().unwrap(), "/pool/max");
    proxy.cut();
    assert_eq!(settings.sync().await.unwrap_err().to_string(), error.to_string());
    assert_eq!((&*settings.get(), settings.refusal().is_some()), (&Pool { min: 1, max: 2 }, true));
    assert!(changes.next().now_or_never().is_none());

    proxy.sever();
    site.expire(&zk).await;
    eventually("the outage", async || settings.status() == Status::Stale).await;
    edit(&other, "10", "20").await;
    proxy.accept();
    let value = within("a change", changes.next()).await.unwrap().unwrap();
    assert_eq!((&*value, settings.refusal().is_none()), (&Pool { min: 10, max: 20 }, true));

    other
        .transaction()
        .delete("/pool/min")
        .delete("/pool/max")
        .delete("/pool")
        .commit()
        .await
        .unwrap();
    assert_eq!(settings.sync().await.unwrap_err().kind(), ErrorKind::NoNode);
    assert_eq!(settings.get(), value);
    zk.close().await;
    assert_eq!(errors.count().await, 2);
    assert!(within("the end", changes.next()).await.is_none());
}

/// The two fields are far apart, so that they are read by different requests.
#[tokio::test]
async fn a_transaction_shows_whole_although_writes_overtake_the_reads() {
    let site = Site::new().await;
    let ((zk, proxy), other) = (site.proxied_client().await, site.client().await);
    let names = Vec::from_iter((0..200).map(|n| format!("/all/{n}")));
    other.create("/all").await.unwrap();
    names.iter().fold(other.transaction(), |tx, name| tx.create(name, "0")).commit().await.unwrap();
    static IS_TORN: AtomicBool = AtomicBool::new(false);
    let settings = Settings::<BTreeMap<u32, u32>>::tree(&zk, "/all").validate(|all| {
        IS_TORN.fetch_or(all.values().min() != all.values().max(), Ordering::Relaxed);
        Ok::<_, String>(())
    });
    let settings = settings.await.unwrap();

    // Each edit comes while the reads that follow the one before are half done.
    let mut held = None;
    for round in 1..=12 {
        let set = |tx: curator_recipes::Transaction, name| tx.set(name, round.to_string());
        let next = proxy.on(Match::request(Op::MultiRead).path_contains("/all/99")).hold();
        names.iter().fold(other.transaction(), set).commit().await.unwrap();
        drop(held.take());
        next.fired().await;
        held = Some(next);
    }
    drop(held);
    assert!(settings.sync().await.unwrap().values().all(|&value| value == 12));
    assert!(!IS_TORN.load(Ordering::Relaxed));
    drop(settings);
    site.assert_no_watches().await;
}

#[tokio::test]
async fn a_tree_is_read_as_people_type_it() {
    #[derive(Debug, PartialEq, Deserialize)]
    enum Mode {
        Fast,
        Careful { retries: u8 },
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Service {
        host: String,
        pin: String,
        padded: String,
        port: u16,
        proxy: Option<String>,
        zones: Vec<String>,
        inline: Pool,
        empty: BTreeMap<String, u8>,
        modes: BTreeMap<u8, Mode>,
        any: serde_json::Value,
    }
    let zk = Site::new().await.client().await;
    for (name, data) in [
        ("host", "db.example.com\r\n"),
        ("pin", "1234"),
        ("padded", "\" a \""),
        ("port", "\u{feff} 8080\n"),
        ("proxy", ""),
        ("zones", r#"["a", "b"]"#),
        ("inline", r#"{"min": 1, "max": 2}"#),
        ("empty", ""),
        ("modes/1", "Fast"),
        ("modes/2/Careful/retries", "3"),
        ("any/flag", "true"),
        ("any/7", "word"),
        ("unknown/field", "{"),
    ] {
        put(&zk, &format!("/service/{name}"), data).await;
    }
    let expected = Service {
        host: "db.example.com".into(),
        pin: "1234".into(),
        padded: " a ".into(),
        port: 8080,
        proxy: None,
        zones: vec!["a".into(), "b".into()],
        inline: Pool { min: 1, max: 2 },
        empty: BTreeMap::new(),
        modes: [(1, Mode::Fast), (2, Mode::Careful { retries: 3 })].into(),
        any: serde_json::json!({"flag": true, "7": "word"}),
    };
    let settings = Settings::<Service>::tree(&zk, "/service").await.unwrap();
    assert_eq!(*settings.get(), expected);

    put(&zk, &format!("/service/any{}", "/a".repeat(70)), "").await;
    assert!(settings.sync().await.unwrap_err().to_string().contains("64 levels"));
}
