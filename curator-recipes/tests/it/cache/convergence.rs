//! Random writes under cuts and expiries.

use std::collections::BTreeMap;

use curator_recipes::cache::Cache;
use curator_recipes::{Curator, ErrorKind, Node};
use curator_test::{Match, Op, proptest_config};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{Replay, put, waiting};
use crate::support::Site;

#[derive(Clone, Debug)]
enum Step {
    Put(String),
    Delete(String),
    /// Deletes a subtree and makes its top again, with a child.
    Replace(String),
    Cut,
    /// The link stays down over the next writes.
    Sever,
    Expire,
    /// The cache's reads wait, so that the next writes overtake them.
    HoldRead(usize),
    LoseRead(usize),
    Heal,
    Check,
}

fn step() -> impl Strategy<Value = Step> {
    let path = || {
        vec(prop::sample::select(&["/a", "/a-", "/b"][..]), 0..4)
            .prop_map(|names| format!("/t{}", names.concat()))
    };
    prop_oneof![
        12 => path().prop_map(Step::Put),
        3 => path().prop_map(Step::Delete),
        3 => path().prop_map(Step::Replace),
        1 => Just(Step::Cut),
        1 => Just(Step::Sever),
        1 => Just(Step::Expire),
        3 => (0..3usize).prop_map(Step::HoldRead),
        1 => (0..4usize).prop_map(Step::LoseRead),
        3 => Just(Step::Heal),
        1 => Just(Step::Check),
    ]
}

/// The tree as plain reads show it.
async fn read_tree(zk: &Curator) -> BTreeMap<String, Node> {
    let (mut tree, mut unread) = (BTreeMap::new(), vec!["/t".to_owned()]);
    while let Some(path) = unread.pop() {
        match zk.get(&path).await {
            Err(error) => assert_eq!(error.kind(), ErrorKind::NoNode),
            Ok(node) => {
                let names = zk.children(&path).await.unwrap().names;
                unread.extend(names.iter().map(|name| format!("{path}/{name}")));
                tree.insert(path, node);
            }
        }
    }
    tree
}

async fn play(steps: Vec<Step>) {
    let site = Site::new().await;
    let ((zk, proxy), writer) = (site.proxied_client().await, site.client().await);
    let cache = Cache::tree(&zk, "/t").start().unwrap();
    let (mut events, mut replay, mut rules) = (cache.subscribe(), Replay::default(), Vec::new());
    let reads = |skipped| proxy.on(Match::request(Op::MultiRead)).skip(skipped);
    let delete = async |path: &str| writer.delete(path).recursive().quiet().await.unwrap();

    for (number, step) in steps.into_iter().chain([Step::Check]).enumerate() {
        let checks = matches!(step, Step::Check);
        match step {
            Step::Put(path) => put(&writer, &path, &number.to_string()).await,
            Step::Delete(path) => delete(&path).await,
            Step::Replace(path) => {
                delete(&path).await;
                put(&writer, &format!("{path}/a"), &number.to_string()).await;
            }
            Step::Cut => proxy.cut(),
            Step::Sever => proxy.sever(),
            Step::Expire => {
                proxy.sever();
                let session = proxy.session().unwrap();
                site.server.expire_session(session.id, &session.password).await;
                proxy.accept();
            }
            Step::HoldRead(skipped) => rules.push(reads(skipped).hold()),
            Step::LoseRead(skipped) => rules.push(reads(skipped).lose_reply()),
            Step::Heal | Step::Check => {
                rules.clear();
                proxy.heal();
            }
        }
        if checks {
            let now = cache.sync().await.unwrap();
            let cached = now.iter().map(|entry| {
                (
                    entry.path().to_string(),
                    Node { data: entry.value().clone(), stat: *entry.stat() },
                )
            });
            assert_eq!(BTreeMap::from_iter(cached), read_tree(&writer).await);
            waiting(&mut events).into_iter().for_each(|event| replay.apply(event, "/t"));
            replay.assert_shows(&now);
        }
    }
    tokio::join!(zk.close(), writer.close());
}

proptest! {
    #![proptest_config(proptest_config(24))]

    #[test]
    fn a_cache_converges_and_its_events_replay_to_the_same_tree(steps in vec(step(), 1..50)) {
        tokio::runtime::Runtime::new().unwrap().block_on(play(steps));
    }
}
