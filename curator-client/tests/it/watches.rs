//! Watches: what they see, across reconnects too, and that none is left behind.

use std::time::Duration;

use curator_client::EventKind::{ChildrenChanged, Created, DataChanged, Deleted};
use curator_client::retry::Forever;
use curator_client::{
    Acl, Deadline, Error, ErrorKind, EventKind, Gap, Identity, Notice, Outcome, Permissions,
    Session, Version, WatchEvent, WatchMode, ZPath,
};
use curator_test::{Framing, Match, Op, Proxy, ZooKeeper, within};
use futures::future::{join_all, try_join_all};
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};

use crate::support::{Rig, connect, failure, path, persistent};

/// What a stream has ready.
fn ready<T>(stream: &mut (impl Stream<Item = T> + Unpin)) -> Vec<T> {
    std::iter::from_fn(|| stream.next().now_or_never().flatten()).collect()
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Data,
    Children,
    Lasting(WatchMode),
}

impl Kind {
    const ALL: [Self; 4] = [
        Self::Data,
        Self::Children,
        Self::Lasting(WatchMode::Node),
        Self::Lasting(WatchMode::Recursive),
    ];

    async fn set(self, session: &Session, at: &ZPath) -> BoxStream<'static, WatchEvent> {
        let one_shot = match self {
            Self::Data => session.get_watched(at).await.unwrap().1,
            Self::Children => session.children_watched(at).await.unwrap().1,
            Self::Lasting(mode) => {
                let notices = session.add_watch(at, mode).await.unwrap();
                let event = async |notice| match notice {
                    Notice::Event(event) => Some(event),
                    Notice::Missed(_) => None,
                };
                return notices.filter_map(event).boxed();
            }
        };
        one_shot.into_stream().map(Result::unwrap).boxed()
    }

    /// What it sees when a child is created, the node set, and the child and the node deleted.
    fn expects(self) -> &'static [(EventKind, &'static str)] {
        match self {
            Self::Data => &[(DataChanged, "/")],
            Self::Children => &[(ChildrenChanged, "/")],
            Self::Lasting(WatchMode::Node) => &[
                (ChildrenChanged, "/"),
                (DataChanged, "/"),
                (ChildrenChanged, "/"),
                (Deleted, "/"),
            ],
            Self::Lasting(WatchMode::Recursive) => {
                &[(Created, "/c"), (DataChanged, "/"), (Deleted, "/c"), (Deleted, "/")]
            }
        }
    }
}

/// Sets every sequence of three watches on a path of its own, and drops each of them or none.
async fn check_watches_on_one_path(zk: &ZooKeeper) {
    let rig = Rig::on(zk, |builder| builder).await;
    for reconnects in [false, true] {
        let cases = join_all((0..256).map(async |case: usize| {
            let at = path(&format!("/{case}"));
            rig.session.create(persistent(&at)).await.unwrap();
            let (session, mut watches) = (rig.session.with_namespace(&at), Vec::new());
            let kinds = [0, 2, 4].map(|shift| Kind::ALL[case >> shift & 3]);
            for kind in kinds {
                watches.push(Some(kind.set(&session, &ZPath::root()).await));
            }
            watches.get_mut(case >> 6).map(Option::take);
            (session, kinds, watches)
        }))
        .await;
        if reconnects {
            rig.during_outage(async {}).await;
        }
        join_all(cases.into_iter().map(async |(session, kinds, watches)| {
            let root = ZPath::root();
            session.create(persistent("/c")).await.unwrap();
            session.set(&root, "", Version::Any).await.unwrap();
            session.delete(&path("/c"), Version::Any).await.unwrap();
            session.delete(&root, Version::Any).await.unwrap();
            for (kind, watch) in kinds.iter().zip(watches) {
                let Some(events) = watch.map(|mut watch| ready(&mut watch)) else { continue };
                let seen: Vec<_> = events.iter().map(|e| (e.kind, e.path.as_str())).collect();
                assert_eq!(seen, kind.expects(), "{kind:?} of {kinds:?}, reconnect: {reconnects}");
            }
            assert_eq!(failure(session.check_watches(&root)).await.kind(), ErrorKind::NoWatch);
        }))
        .await;
    }
    assert_eq!(rig.proxy.accepted(), 2);
}

#[tokio::test]
async fn watches_on_one_path_do_not_disturb_each_other() {
    check_watches_on_one_path(ZooKeeper::shared().await).await;
}

/// ZOOKEEPER-4466.
#[tokio::test]
async fn watches_on_one_path_do_not_disturb_each_other_on_a_server_that_mixes_them_up() {
    check_watches_on_one_path(&ZooKeeper::builder().version("3.8.6").start().await).await;
}

#[tokio::test]
async fn one_shot_watches_fire_for_changes_during_an_outage_and_after_it() {
    let rig = Rig::new().await;
    let Rig { session, other, .. } = &rig;
    let mut watches = Vec::new();
    for at in ["/during", "/after"].map(path) {
        let session = session.with_namespace(&at);
        for name in ["/", "/set", "/deleted"] {
            session.create(persistent(name)).await.unwrap();
        }
        watches.push([
            session.exists_watched(&path("/new")).await.unwrap().1,
            session.exists_watched(&path("/set")).await.unwrap().1,
            session.get_watched(&path("/deleted")).await.unwrap().1,
            session.children_watched(&ZPath::root()).await.unwrap().1,
        ]);
    }
    let change = async |at| {
        let other = other.with_namespace(&rig.chroot.join(&path(at)));
        other.create(persistent("/new")).await.unwrap();
        other.set(&path("/set"), "", Version::Any).await.unwrap();
        other.delete(&path("/deleted"), Version::Any).await.unwrap();
    };
    rig.during_outage(change("/during")).await;
    session.barrier().await.unwrap();
    assert!(watches[1].iter_mut().all(|watch| watch.now_or_never().is_none()));
    change("/after").await;
    for watches in watches {
        let events = within("they fire", try_join_all(watches)).await.unwrap();
        let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
        assert_eq!(kinds, [Created, DataChanged, Deleted, ChildrenChanged]);
    }
}

#[tokio::test]
async fn a_persistent_watch_survives_a_reconnect_and_says_what_it_may_have_missed() {
    let rig = Rig::new().await;
    let mut watch = rig.session.add_watch(&ZPath::root(), WatchMode::Recursive).await.unwrap();
    rig.during_outage(rig.other.create(persistent("/missed"))).await.unwrap();
    rig.session.create(persistent("/missed/seen")).await.unwrap();
    let [Notice::Missed(Gap::Rearmed), Notice::Event(event)] = &ready(&mut watch)[..] else {
        panic!("a gap and an event were expected");
    };
    assert_eq!((event.kind, event.path.as_str()), (Created, "/missed/seen"));
}

#[tokio::test]
async fn a_hundred_thousand_watches_are_restored_in_batches_even_if_that_is_interrupted() {
    let zk = ZooKeeper::builder().start().await;
    // The watches are set through a proxy that does not look at frames, which is much quicker.
    let (quick, proxy) = (Proxy::start(zk.server(0).address(), Framing::Raw), zk.proxy());
    proxy.refuse();
    let client = connect(format!("{},{}", quick.address(), proxy.address())).await;
    let other_client = connect(zk.connect_string()).await;
    let (session, other) = (client.session(), other_client.session());
    // Each path has 51 bytes. Only a watch on a node that exists depends on the zxid in the
    // request, and a thousand of those are sure to reach into the later batches.
    let paths: Vec<_> = (0..100_000).map(|index| path(&format!("/{index:050}"))).collect();
    let present = &paths[..1000];
    try_join_all(present.iter().map(|at| session.create(persistent(at)))).await.unwrap();
    let replies: Vec<_> = paths.iter().map(|at| session.exists_watched(at)).collect();
    let mut watches = Vec::new();
    for reply in replies {
        watches.push(reply.await.unwrap().1);
    }

    let interruption = proxy.on(Match::reply(Op::SetWatches)).skip(2).cut();
    let changes = present.iter().map(|at| other.set(at, "", Version::Any));
    quick.sever();
    try_join_all(changes).await.unwrap();
    proxy.accept();
    interruption.fired().await;
    within("the changed ones fire", try_join_all(watches.drain(..1000))).await.unwrap();
    session.retry().run(|session| session.barrier()).await.unwrap();
    assert_eq!(zk.server(0).metric("zk_watch_count").await, 99_000);
    assert_eq!(proxy.count(Match::requests().when(|frame| frame.body.len() > 66_000)), 0);
    other.create(persistent(&paths[99_999])).await.unwrap();
    within("the last one fires", watches.pop().unwrap()).await.unwrap();
}

#[tokio::test]
async fn waits_that_time_out_leave_no_watch_here_or_on_the_server() {
    let rig = Rig::new().await;
    let Rig { session, zk, chroot, proxy, .. } = &rig;
    join_all((0..500).map(async |index| {
        let (_, watch) = session.exists_watched(&path(&format!("/{}", index % 50))).await.unwrap();
        assert!(Deadline::after(Duration::from_millis(1)).run(watch).await.is_none());
    }))
    .await;

    let held = proxy.on(Match::reply(Op::AddWatch)).hold();
    let cancelled = session.add_watch(&path("/a"), WatchMode::Recursive);
    held.fired().await;
    drop(cancelled);
    held.release();
    // The removal is sent when the reply arrives, so it may be behind the first of these.
    session.barrier().await.unwrap();
    session.barrier().await.unwrap();
    assert_eq!(zk.watches_under(chroot).await, []);

    let dropped_offline = session.exists_watched(&path("/b")).await.unwrap();
    rig.during_outage(async { drop(dropped_offline) }).await;
    session.barrier().await.unwrap();
    assert_eq!((proxy.accepted(), proxy.count(Match::request(Op::SetWatches))), (2, 0));
}

#[tokio::test]
async fn a_watch_set_while_another_is_dropped_stays() {
    let Rig { session, .. } = &Rig::new().await;
    let at = path("/a");
    let old = session.exists_watched(&at).await.unwrap();
    let new = session.exists_watched(&at);
    drop(old);
    let (_, new) = new.await.unwrap();
    session.create(persistent(&at)).await.unwrap();
    assert_eq!(new.now_or_never().unwrap().unwrap().kind, Created);
}

#[tokio::test]
async fn removing_all_watches_of_a_path_ends_the_earlier_ones_only() {
    let Rig { session, .. } = &Rig::new().await;
    let root = ZPath::root();
    let (_, one_shot) = session.children_watched(&root).await.unwrap();
    let mut lasting = session.add_watch(&root, WatchMode::Node).await.unwrap();
    session.check_watches(&root).await.unwrap();
    let (removal, later) = (session.remove_watches(&root), session.get_watched(&root));
    removal.await.unwrap();
    assert_eq!(failure(one_shot).await.kind(), ErrorKind::NoWatch);
    assert_eq!(lasting.next().await, None);
    session.set(&root, "", Version::Any).await.unwrap();
    assert_eq!(within("it fires", later.await.unwrap().1).await.unwrap().kind, DataChanged);
}

#[tokio::test]
async fn removal_also_ends_a_watch_that_the_server_spent_on_a_hidden_change() {
    let Rig { session, zk, .. } = &Rig::new().await;
    let root = ZPath::root();
    let (_, watch) = session.get_watched(&root).await.unwrap();
    let write_only = vec![Acl::new(Permissions::WRITE, Identity::ANYONE)];
    session.set_acl(&root, write_only, Version::Any).await.unwrap();
    session.set(&root, "", Version::Any).await.unwrap();
    if !zk.hides_unreadable_nodes().await {
        return assert_eq!(watch.await.unwrap().path, root);
    }
    assert_eq!(failure(session.remove_watches(&root)).await.kind(), ErrorKind::NoWatch);
    assert_eq!(failure(watch).await.kind(), ErrorKind::NoWatch);
}

/// CURATOR-495.
#[tokio::test]
async fn stuck_users_hold_up_neither_events_nor_reconnects_and_learn_that_they_lagged() {
    let rig = Rig::new().await;
    let Rig { session, client, .. } = &rig;
    let busy = |_| async { Err::<(), _>(Error::new(ErrorKind::Overloaded, Outcome::NotSent)) };
    let stuck = tokio::spawn(client.retry().policy(Forever { pause: Duration::MAX }).run(busy));
    rig.during_outage(async {}).await;

    let at = path(&format!("/{}", "n".repeat(16 << 10)));
    session.create(persistent(&at)).await.unwrap();
    let mut slow_listener = client.watch_events();
    let mut slow_watch = session.add_watch(&at, WatchMode::Node).await.unwrap();
    let mut prompt = session.add_watch(&at, WatchMode::Node).await.unwrap();
    for _ in 0..11 {
        try_join_all((0..100).map(|_| session.set(&at, "", Version::Any))).await.unwrap();
        assert_eq!(ready(&mut prompt).len(), 100);
    }
    assert_eq!(slow_watch.next().await, Some(Notice::Missed(Gap::Lagged)));
    assert_eq!(slow_listener.next().await.unwrap().unwrap_err().missed, 1100 - 1024);
    assert_eq!(ready(&mut slow_listener).len(), 1024);
    assert!(!stuck.is_finished());
}
