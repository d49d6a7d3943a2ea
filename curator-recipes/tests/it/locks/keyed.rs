//! Locks for any key.

use curator_recipes::ErrorKind;
use curator_recipes::locks::{KeyedLocks, Mutex, unescape_key};
use futures::future::join_all;
use futures::{StreamExt, stream};

use super::*;

#[tokio::test]
async fn any_key_has_a_lock_of_its_own_and_leaves_nothing() {
    let site = Site::new().await;
    let (zk, other) = (site.client().await, site.client().await);
    other.create("/keys").await.unwrap();
    let [ours, theirs] = [&zk, &other].map(|zk| KeyedLocks::new(zk, "/keys").unwrap());
    let long = "/".repeat(1000);
    let texts = ["acme", "acme/eu", "acme%2Feu", "𠮷田", "ab//c==", "", ".", "..", " ", &long];
    let mut keys: Vec<_> = texts.iter().map(|key| key.as_bytes().to_vec()).collect();
    keys.push(vec![0, 0xff, b'\n']);
    let mut guards = Vec::new();
    for key in &keys {
        guards.push(ours.try_lock(key).await.unwrap().expect("no other key is in the way"));
        assert!(theirs.try_lock(key).await.unwrap().is_none(), "{key:?}");
    }
    let names = other.children("/keys").await.unwrap().names;
    let mut found: Vec<_> = names.iter().map(|name| unescape_key(name).unwrap()).collect();
    found.sort();
    keys.sort();
    assert_eq!(found, keys);
    assert!(Mutex::new(&other, "/keys/acme").unwrap().try_lock().await.unwrap().is_none());
    assert_eq!(theirs.lock_until("", BRIEFLY).await.unwrap_err().kind(), ErrorKind::Timeout);

    let refused = ours.lock(vec![b'k'; 2 << 20]).await.unwrap_err();
    assert!(matches!(refused.kind(), ErrorKind::TooLarge { .. }), "{:?}", refused.kind());
    drop(guards);
    let is_empty = async || other.children("/keys").await.unwrap().names.is_empty();
    eventually("every path has gone", is_empty).await;
}

#[tokio::test]
async fn keys_can_be_read_locked_and_taken_together_in_any_order() {
    let site = Site::new().await;
    let locks = KeyedLocks::new(&site.client().await, "/keys").unwrap().data("me");
    let reading = locks.rw_lock("a/b").read().await.unwrap();
    assert!(locks.rw_lock("a/b").try_read().await.unwrap().is_some());
    assert!(locks.all(["c", "a/b"]).try_lock().await.unwrap().is_none());
    drop(reading);
    let turns = async |keys: [&str; 2]| {
        for _ in 0..10 {
            let both = locks.all(keys).lock().await.unwrap();
            assert!(both.fencing_token(locks.path("a/b")).is_some());
            assert_eq!(locks.mutex("c").participants().await.unwrap()[0].id(), "me");
        }
    };
    within("neither deadlocks", join_all([["a/b", "c"], ["c", "a/b"]].map(turns))).await;
}

#[tokio::test]
async fn ten_thousand_fresh_keys_leave_nothing() {
    let site = Site::new().await;
    let zk = site.client().await;
    zk.create("/keys").await.unwrap();
    let locks = KeyedLocks::new(&zk, "/keys").unwrap();
    let turn = async |key| locks.lock(format!("k/{key}")).await.unwrap().release().await.unwrap();
    stream::iter(0..10_000).for_each_concurrent(200, turn).await;
    let is_empty = async || zk.exists("/keys").await.unwrap().unwrap().num_children == 0;
    eventually("every path has gone", is_empty).await;
}
