//! The codec between ZooKeeper's own client and a real server.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use curator_client::driver::Request;
use curator_client::protocol::{Command, Hello, Incoming, Message, Welcome, write_event};
use curator_test::{Match, Op, PATIENCE, Process, ZooKeeper, java};
use parking_lot::Mutex;

use crate::codec::body;

/// What the server's half of the codec writes for the reply or event that a real server wrote.
fn rewritten(original: &[u8], asked: &HashMap<i32, Incoming>) -> Bytes {
    let incoming = asked.get(&i32::from_be_bytes(*original.first_chunk().unwrap()));
    let request = match incoming.map(|incoming| &incoming.command) {
        Some(Command::Request(request)) => request.clone(),
        _ => Request::CheckWatches { path: "/".parse().unwrap() },
    };
    // The client's half expects metadata where the plain opcodes get none.
    match Message::read([original, &[0; 68]].concat().into(), &request).unwrap() {
        Message::Event(event) => body(|out| write_event(&event.unwrap(), out)),
        Message::Reply { zxid, result, .. } => {
            body(|out| incoming.unwrap().write_reply(zxid, &result, out))
        }
    }
}

#[tokio::test]
async fn the_codec_reads_what_java_sends_and_writes_what_a_server_would() {
    let zk = ZooKeeper::shared().await;
    let (proxy, chroot) = (zk.proxy(), zk.unique_path());
    zk.probe().await.create(&chroot, b"").await.unwrap();
    let _cuts = proxy.on(Match::request(Op::Exists).path_contains("/cut")).always().cut();
    let _hellos = proxy.on(Match::request(Op::Connect)).always().rewrite(|hello| {
        *hello = body(|out| Hello::read(hello.clone().into()).unwrap().write(out)).into();
    });
    let _welcomes = proxy.on(Match::reply(Op::Connect)).always().rewrite(|welcome| {
        *welcome = body(|out| Welcome::read(welcome.clone().into()).unwrap().write(out)).into();
    });
    let asked = Arc::new(Mutex::new(HashMap::new()));
    let changed = Arc::new(Mutex::new(0));
    let _requests = proxy.on(Match::requests()).always().rewrite({
        let asked = asked.clone();
        move |request| {
            let incoming = Incoming::read(request.clone().into()).unwrap();
            assert!(!matches!(incoming.command, Command::Unknown(_)));
            asked.lock().insert(incoming.xid, incoming);
        }
    });
    let _replies = proxy.on(Match::replies()).always().rewrite({
        let changed = changed.clone();
        move |reply| {
            let ours = rewritten(reply, &asked.lock());
            *changed.lock() += usize::from(ours != *reply);
            *reply = ours.into();
        }
    });

    let mut tour = java::command(java::zookeeper_class_path().await.unwrap());
    tour.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/java/Tour.java"));
    tour.arg(format!("{}{chroot}", proxy.address()));
    let output = Process::run(tour, 3 * PATIENCE).await.unwrap();
    assert!(output.status.success(), "{}", output.text);

    // Only the multi that creates a container differs: it is answered without metadata.
    assert_eq!(*changed.lock(), 1);
    let seen: BTreeSet<_> = proxy.frames().iter().filter_map(|frame| frame.opcode).collect();
    let expected = [-11, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 15, 17, 18, 19, 21, 22];
    let who_am_i = zk.is_at_least([3, 7, 0]).await.then_some(107);
    for opcode in expected.into_iter().chain([100, 101, 103, 104, 105, 106]).chain(who_am_i) {
        assert!(seen.contains(&opcode), "Java did not send {opcode}");
    }
}
