//! Random scripts for several sessions. They use few paths, so that the sessions often touch the
//! same node.

use std::time::Duration;

use bytes::Bytes;
use curator_client::driver::Request;
use curator_client::{
    Acl, Auth, CreateMode, Identity, NewNode, Op, Permissions, ReadOp, Version, WatchMode, ZPath,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

pub(super) const SESSIONS: usize = 3;

/// Each case starts with an empty root.
pub(super) const ROOT: &str = "/fidelity";

#[derive(Clone, Debug)]
pub(super) enum Action {
    Ask(Request),
    /// The opcode that checks or removes watches, a path and a type of watch.
    Watches(i32, ZPath, i32),
    /// The five lists of watches, as known at the end of an earlier step.
    Restore(Index, [Vec<ZPath>; 5]),
    Reconnect,
    Close,
}

pub(super) fn paths() -> Vec<ZPath> {
    let below = ["", "/a", "/ab", "/a/x", "/a/x/y"];
    below.iter().map(|below| ZPath::new(format!("{ROOT}{below}")).unwrap()).collect()
}

fn path() -> impl Strategy<Value = ZPath> {
    select(paths())
}

/// Any path but the root, which must not be deleted or get another ACL.
fn inner_path() -> impl Strategy<Value = ZPath> {
    select(&[1, 1, 1, 2, 3, 3, 4]).prop_map(|index| paths().remove(index))
}

fn data() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..3).prop_map(Bytes::from)
}

fn version() -> impl Strategy<Value = Version> {
    prop_oneof![4 => Just(Version::Any), 1 => (0..2).prop_map(Version::Exactly)]
}

fn acl() -> impl Strategy<Value = Vec<Acl>> {
    let usual = [Identity::ANYONE, Identity::CREATOR, Identity::digest("ann", "1")];
    let odd = [
        ("ip", "127.0.0.1"),
        ("ip", "127.9.0.0/8"),
        ("ip", "127.0.0.2"),
        ("ip", "127.0.0.1/33"),
        ("ip", "localhost"),
        ("digest", "ann"),
        ("digest", "ann:"),
        ("world", "ann"),
        ("sasl", "ann"),
    ];
    let odd = odd.map(|(scheme, id)| Identity::new(scheme, id));
    let identity = prop_oneof![3 => select(usual.to_vec()), 1 => select(odd.to_vec())];
    let entry = ((0..32).prop_map(Permissions::from_bits_retain), identity);
    let entry = entry.prop_map(|(permissions, identity)| Acl::new(permissions, identity));
    prop_oneof![1 => Just(Vec::new()), 3 => Just(readable_by_all()), 12 => vec(entry, 1..4)]
}

fn readable_by_all() -> Vec<Acl> {
    let owner = Acl::new(Permissions::ALL, Identity::digest("ann", "1"));
    vec![owner, Acl::new(Permissions::READ, Identity::ANYONE)]
}

fn new_node() -> impl Strategy<Value = NewNode> {
    use CreateMode::*;
    let hour = Duration::from_secs(3600);
    let rare = [
        PersistentSequential,
        Ephemeral,
        EphemeralSequential,
        PersistentWithTtl(hour),
        PersistentSequentialWithTtl(hour),
    ];
    let mode = prop_oneof![select(vec![Persistent, Persistent, Container]), select(rare.to_vec())];
    let acl = prop_oneof![4 => Just(Acl::open()), 1 => acl()];
    (inner_path(), mode, any::<bool>(), data(), acl).prop_map(|(path, mode, slash, data, acl)| {
        let slash = if slash && mode.is_sequential() { "/" } else { "" };
        // Containers on two branches would be removed in no particular order.
        let mode = if mode == Container && path.name() == "ab" { Persistent } else { mode };
        let mut node = NewNode::new(format!("{path}{slash}"), mode).unwrap();
        (node.data, node.acl) = (data, acl);
        node
    })
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        4 => new_node().prop_map(Op::Create),
        2 => (path(), data(), version()).prop_map(|(at, data, it)| Op::Set(at, data, it)),
        3 => (inner_path(), version()).prop_map(|(path, version)| Op::Delete(path, version)),
        1 => (path(), version()).prop_map(|(path, version)| Op::Check(path, version)),
    ]
}

fn write() -> impl Strategy<Value = Request> {
    let single = op().prop_map(|op| match op {
        Op::Create(node) => Request::Create(node),
        Op::Set(path, data, version) => Request::Set { path, data, version },
        Op::Delete(path, version) => Request::Delete { path, version },
        Op::Check(..) => Request::Multi(vec![op]),
    });
    let set_acl = (inner_path(), acl(), version());
    prop_oneof![
        10 => single,
        3 => vec(op(), 0..4).prop_map(Request::Multi),
        1 => set_acl.prop_map(|(path, acl, version)| Request::SetAcl { path, acl, version }),
    ]
}

fn read() -> impl Strategy<Value = Request> {
    (path(), path(), proptest::bool::weighted(0.7), 0..12).prop_map(|(path, other, watch, kind)| {
        let mode = if watch { WatchMode::Node } else { WatchMode::Recursive };
        match kind {
            0 | 1 => Request::Exists { path, watch },
            2 | 3 => Request::Get { path, watch },
            4 | 5 => Request::Children { path, watch },
            6 => Request::AddWatch { path, mode },
            7 => Request::GetAcl { path },
            8 => Request::Ephemerals { prefix: path },
            9 => Request::CountDescendants { path },
            10 => Request::MultiRead(vec![ReadOp::Get(path), ReadOp::Children(other)]),
            _ => Request::WhoAmI,
        }
    })
}

fn auth() -> impl Strategy<Value = Auth> {
    let odd = vec![
        Auth::digest("ann", "2"),
        Auth::new("digest", "no colon"),
        Auth::new("digest", curator_test::ZooKeeper::SUPER_USER),
        Auth::new("ip", "10.0.0.1"),
        Auth::new("unheard-of", ""),
    ];
    prop_oneof![Just(Auth::digest("ann", "1")), select(odd)]
}

/// A fixed script for two cases that random ones seldom reach: a child of an ephemeral node, and a
/// hidden password hash.
pub(super) fn rarities() -> Vec<(usize, Action)> {
    let create = |below: &str, mode, acl| {
        let mut node = NewNode::new(format!("{ROOT}{below}"), mode).unwrap();
        node.acl = acl;
        (0, Action::Ask(Request::Create(node)))
    };
    vec![
        create("/a", CreateMode::Ephemeral, Acl::open()),
        create("/a/x", CreateMode::Persistent, Acl::open()),
        create("/ab", CreateMode::Persistent, readable_by_all()),
    ]
}

/// Steps, each with the number of its session.
pub(super) fn script() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let lists = proptest::array::uniform5(vec(path(), 0..2));
    let action = prop_oneof![
        20 => write().prop_map(Action::Ask),
        14 => read().prop_map(Action::Ask),
        2 => auth().prop_map(|auth| Action::Ask(Request::AddAuth(auth))),
        4 => (17..=18, path(), 1..=5).prop_map(|(op, at, kind)| Action::Watches(op, at, kind)),
        2 => (any::<Index>(), lists).prop_map(|(step, lists)| Action::Restore(step, lists)),
        1 => Just(Action::Reconnect),
        1 => Just(Action::Close),
    ];
    vec((0..SESSIONS, action), 1..100)
}
