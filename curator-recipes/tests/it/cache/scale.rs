//! Large trees and bursts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use curator_recipes::Curator;
use curator_recipes::cache::{Cache, CacheEvent, Status};
use curator_test::{Match, Op, ZooKeeper};
use futures::future::try_join_all;

use super::{put, text, waiting};
use crate::support::Site;

async fn add_children(zk: &Curator, numbers: Range<usize>) {
    for batch in Vec::from_iter(numbers).chunks(2000) {
        let create = |all: curator_recipes::Transaction, n| all.create(format!("/t/{n}"), "x");
        batch.iter().fold(zk.transaction(), create).commit().await.unwrap();
    }
}

/// CURATOR-690. The nodes would slow down a server that other tests use.
#[tokio::test]
async fn more_than_65535_children_load_in_batches_and_are_in_sync_once() {
    const CHILDREN: usize = 66_000;
    let server = ZooKeeper::builder().start().await;
    let zk = Curator::builder(server.connect_string()).connect().await.unwrap();
    put(&zk, "/t", "").await;
    add_children(&zk, 0..CHILDREN).await;

    let received = async || server.server(0).metric("zk_packets_received").await;
    let before = received().await;
    let cache = Cache::children(&zk, "/t").start().unwrap();
    let mut events = cache.subscribe();
    assert_eq!(cache.ready().await.unwrap().len(), CHILDREN);
    assert!(received().await - before < (CHILDREN / 32 + 100) as i64);
    let events = waiting(&mut events);
    assert_eq!(events.len(), CHILDREN + 1);
    assert!(events[..CHILDREN].iter().all(|event| matches!(event, CacheEvent::Created(_))));
    assert!(matches!(events[CHILDREN], CacheEvent::Status(Status::InSync)));
}

/// The first read of children is answered before the changes, and the later reads after them.
#[tokio::test]
async fn a_bulk_load_equals_the_tree_although_it_changes_meanwhile() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    put(&writer, "/t", "").await;
    add_children(&writer, 0..600).await;
    let first_part = proxy.on(Match::reply(Op::MultiRead).path_contains("/t/0")).hold();
    let cache = Cache::tree(&zk, "/t").start().unwrap();
    first_part.fired().await;
    let (mut changes, mut expected) = (writer.transaction(), BTreeMap::new());
    expected.insert("/t".to_owned(), String::new());
    for number in 0..600 {
        let (path, child) = (format!("/t/{number}"), format!("/t/{number}/child"));
        let nodes;
        (changes, nodes) = match number % 5 {
            0 => (changes.delete(&path), vec![]),
            1 => (changes.set(&path, "set"), vec![(path, "set")]),
            2 => (changes.delete(&path).create(&path, "new"), vec![(path, "new")]),
            3 => (changes.create(&child, "new"), vec![(path, "x"), (child, "new")]),
            _ => (changes, vec![(path, "x")]),
        };
        expected.extend(nodes.into_iter().map(|(path, data)| (path, data.to_owned())));
    }
    changes.commit().await.unwrap();
    first_part.release();
    let loaded = cache.ready().await.unwrap();
    let found = loaded.iter().map(|entry| (entry.path().to_string(), text(entry)));
    assert_eq!(BTreeMap::from_iter(found), expected);
    assert_eq!(loaded.len(), expected.len());
}

#[tokio::test]
async fn a_burst_is_read_in_batches_and_leaves_are_not_listed() {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    put(&writer, "/t", "").await;
    let cache = Cache::tree(&zk, "/t").await.unwrap();
    proxy.clear_frames();
    add_children(&writer, 0..1000).await;
    assert_eq!(cache.sync().await.unwrap().len(), 1001);
    assert!(proxy.count(Match::request(Op::MultiRead)) < 60);

    proxy.clear_frames();
    cache.refresh().await.unwrap();
    let reads = proxy.frames().into_iter().filter(|frame| Match::requests().matches(frame));
    assert_eq!(reads.map(|frame| frame.paths.len()).sum::<usize>(), 1001 + 1);
}

#[tokio::test]
async fn a_deep_chain_takes_a_few_steps_for_each_node() {
    const DEPTH: usize = 400;
    let zk = Site::new().await.client().await;
    put(&zk, "/t", "").await;
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let cache = Cache::tree(&zk, "/t").filter(move |_| {
        count.fetch_add(1, Ordering::Relaxed);
        true
    });
    let cache = cache.await.unwrap();

    let chain = (1..=DEPTH).map(|depth| format!("/t{}", "/a".repeat(depth)));
    chain.fold(zk.transaction(), |all, path| all.create(path, "")).commit().await.unwrap();
    assert_eq!(cache.catch_up().await.unwrap().len(), DEPTH + 1);
    assert_eq!(cache.refresh().await.unwrap().len(), DEPTH + 1);
    zk.delete("/t").recursive().await.unwrap();
    assert!(cache.catch_up().await.unwrap().is_empty());
    assert!(asked.load(Ordering::Relaxed) < 20 * DEPTH, "{asked:?}");
}

#[tokio::test]
async fn a_value_does_not_keep_its_reply_in_memory() {
    const BYTES: usize = 40_000;
    let zk = Site::new().await.client().await;
    for n in 0..100 {
        put(&zk, &format!("/t/{n}"), &"x".repeat(BYTES)).await;
    }
    let keeping = Cache::children(&zk, "/t").decode_with(|_, node| Ok(Some(node.data)));
    for cache in [Cache::children(&zk, "/t"), keeping] {
        let cache = cache.await.unwrap();
        let values = Vec::from_iter(cache.snapshot().iter().map(|entry| entry.value().clone()));
        cache.close().await;
        drop(cache);
        for value in values {
            let mut memory = value.try_into_mut().expect("the value shares its memory");
            memory.clear();
            assert!(!memory.try_reclaim(2 * BYTES));
        }
    }
}

/// One reply with all the large nodes would not fit the heap, which is half of the stock one.
#[tokio::test]
async fn large_nodes_behind_small_ones_do_not_exhaust_the_servers_heap() {
    let server = ZooKeeper::builder().jvm_flag("-Xmx500m").start().await;
    let zk = Curator::builder(server.connect_string()).connect().await.unwrap();
    put(&zk, "/t", "").await;
    add_children(&zk, 0..2000).await;
    for n in 1..=150 {
        zk.create(format!("/t/large-{n}")).data(vec![0; 1_000_000]).await.unwrap();
        if n % 50 == 0 {
            // The server keeps copies of its last 500 writes, which would fill this small heap.
            try_join_all((0..500).map(|_| zk.set("/t", "").send())).await.unwrap();
        }
    }
    let cache = Cache::children(&zk, "/t").stats_only().await;
    assert!(!server.server(0).log().contains("OutOfMemoryError"));
    assert_eq!(cache.unwrap().snapshot().len(), 2150);
}
