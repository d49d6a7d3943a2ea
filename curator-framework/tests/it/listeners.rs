//! Streams, watches and callbacks.

use tokio::sync::mpsc;

use crate::support::*;

on_both_drivers!(
    states_tell_of_an_expiry,
    each_read_can_set_a_watch,
    a_watch_fails_with_its_session,
    events_show_calls_and_watches_within_the_view,
    a_slow_listener_is_told_that_it_lagged,
    callbacks_get_what_the_streams_do,
    a_watcher_says_when_it_may_have_missed_changes,
    all_watches_on_a_path_can_be_removed,
);

async fn next<T>(stream: &mut (impl futures::Stream<Item = T> + Unpin)) -> T {
    within("the next item", stream.next()).await.unwrap()
}

fn seen(event: WatchEvent) -> (EventKind, ZPath) {
    (event.kind, event.path)
}

async fn states_tell_of_an_expiry(site: Site) {
    use ConnectionState::{Connected, Lost, Reconnected, Suspended};
    let zk = site.client().await;
    let mut states = zk.connection_states();
    let damped = zk.damped_connection_states(retry::NTimes::once(10 * PATIENCE));
    site.expire().await;
    for state in [Connected, Suspended, Lost, Reconnected(Continuity::NewSession)] {
        assert_eq!(next(&mut states).await, Ok(state));
    }
    zk.close().await;
    assert_eq!((states.next().await, zk.connection_state()), (None, None));
    assert_eq!(damped.collect::<Vec<_>>().await, [Connected, Suspended, Lost]);
}

async fn each_read_can_set_a_watch(site: Site) {
    let zk = site.client().await;
    refused(zk.get("/a").watched().await, ErrorKind::NoNode);
    let (absent, created) = zk.exists("/a").watched().await.unwrap();
    assert_eq!(absent, None);
    zk.create("/a").await.unwrap();
    let (_, changed) = zk.get("/a").watched().await.unwrap();
    let (_, listed) = zk.children("/a").watched().await.unwrap();
    zk.set("/a", "").await.unwrap();
    let (_, deleted) = zk.get("/a").watched().await.unwrap();
    zk.create("/a/b").await.unwrap();
    zk.delete("/a").recursive().await.unwrap();
    use EventKind::{ChildrenChanged, Created, DataChanged, Deleted};
    for (watch, kind) in
        [(created, Created), (changed, DataChanged), (listed, ChildrenChanged), (deleted, Deleted)]
    {
        assert_eq!(seen(within("the watch fires", watch).await.unwrap()), (kind, path("/a")));
    }
}

async fn a_watch_fails_with_its_session(site: Site) {
    let zk = site.client().await;
    let (_, watch) = zk.exists("/a").watched().await.unwrap();
    site.expire().await;
    assert_eq!(watch.await.unwrap_err().kind(), ErrorKind::SessionLost);
    let (_, watch) = zk.exists("/a").watched().await.unwrap();
    zk.close().await;
    assert_eq!(watch.await.unwrap_err().kind(), ErrorKind::Closed);
}

async fn events_show_calls_and_watches_within_the_view(site: Site) {
    let zk = site.client().await;
    let inner = zk.with_namespace(format!("{}/in", site.namespace)).unwrap();
    let mut events = inner.events();
    zk.create("/outside").await.unwrap();
    refused(zk.get("/in/a").await, ErrorKind::NoNode);
    let (_, watch) = inner.exists("/a").watched().await.unwrap();
    let failure = Some((ErrorKind::NoNode, Outcome::Refused));
    for (operation, failure) in [("get", failure), ("exists", None)] {
        assert_eq!(
            next(&mut events).await,
            Ok(Event::Operation { operation, path: path("/a"), failure })
        );
    }
    site.rival().await.create("/in/a").with_parents().await.unwrap();
    assert_eq!(next(&mut events).await, Ok(Event::Watch(watch.await.unwrap())));
    zk.close().await;
    assert_eq!(events.next().await, None);
}

async fn a_slow_listener_is_told_that_it_lagged(site: Site) {
    let zk = site.client().await;
    let (mut slow, mut quick) = (zk.events(), zk.events());
    for _ in 0..1030 {
        not_sent(zk.set("/a", "").version(-1).await, ErrorKind::InvalidArgument);
        next(&mut quick).await.unwrap();
    }
    assert_eq!(next(&mut slow).await, Err(Lagged { missed: 6 }));
    next(&mut slow).await.unwrap();
}

async fn callbacks_get_what_the_streams_do(site: Site) {
    let zk = site.client().await;
    let (sender, mut calls) = mpsc::unbounded_channel();
    let tell = || {
        let sender = sender.clone();
        move |text: String| sender.send(text).unwrap()
    };
    let mut heard = async || within("a callback is called", calls.recv()).await;

    let on_state = tell();
    zk.on_connection_state(move |state| on_state(format!("{state:?}"))).detach();
    assert_eq!(heard().await.unwrap(), "Ok(Connected)");

    let on_event = tell();
    let events = zk.on_event(move |event| match event {
        Ok(Event::Operation { operation: "exists", .. }) => on_event("exists".into()),
        _ => std::panic::resume_unwind(Box::new("a faulty callback")),
    });
    zk.sync("/").await.unwrap();
    zk.exists("/").await.unwrap();
    assert_eq!(heard().await.unwrap(), "exists");
    drop(events);
    zk.exists("/").await.unwrap();

    let on_error = tell();
    let _errors = zk.on_background_error(move |error| on_error(error.unwrap().to_string()));
    drop(zk.delete("/a").guaranteed().send());
    assert_eq!(heard().await.unwrap(), "/a: no such node");

    let on_done = tell();
    let _done = zk.create("/a").send().on_done(move |made| on_done(made.unwrap().path.to_string()));
    assert_eq!(heard().await.unwrap(), "/a");
    drop(sender);
    zk.close().await;
    assert_eq!(heard().await, None);
}

async fn a_watcher_says_when_it_may_have_missed_changes(site: Site) {
    let zk = site.client().await;
    let Some(mut node) = site.if_supported(zk.watcher("/a").await) else { return };
    let mut tree = zk.watcher("/b").recursive().await.unwrap();
    let mut pinned = zk.pinned().watcher("/c").await.unwrap();
    let event = async |watcher: &mut Watcher| match next(watcher).await {
        Notice::Event(event) => seen(event),
        missed => panic!("{missed:?}"),
    };
    for gap in [Gap::Rearmed, Gap::NewSession] {
        match gap {
            Gap::Rearmed => site.proxy.cut(),
            _ => site.expire().await,
        }
        assert_eq!(next(&mut node).await, Notice::Missed(gap));
        assert_eq!(next(&mut tree).await, Notice::Missed(gap));
        for top in ["/a", "/b"] {
            zk.create(format!("{top}/x")).with_parents().await.unwrap();
            zk.delete(top).recursive().await.unwrap();
        }
        use EventKind::{ChildrenChanged, Created, Deleted};
        for kind in [Created, ChildrenChanged, ChildrenChanged, Deleted] {
            assert_eq!(event(&mut node).await, (kind, path("/a")));
        }
        for (kind, at) in [(Created, "/b"), (Created, "/b/x"), (Deleted, "/b/x"), (Deleted, "/b")] {
            assert_eq!(event(&mut tree).await, (kind, path(at)));
        }
    }
    assert_eq!((&mut pinned).collect::<Vec<_>>().await, [Notice::Missed(Gap::Rearmed)]);

    drop(tree);
    not_watched(&zk, "/b").await;
    zk.close().await;
    assert_eq!(node.next().await, None);
}

async fn not_watched(zk: &Curator, at: &str) {
    refused(zk.session().check_watches(&path(at)).await, ErrorKind::NoWatch);
}

async fn all_watches_on_a_path_can_be_removed(site: Site) {
    let zk = site.client().await;
    let Some(()) = site.if_supported(zk.remove_watches("/").await) else { return };
    let (_, watch) = zk.children("/").watched().await.unwrap();
    let mut watcher = zk.watcher("/").await.unwrap();
    zk.remove_watches("/").await.unwrap();
    assert_eq!(watch.await.unwrap_err().kind(), ErrorKind::NoWatch);
    assert_eq!(watcher.next().await, None);
    not_watched(&zk, "/").await;
}
