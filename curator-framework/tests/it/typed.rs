//! Nodes that hold a value.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::support::*;

on_both_drivers!(
    values_are_stored_as_json,
    a_codec_of_ones_own_runs_inside_compression,
    update_changes_or_creates
);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Limits {
    rate: u32,
}

async fn values_are_stored_as_json(site: Site) {
    let zk = site.client().await;
    let node = zk.typed::<Limits>("/limits").unwrap().child("eu").unwrap();
    node.create(&Limits { rate: 1 }).unwrap().with_parents().await.unwrap();
    assert_eq!(state(&zk, node.path()).await.0, r#"{"rate":1}"#);
    let (first, watch) = node.get_watched().await.unwrap();
    let stat = node.set(&Limits { rate: 2 }).unwrap().version(first.stat.version).await.unwrap();
    watch.await.unwrap();
    assert_eq!(node.get().await.unwrap(), Versioned { value: Limits { rate: 2 }, stat });

    zk.set("/limits/eu", "\u{feff}{ \"rate\": 3 }\r\n").await.unwrap();
    assert_eq!(node.get().await.unwrap().value.rate, 3);
    zk.set("/limits/eu", "{}").await.unwrap();
    let error = not_sent(node.get().await, ErrorKind::InvalidData);
    assert!(error.source().unwrap().to_string().contains("missing field `rate`"));
    assert!(error.to_string().contains("missing field `rate`"));
    let parent = zk.typed::<Limits>("/limits").unwrap().get().await;
    let message = parent.unwrap_err().to_string();
    assert!(message.starts_with("/limits: invalid data: the node is empty: "), "{message}");
    not_sent(node.operation_timeout(Duration::ZERO).get().await, ErrorKind::Timeout);
}

struct Digit;

impl Codec<u32> for Digit {
    fn encode(&self, value: &u32) -> Result<Bytes, BoxError> {
        Ok(char::from_digit(*value, 10).ok_or("no digit")?.to_string().into())
    }

    fn decode(&self, data: &[u8]) -> Result<u32, BoxError> {
        Ok(str::from_utf8(data)?.parse()?)
    }
}

async fn a_codec_of_ones_own_runs_inside_compression(site: Site) {
    let zk = site.client().await;
    let node = zk.typed_with("/a", Digit).unwrap().compressed();
    node.create(&7).unwrap().await.unwrap();
    assert_eq!(zk.get("/a").decompressed().await.unwrap().data, "7");
    node.set(&8).unwrap().await.unwrap();
    not_sent(node.set(&10), ErrorKind::InvalidData);
    let updated = site.if_supported(node.update(|digit| *digit += 1).await);
    assert_eq!(node.get().await.unwrap().value, updated.unwrap_or(8));
}

async fn update_changes_or_creates(site: Site) {
    let zk = site.client().await;
    let node = zk.typed::<u32>("/a/b").unwrap().receipts_in("/a/receipts").unwrap();
    refused(node.update(|value| *value += 1).await, ErrorKind::NoNode);
    let add = async || node.try_update(|value| Ok(value.unwrap_or(10) + 1)).await;
    let Some(first) = site.if_supported(add().await) else { return };
    assert_eq!((first, add().await.unwrap()), (11, 12));
    let gave_up = node.try_update(|_| Err(BoxError::from("too high"))).await;
    assert_eq!(gave_up.unwrap_err().to_string(), "too high");
    assert_eq!(state(&zk, "/a/b").await, ("12".into(), 1));
    assert_eq!(site.proxy.count(Match::requests().path_contains("_receipts")), 0);
}

#[tokio::test]
async fn updates_that_race_and_lose_replies_are_each_applied_once() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    rival.create("/_receipts").await.unwrap();
    let add = async |zk: &Curator| {
        zk.typed::<u32>("/a/n")
            .unwrap()
            .try_update(|n| Ok::<_, Error>(n.unwrap_or(0) + 1))
            .await
            .unwrap()
    };
    let mut seen = Vec::new();
    for round in 0..12 {
        let lost = if round % 2 == 0 {
            site.lose_reply(Frame::Multi)
        } else {
            site.lose_request(Frame::Multi)
        };
        let meanwhile = async {
            seen.push(add(&rival).await);
            if round % 3 == 0 {
                site.expire().await;
            }
        };
        let ours = site.with_outage(lost, add(&zk), meanwhile).await;
        seen.push(ours);
    }
    seen.extend(futures::future::join_all((0..8).map(|_| add(&zk))).await);
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(1..=32));
    assert_eq!(state(&zk, "/a/n").await.0, "32");
}

#[tokio::test]
async fn updates_through_clones_of_one_handle_read_once_each() {
    let site = Site::new().await;
    let node = site.client().await.typed::<u32>("/n").unwrap();
    node.create(&0).unwrap().await.unwrap();
    site.proxy.clear_frames();
    let add = async |node: TypedNode<u32>| node.update(|n| *n += 1).await.unwrap();
    let values = futures::future::join_all(vec![node; 40].into_iter().map(add)).await;
    let requests = site.proxy.count(Match::requests());
    let reads = Match::request(Frame::GetData).when(|it| it.path().unwrap().ends_with("/n"));
    assert_eq!(site.proxy.count(reads), 40, "among {requests} requests");
    assert!(requests < 100, "{requests} requests");
    assert_eq!(values.into_iter().max(), Some(40));
}

#[tokio::test]
async fn an_update_waits_for_its_turn_until_its_deadline_and_not_for_another_node() {
    let site = Site::new().await;
    let node = site.client().await.typed::<u32>("/n").unwrap();
    let child = node.child("child").unwrap();
    node.create(&0).unwrap().await.unwrap();
    child.create(&0).unwrap().await.unwrap();
    // This update gets the turn, and keeps it because it is not polled again.
    let mut stalled = Box::pin(node.update(|n| *n += 100));
    assert!(futures::poll!(&mut stalled).is_pending());

    let hasty = node.clone().operation_timeout(Duration::from_millis(20));
    not_sent(hasty.update(|n| *n += 10).await, ErrorKind::Timeout);
    assert_eq!(child.update(|n| *n += 1).await.unwrap(), 1);
    drop(stalled);
    assert_eq!(node.update(|n| *n += 1).await.unwrap(), 1);
}

#[tokio::test]
async fn an_update_keeps_the_fields_that_its_type_lacks() {
    let site = Site::new().await;
    let zk = site.client().await;
    let json = r#"{"eu":{"burst":[9],"rate":1},"us":{"rate":2,"burst":[3]}}"#;
    zk.create("/limits").data(json).compressed().await.unwrap();
    let node = zk.typed::<BTreeMap<String, Limits>>("/limits").unwrap().compressed();
    let change = |regions: &mut BTreeMap<String, Limits>| {
        regions.remove("us");
        regions.get_mut("eu").unwrap().rate += 1;
    };
    node.update(change).await.unwrap();
    let stored = zk.get("/limits").decompressed().await.unwrap().data;
    assert_eq!(stored, r#"{"eu":{"burst":[9],"rate":2}}"#);
}

#[tokio::test]
async fn a_template_makes_paths_of_values_and_values_of_paths() {
    let site = Site::new().await;
    let zk = site.client().await;
    for (base, prefix) in [("/tenants", "/tenants"), ("/", "")] {
        let base = zk.typed::<u32>(base).unwrap().compressed();
        let quotas = base.template("/{tenant}/quotas/{}/").unwrap();
        let node = quotas.at([7, 8]).unwrap();
        node.create(&1).unwrap().with_parents().await.unwrap();
        assert_eq!(zk.get(format!("{prefix}/7/quotas/8")).decompressed().await.unwrap().data, "1");
        assert_eq!(quotas.values_in(node.path()), Some(vec!["7", "8"]));
        for other in ["/7/quotas", "/7/limits/8", "/7/quotas/8/9"] {
            assert_eq!(quotas.values_in(&path(&format!("{prefix}{other}"))), None);
        }
        for value in ["", "..", "a/b"] {
            not_sent(quotas.at([value, "disk"]), ErrorKind::InvalidPath);
        }
        not_sent(quotas.at(["a"]), ErrorKind::InvalidArgument);
        not_sent(quotas.at(["a", "b", "c"]), ErrorKind::InvalidArgument);
        not_sent(base.template("user-{id}"), ErrorKind::InvalidPath);
    }
}
