//! The same scripts on the embedded server and on ZooKeeper must give the same transcript.

mod script;
mod wire;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant, UNIX_EPOCH};

use bytes::BufMut;
use curator_client::driver::{Request, Response};
use curator_client::{
    Auth, CreateMode, NewNode, Op, OpResult, ReadResult, Result, SessionId, Stat, Version,
    WatchEvent, ZPath, Zxid,
};
use curator_test::{PATIENCE, ZooKeeper, proptest_config};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use self::script::{Action, ROOT, SESSIONS, paths, rarities, script};
use self::wire::{Wire, put_path};

const SET_WATCHES: i32 = 105;
const CLOSE_SESSION: i32 = -11;

/// One script's run on one server.
struct Play {
    address: SocketAddr,
    /// The super user, who creates the root before the script and deletes the tree after it.
    admin: Wire,
    wires: Vec<Wire>,
    /// Every session so far. The transcript names one by its place here.
    sessions: Vec<SessionId>,
    /// The server's zxid after each step. The transcript names a zxid by its step.
    zxid_after_step: Vec<Zxid>,
    containers: BTreeSet<ZPath>,
    started: i64,
}

impl Play {
    fn new(address: SocketAddr) -> Self {
        let (started, mut admin) = (now(), Wire::connect(address, None));
        admin.call(&Request::AddAuth(Auth::new("digest", ZooKeeper::SUPER_USER))).unwrap();
        admin.call(&Request::Create(NewNode::new(ROOT, CreateMode::Persistent).unwrap())).unwrap();
        let wires: Vec<_> = (0..SESSIONS).map(|_| Wire::connect(address, None)).collect();
        let sessions = wires.iter().map(|wire| wire.ticket.id).collect();
        let zxid_after_step = vec![admin.zxid];
        Self {
            address,
            admin,
            wires,
            sessions,
            zxid_after_step,
            containers: BTreeSet::new(),
            started,
        }
    }

    /// Runs one action. Returns a line with its result, and the watch events that each session
    /// gets.
    fn step(&mut self, who: usize, action: &Action) -> String {
        let result = self.act(who, action);
        let mut heard = vec![self.wires[who].events.clone()];
        match (action, &result) {
            (Action::Close, _) => {
                self.wires[who].assert_closed();
                self.wires[who] = Wire::connect(self.address, None);
                self.sessions.push(self.wires[who].ticket.id);
            }
            (Action::Ask(Request::AddAuth(_)), Err(_)) => {
                self.wires[who].assert_closed();
                self.reconnect(who);
            }
            (Action::Ask(Request::Create(node)), Ok(_)) => self.note(node),
            (Action::Ask(Request::Multi(ops)), Ok(_)) => ops.iter().for_each(|op| {
                if let Op::Create(node) = op {
                    self.note(node);
                }
            }),
            _ => {}
        }
        self.await_reaping();
        for wire in &mut self.wires {
            wire.call(&Request::Sync { path: ZPath::root() }).unwrap();
            heard.push(wire.events.clone());
        }
        self.zxid_after_step.push(self.wires[0].zxid);
        let is_close = matches!(action, Action::Close);
        let heard: Vec<_> =
            heard.iter().map(|events| self.describe_events(events, is_close)).collect();
        format!("{} with events {heard:?}", self.describe(result))
    }

    fn act(&mut self, who: usize, action: &Action) -> Result<Response> {
        let (wire, mut body) = (&mut self.wires[who], Vec::new());
        match action {
            Action::Ask(request) => wire.call(request),
            Action::Watches(opcode, path, kind) => {
                put_path(&mut body, path);
                body.put_i32(*kind);
                wire.call_raw(*opcode, &body)
            }
            Action::Restore(step, lists) => {
                body.put_i64(step.get(&self.zxid_after_step).0);
                for list in lists {
                    body.put_i32(list.len().try_into().unwrap());
                    list.iter().for_each(|path| put_path(&mut body, path));
                }
                wire.call_raw(SET_WATCHES, &body)
            }
            Action::Reconnect => {
                self.reconnect(who).assert_closed();
                self.wires[who].call(&Request::WhoAmI)
            }
            Action::Close => wire.call_raw(CLOSE_SESSION, &[]),
        }
    }

    fn reconnect(&mut self, who: usize) -> Wire {
        let again = Wire::connect(self.address, Some(self.wires[who].ticket.clone()));
        std::mem::replace(&mut self.wires[who], again)
    }

    fn note(&mut self, node: &NewNode) {
        match node.mode() {
            CreateMode::Container => _ = self.containers.insert(node.path().clone()),
            mode if !mode.is_sequential() => _ = self.containers.remove(node.path()),
            _ => {}
        }
    }

    /// Each server removes an emptied container in its own time, so the script waits for that.
    fn await_reaping(&mut self) {
        let start = Instant::now();
        for path in self.containers.iter().rev() {
            let exists = Request::Exists { path: path.clone(), watch: false };
            while let Response::Exists(Some(stat)) = self.admin.call(&exists).unwrap()
                && stat.num_children == 0
                && stat.cversion > 0
            {
                assert!(start.elapsed() < PATIENCE, "{path} is never removed");
                sleep(Duration::from_millis(20));
            }
        }
    }

    /// Deletes the tree, and returns a line for each node that was in it.
    fn finish(mut self) -> Vec<String> {
        let (mut found, mut nodes) = (Vec::new(), vec![paths().remove(0)]);
        while let Some(path) = nodes.get(found.len()).cloned() {
            let list = self.admin.call(&Request::Children { path: path.clone(), watch: false });
            let Ok(Response::Children(mut list)) = list else { panic!("{path}: {list:?}") };
            list.names.sort();
            nodes.extend(list.names.iter().map(|name| path.child(name).unwrap()));
            let data = self.admin.call(&Request::Get { path: path.clone(), watch: false });
            let acl = self.admin.call(&Request::GetAcl { path: path.clone() });
            let shown = self.wires[0].call(&Request::GetAcl { path: path.clone() });
            found.push(format!(
                "{path}: {}",
                [data, acl, shown].map(|it| self.describe(it)).join(" ")
            ));
        }
        let deletes = nodes.into_iter().rev().map(|path| Op::Delete(path, Version::Any));
        self.admin.call(&Request::Multi(deletes.collect())).unwrap();
        for wire in self.wires.iter_mut().chain([&mut self.admin]) {
            wire.call_raw(CLOSE_SESSION, &[]).unwrap();
        }
        found
    }

    /// A closing session's nodes are deleted in no particular order, so with `is_close` the events
    /// are sorted.
    fn describe_events(&self, events: &[WatchEvent], is_close: bool) -> Vec<String> {
        let describe = |WatchEvent { kind, path, zxid }: &WatchEvent| {
            format!("{kind:?} {path} {:?}", zxid.map(|zxid| self.step_of(zxid).0))
        };
        let told = events.iter().map(describe);
        if is_close { sorted(told) } else { told.collect() }
    }

    /// Describes a result, leaving out what would differ between two runs on ZooKeeper itself.
    fn describe(&self, result: Result<Response>) -> String {
        let mut response = match result {
            Ok(response) => response,
            Err(error) => return format!("{:?} at {:?}", error.kind(), error.operation()),
        };
        match &mut response {
            Response::Exists(Some(stat)) | Response::Stat(stat) => self.normalise(stat),
            Response::Created(created) => self.normalise(&mut created.stat),
            Response::Node(node) => self.normalise(&mut node.stat),
            Response::Children(list) => {
                list.names.sort();
                self.normalise(&mut list.stat);
            }
            Response::Acl(acl, stat) => {
                self.normalise(stat);
                let entries = sorted(acl.iter().map(|it| format!("{it:?} {}", it.identity.id)));
                return format!("{entries:?} {stat:?}");
            }
            Response::Multi(results) => results.iter_mut().for_each(|result| {
                if let OpResult::Set(stat) = result {
                    self.normalise(stat);
                }
            }),
            Response::MultiRead(results) => {
                results.iter_mut().flatten().for_each(|result| match result {
                    ReadResult::Node(node) => self.normalise(&mut node.stat),
                    ReadResult::Children(names) => names.sort(),
                });
            }
            Response::Paths(paths) => paths.sort(),
            Response::Identities(users) => users.sort_by_key(|user| format!("{user:?}")),
            _ => {}
        }
        format!("{response:?}")
    }

    fn normalise(&self, stat: &mut Stat) {
        assert!([self.started, stat.ctime, stat.mtime, now()].is_sorted(), "{stat:?}");
        (stat.ctime, stat.mtime) = (0, 0);
        for zxid in [&mut stat.czxid, &mut stat.mzxid, &mut stat.pzxid] {
            *zxid = self.step_of(*zxid);
        }
        if let Some(owner) = &mut stat.ephemeral_owner {
            owner.0 = self.sessions.iter().position(|id| id == owner).unwrap().try_into().unwrap();
        }
    }

    fn step_of(&self, zxid: Zxid) -> Zxid {
        Zxid(self.zxid_after_step.partition_point(|&mark| mark < zxid).try_into().unwrap())
    }
}

fn sorted(lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    lines
}

fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis().try_into().unwrap()
}

fn transcript(server: &ZooKeeper, script: &[(usize, Action)]) -> Vec<String> {
    let mut play = Play::new(server.server(0).address());
    let mut lines: Vec<_> = script.iter().map(|(who, action)| play.step(*who, action)).collect();
    lines.push(play.finish().join("\n"));
    lines
}

#[tokio::test]
async fn the_embedded_server_answers_as_zookeeper_does() {
    // This is the version that it imitates, whichever the other tests run on.
    let real = ZooKeeper::builder().version("3.9.6").start().await;
    let embedded = ZooKeeper::embedded();
    let expected = transcript(&real, &rarities());
    assert_eq!(expected, transcript(&embedded, &rarities()));
    let seen = RefCell::new(expected.concat());
    let config = ProptestConfig {
        max_shrink_time: 10_000,
        failure_persistence: None,
        ..proptest_config(48)
    };
    let outcome = TestRunner::new(config).run(&script(), |script| {
        let (expected, actual) = (transcript(&real, &script), transcript(&embedded, &script));
        for (step, (real, embedded)) in expected.iter().zip(&actual).enumerate() {
            prop_assert_eq!(real, embedded, "at step {}: {:?}", step, script.get(step));
        }
        seen.borrow_mut().extend(expected);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
    let outcomes = "NoNode NodeExists BadVersion NotEmpty NoChildrenForEphemerals NoAuth NoWatch \
        InvalidAcl Authentication \"Created \"Deleted \"DataChanged \"ChildrenChanged :x\"";
    for outcome in outcomes.split(' ') {
        assert!(seen.borrow().contains(outcome), "no script led to {outcome}");
    }

    for path in ["/", "/zookeeper", "/zookeeper/config", "/zookeeper/quota"] {
        let path = ZPath::new(path).unwrap();
        let [real, embedded] = [&real, &embedded].map(|server| {
            let mut wire = Wire::connect(server.server(0).address(), None);
            let delete = Request::Delete { path: path.clone(), version: Version::Any };
            let Ok(Response::Acl(acl, stat)) = wire.call(&Request::GetAcl { path: path.clone() })
            else {
                panic!("{path} has no ACL")
            };
            let count = wire.call(&Request::CountDescendants { path: path.clone() }).unwrap();
            let refusal = wire.call(&delete).unwrap_err().kind();
            format!("{:?}", (acl, Stat { pzxid: Zxid(0), ..stat }, count, refusal))
        });
        assert_eq!(real, embedded, "{path}");
    }
}
