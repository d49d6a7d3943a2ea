//! Caches.

mod convergence;
mod faults;
mod following;
mod outages;
mod scale;

use std::collections::BTreeMap;

use curator_recipes::Curator;
use curator_recipes::cache::{CacheEvent, CacheEvents, Entry, Snapshot};
use curator_test::within;
use futures::{FutureExt, StreamExt};

/// Writes a node, making it and its parents if need be.
async fn put(zk: &Curator, path: &str, data: &str) {
    zk.create(path).data(data).with_parents().or_set().await.unwrap();
}

fn text(entry: &Entry) -> String {
    String::from_utf8(entry.value().to_vec()).unwrap()
}

fn paths<T>(snapshot: &Snapshot<T>) -> Vec<&str> {
    snapshot.iter().map(|entry| entry.path().as_str()).collect()
}

fn describe(event: CacheEvent) -> String {
    match event {
        CacheEvent::Created(new) => format!("+{}={}", new.path(), text(&new)),
        CacheEvent::Changed { old, new } => format!("{}={}>{}", new.path(), text(&old), text(&new)),
        CacheEvent::Deleted(old) => format!("-{}={}", old.path(), text(&old)),
        CacheEvent::Failed(error) => format!("!{} {:?}", error.path().unwrap(), error.kind()),
        CacheEvent::Status(status) => format!("{status:?}"),
        other => format!("{other:?}"),
    }
}

/// The events that are there to be read.
fn waiting<T>(events: &mut CacheEvents<T>) -> Vec<CacheEvent<T>> {
    std::iter::from_fn(|| events.next().now_or_never().flatten()).collect()
}

/// Waits for these events to come next. The events of one snapshot become ready together, so one
/// more poll shows that the last snapshot had no others.
async fn expect(events: &mut CacheEvents, expected: &[&str]) {
    let next = events.by_ref().take(expected.len()).map(describe).collect::<Vec<_>>();
    assert_eq!(within("the cache's events", next).await, expected);
    assert_eq!(Vec::from_iter(waiting(events).into_iter().map(describe)), [""; 0]);
}

/// A tree that is built from events alone, and checks that each makes sense where it comes.
#[derive(Default)]
struct Replay(BTreeMap<String, Entry>);

impl Replay {
    fn apply(&mut self, event: CacheEvent, root: &str) {
        let assert_held = |held: Option<Entry>, old: &Entry| {
            let held = held.unwrap();
            assert_eq!((held.stat().mzxid, held.value()), (old.stat().mzxid, old.value()));
        };
        match event {
            CacheEvent::Created(new) => {
                if *new.path() != root {
                    let parent = &self.0[new.path().parent().unwrap().as_str()];
                    assert!(parent.stat().czxid <= new.stat().czxid, "{new:?} is an orphan");
                }
                assert!(self.0.insert(new.path().to_string(), new).is_none());
            }
            CacheEvent::Changed { old, new } => {
                assert!(old.stat().mzxid < new.stat().mzxid);
                assert_held(self.0.insert(new.path().to_string(), new), &old);
            }
            CacheEvent::Deleted(old) => {
                let below = format!("{}/", old.path());
                let next = self.0.range(below.clone()..).next();
                assert!(
                    next.is_none_or(|(path, _)| !path.starts_with(&below)),
                    "{old:?} has children"
                );
                assert_held(self.0.remove(old.path().as_str()), &old);
            }
            CacheEvent::Failed(error) => panic!("{error}"),
            _ => {}
        }
    }

    fn assert_shows(&self, snapshot: &Snapshot) {
        let state = |entry: &Entry| (entry.path().clone(), entry.stat().mzxid, text(entry));
        let replayed: Vec<_> = self.0.values().map(state).collect();
        assert_eq!(replayed, Vec::from_iter(snapshot.iter().map(state)));
    }
}
