//! Every operation, on a real server.

use std::time::Duration;

use curator_client::{
    Acl, Auth, CreateMode, ErrorKind, Identity, NewNode, Op, OpResult, Outcome, Permissions,
    ReadOp, ReadResult, Version, ZPath,
};
use curator_test::{ZooKeeper, eventually};

use crate::support::{Rig, builder, ephemeral, failure, path, persistent, verdict};

#[tokio::test]
async fn a_node_is_created_read_set_and_deleted() {
    let Rig { session, client, .. } = &Rig::new().await;
    let at = path("/é 中");
    let mut node = persistent(&at);
    node.data = "one".into();
    let created = session.create(node).await.unwrap();
    assert_eq!((&created.path, created.stat.data_length), (&at, 3));
    assert!(client.last_zxid() >= created.stat.czxid);
    assert_eq!(session.exists(&at).await.unwrap(), Some(created.stat));

    let stat = session.set(&at, vec![7; 100_000], Version::Exactly(0)).await.unwrap();
    assert!(stat.version == 1 && stat.mzxid > stat.czxid && stat.mtime >= stat.ctime);
    session.sync(&at).await.unwrap();
    session.barrier().await.unwrap();
    let node = session.get(&at).await.unwrap();
    assert_eq!((node.data, node.stat), (vec![7; 100_000].into(), stat));

    session.create(persistent("/é 中/below")).await.unwrap();
    let children = session.children(&at).await.unwrap();
    assert_eq!(children.names, ["below"]);
    assert_eq!((children.stat.num_children, children.stat.cversion), (1, 1));
    assert_eq!(session.count_descendants(&ZPath::root()).await.unwrap(), 2);

    session.delete(&path("/é 中/below"), Version::Any).await.unwrap();
    session.delete(&at, Version::Exactly(1)).await.unwrap();
    assert_eq!(session.exists(&at).await.unwrap(), None);
}

#[tokio::test]
async fn refusals_name_their_kind_and_path() {
    let Rig { session, .. } = &Rig::new().await;
    session.create(persistent("/a")).await.unwrap();
    session.create(ephemeral("/a/e")).await.unwrap();
    let mut without_acl = persistent("/b");
    without_acl.acl.clear();
    let refusals = [
        (failure(session.get(&path("/b"))).await, ErrorKind::NoNode, "/b"),
        (failure(session.create(persistent("/a"))).await, ErrorKind::NodeExists, "/a"),
        (failure(session.set(&path("/a"), "", 5.into())).await, ErrorKind::BadVersion, "/a"),
        (failure(session.delete(&path("/a"), Version::Any)).await, ErrorKind::NotEmpty, "/a"),
        (failure(session.create(without_acl)).await, ErrorKind::InvalidAcl, "/b"),
        (failure(session.check_watches(&path("/a"))).await, ErrorKind::NoWatch, "/a"),
        (
            failure(session.create(persistent("/a/e/f"))).await,
            ErrorKind::NoChildrenForEphemerals,
            "/a/e/f",
        ),
    ];
    for (error, kind, at) in refusals {
        assert_eq!((verdict(&error), error.path()), ((kind, Outcome::Refused), Some(&path(at))));
    }
    let wrapped = failure(session.delete(&path("/a/e"), Version::Exactly(-1))).await;
    assert_eq!(verdict(&wrapped), (ErrorKind::InvalidArgument, Outcome::NotSent));
}

#[tokio::test]
async fn sequential_and_ephemeral_nodes_are_numbered_and_owned() {
    let Rig { session, .. } = &Rig::new().await;
    let create = |path, mode| session.create(NewNode::new(path, mode).unwrap());
    let named = create("/n-", CreateMode::PersistentSequential).await.unwrap();
    assert_eq!((named.path.as_str(), named.stat.ephemeral_owner), ("/n-0000000000", None));
    let bare = create("/", CreateMode::EphemeralSequential).await.unwrap();
    assert_eq!((bare.path.as_str(), bare.stat.ephemeral_owner), ("/0000000001", session.id()));
    session.create(ephemeral("/e")).await.unwrap();
    assert_eq!(session.ephemerals(&path("/0")).await.unwrap(), [bare.path]);
    assert_eq!(session.ephemerals(&ZPath::root()).await.unwrap().len(), 2);
    assert_eq!(session.timeout(), Some(Duration::from_secs(60)));
}

#[tokio::test]
async fn containers_and_nodes_with_a_ttl_are_reaped() {
    let Rig { session, .. } = &Rig::new().await;
    let (short, long) = (Duration::from_millis(1), Duration::from_secs(3600));
    for (name, mode) in [
        ("/container", CreateMode::Container),
        ("/short", CreateMode::PersistentWithTtl(short)),
        ("/short-", CreateMode::PersistentSequentialWithTtl(short)),
        ("/long", CreateMode::PersistentWithTtl(long)),
    ] {
        let created = session.create(NewNode::new(name, mode).unwrap()).await.unwrap();
        assert_eq!(created.stat.ephemeral_owner, None);
    }
    session.create(persistent("/container/child")).await.unwrap();
    session.delete(&path("/container/child"), Version::Any).await.unwrap();
    let only_long = async || session.children(&ZPath::root()).await.unwrap().names == ["long"];
    eventually("the others are reaped", only_long).await;
}

#[tokio::test]
async fn a_multi_is_all_or_nothing() {
    let Rig { session, .. } = &Rig::new().await;
    let ttl = CreateMode::PersistentWithTtl(Duration::from_secs(3600));
    let ops = vec![
        Op::Create(NewNode::new("/a", CreateMode::Container).unwrap()),
        Op::Create(NewNode::new("/a/ttl", ttl).unwrap()),
        Op::Create(persistent("/b")),
        Op::Check(path("/a"), 0.into()),
        Op::Delete(path("/b"), 0.into()),
        Op::Set(path("/a"), "x".into(), 0.into()),
    ];
    let results = session.multi(ops).await.unwrap();
    let stat = session.get(&path("/a")).await.unwrap().stat;
    let created = ["/a", "/a/ttl", "/b"].map(|name| OpResult::Created(path(name)));
    assert_eq!(results[..3], created);
    assert_eq!(results[3..], [OpResult::Checked, OpResult::Deleted, OpResult::Set(stat)]);

    let (create, stale) = (Op::Create(persistent("/c")), Op::Check(path("/a"), 0.into()));
    let error = failure(session.multi(vec![create.clone(), stale, create])).await;
    assert_eq!(verdict(&error), (ErrorKind::BadVersion, Outcome::Refused));
    assert_eq!((error.operation(), error.path()), (Some(1), Some(&path("/a"))));
    assert_eq!(session.exists(&path("/c")).await.unwrap(), None);
    assert_eq!(session.multi(Vec::new()).await.unwrap(), []);
}

#[tokio::test]
async fn each_read_of_a_multi_read_stands_alone() {
    let Rig { session, .. } = &Rig::new().await;
    session.create(persistent("/a")).await.unwrap();
    let reads = [ReadOp::Get(path("/a")), ReadOp::Get(path("/b")), ReadOp::Children(ZPath::root())];
    let [node, missing, children] = &session.multi_read(&reads).await.unwrap()[..] else {
        panic!("three reads have three results");
    };
    assert_eq!(node.clone().unwrap(), ReadResult::Node(session.get(&path("/a")).await.unwrap()));
    let missing = missing.clone().unwrap_err();
    assert_eq!((missing.kind(), missing.path()), (ErrorKind::NoNode, Some(&path("/b"))));
    assert_eq!(children.clone().unwrap(), ReadResult::Children(vec!["a".into()]));
    assert!(session.multi_read(&[]).await.unwrap().is_empty());
}

#[tokio::test]
async fn credentials_are_kept_across_connections_and_sessions() {
    let rig = Rig::with(|builder| builder.auth(Auth::digest("first", "one"))).await;
    rig.session.add_auth(Auth::digest("second", "two")).await.unwrap();
    let refused = failure(rig.session.add_auth(Auth::new("no-such-scheme", "x"))).await;
    assert_eq!(verdict(&refused), (ErrorKind::Authentication, Outcome::Refused));

    let at = path("/private");
    rig.session.create(persistent(&at)).await.unwrap();
    let acl = vec![Acl::new(Permissions::ALL, Identity::digest("second", "two"))];
    let stat = rig.session.set_acl(&at, acl.clone(), 0.into()).await.unwrap();
    assert_eq!(failure(rig.other.get(&at)).await.kind(), ErrorKind::NoAuth);

    let check = async || {
        let session = rig.client.session();
        assert_eq!(session.get_acl(&at).await.unwrap(), (acl.clone(), stat));
        match session.who_am_i().await {
            Ok(known) => assert!(known.contains(&Identity::new("digest", "first"))),
            Err(error) => assert!(
                !rig.zk.is_at_least([3, 7, 0]).await && error.to_string().contains("3.7"),
                "{error}"
            ),
        }
    };
    rig.during_outage(async {}).await;
    check().await;
    rig.expire().await;
    check().await;
}

#[tokio::test]
async fn chroots_and_namespaces_are_invisible_to_the_caller() {
    let Rig { session, client, chroot, zk, .. } = &Rig::new().await;
    session.create(persistent("/ns")).await.unwrap();
    session.create(ephemeral("/ns-sibling")).await.unwrap();
    let inner = client.with_namespace(&path("/ns")).session();
    let (_, watch) = inner.exists_watched(&path("/a")).await.unwrap();
    assert_eq!(inner.create(ephemeral("/a")).await.unwrap().path, "/a");
    assert_eq!(watch.await.unwrap().path, "/a");
    assert_eq!(inner.ephemerals(&ZPath::root()).await.unwrap(), ["/a"]);
    assert_eq!(zk.probe().await.children(&format!("{chroot}/ns")).await.unwrap(), ["a"]);
    assert!(inner.without_chroot().exists(&path("/zookeeper")).await.unwrap().is_some());
}

#[tokio::test]
async fn errors_name_a_chroot_that_does_not_exist() {
    let zk = ZooKeeper::shared().await;
    let chroot = zk.unique_path();
    let builder = builder(format!("{}{chroot}/", zk.connect_string()));
    let error = failure(builder.clone().connect()).await;
    assert_eq!((error.kind(), error.path()), (ErrorKind::ChrootMissing, Some(&path(&chroot))));

    let client = builder.start().unwrap();
    let error = failure(client.session().create(persistent("/a"))).await;
    assert!(error.to_string().contains(&chroot), "{error}");
}
