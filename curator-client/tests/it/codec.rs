//! The two halves of the codec against each other, and against arbitrary bytes.

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use curator_client::driver::{Request, Response};
use curator_client::protocol::{
    Command, Framer, Hello, Incoming, Message, SetWatches, Ticket, WatchType, Welcome, write_event,
    write_request,
};
use curator_client::{
    Acl, Auth, Children, CreateMode, Created, Error, EventKind, Identity, NewNode, Node, Op,
    OpResult, Permissions, ReadOp, ReadResult, Reconfig, SessionId, Stat, Version, WatchEvent,
    WatchMode, ZPath, Zxid,
};
use curator_test::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tokio_util::codec::Decoder;

use crate::support::{any_path, path, persistent};

fn data() -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), 0..20).prop_map(Bytes::from)
}

fn version() -> impl Strategy<Value = Version> {
    prop_oneof![Just(Version::Any), (0..).prop_map(Version::Exactly)]
}

fn acl() -> impl Strategy<Value = Vec<Acl>> {
    let entry = (0..32, ".{0,4}", ".{0,4}").prop_map(|(bits, scheme, id)| {
        Acl::new(Permissions::from_bits_retain(bits), Identity::new(scheme, id))
    });
    vec(entry, 0..3)
}

fn new_node() -> impl Strategy<Value = NewNode> {
    (any_path(), 0..7usize, 1..1u64 << 40, any::<bool>(), data(), acl()).prop_map(
        |(path, mode, ttl, is_nameless, data, acl)| {
            use CreateMode::*;
            let ttl = Duration::from_millis(ttl);
            let plain = [Persistent, PersistentSequential, Ephemeral, EphemeralSequential];
            let special = [Container, PersistentWithTtl(ttl), PersistentSequentialWithTtl(ttl)];
            let mode = [&plain[..], &special].concat()[mode];
            let slash =
                if is_nameless && mode.is_sequential() && !path.is_root() { "/" } else { "" };
            let mut node = NewNode::new(format!("{path}{slash}"), mode).unwrap();
            (node.data, node.acl) = (data, acl);
            node
        },
    )
}

fn stat() -> impl Strategy<Value = Stat> {
    any::<([i64; 6], [i32; 3], [u32; 2])>().prop_map(|(longs, ints, counts)| Stat {
        czxid: Zxid(longs[0]),
        mzxid: Zxid(longs[1]),
        pzxid: Zxid(longs[2]),
        ctime: longs[3],
        mtime: longs[4],
        ephemeral_owner: (longs[5] > 0).then_some(SessionId(longs[5])),
        version: ints[0],
        cversion: ints[1],
        aversion: ints[2],
        data_length: counts[0],
        num_children: counts[1],
    })
}

fn error() -> impl Strategy<Value = Error> {
    let codes = [-1, -4, -5, -6, -8, -13, -14, -102, -103, -108, -110, -111, -112, -114, -115];
    select([&codes[..], &[-119, -121, -123, -125, -127]].concat()).prop_map(Error::from_code)
}

fn op() -> impl Strategy<Value = (Op, OpResult)> {
    prop_oneof![
        (new_node(), any_path()).prop_map(|(n, path)| (Op::Create(n), OpResult::Created(path))),
        (any_path(), data(), version(), stat())
            .prop_map(|(path, data, v, stat)| (Op::Set(path, data, v), OpResult::Set(stat))),
        (any_path(), version()).prop_map(|(path, v)| (Op::Delete(path, v), OpResult::Deleted)),
        (any_path(), version()).prop_map(|(path, v)| (Op::Check(path, v), OpResult::Checked)),
    ]
}

fn read() -> impl Strategy<Value = (ReadOp, Result<ReadResult, Error>)> {
    prop_oneof![
        (any_path(), data(), stat()).prop_map(|(p, data, stat)| (
            ReadOp::Get(p),
            Ok(ReadResult::Node(Node { data, stat }))
        )),
        (any_path(), vec(".{1,4}", 0..3))
            .prop_map(|(path, names)| (ReadOp::Children(path), Ok(ReadResult::Children(names)))),
        (any_path(), error()).prop_map(|(path, error)| (ReadOp::Get(path), Err(error))),
    ]
}

/// One request of each kind that a server reads as it was written, with a response that fits.
fn exchanges() -> impl Strategy<Value = Vec<(Request, Response)>> {
    let plain = (any_path(), data(), version(), acl(), stat(), any::<bool>());
    let lists = (new_node(), vec(op(), 0..4), vec(read(), 0..4), vec("[a-z=:;.]{1,6}", 1..3));
    (plain, lists).prop_map(|((at, data, version, acl, stat, watch), (new, ops, reads, names))| {
        let path = || at.clone();
        let node = Response::Node(Node { data: data.clone(), stat });
        let ((ops, done), (reads, found)) = (ops.into_iter().unzip(), reads.into_iter().unzip());
        let mode = if watch { WatchMode::Node } else { WatchMode::Recursive };
        let change = match watch {
            true => Reconfig::Members(names.clone()),
            false => Reconfig::Incremental { joining: names.clone(), leaving: vec![1, 20] },
        };
        let identities = acl.iter().map(|entry| entry.identity.clone()).collect();
        vec![
            (Request::Create(new), Response::Created(Created { path: path(), stat })),
            (Request::Delete { path: path(), version }, Response::Done),
            (Request::Exists { path: path(), watch }, Response::Exists(watch.then_some(stat))),
            (Request::Get { path: path(), watch }, node.clone()),
            (Request::Set { path: path(), data: data.clone(), version }, Response::Stat(stat)),
            (Request::AddAuth(Auth::new(names[0].clone(), data)), Response::Done),
            (
                Request::Children { path: path(), watch },
                Response::Children(Children { names, stat }),
            ),
            (Request::GetAcl { path: path() }, Response::Acl(acl.clone(), stat)),
            (Request::SetAcl { path: path(), acl, version }, Response::Stat(stat)),
            (Request::Sync { path: path() }, Response::Done),
            (Request::Multi(ops), Response::Multi(done)),
            (Request::MultiRead(reads), Response::MultiRead(found)),
            (Request::AddWatch { path: path(), mode }, Response::Done),
            (Request::Ephemerals { prefix: path() }, Response::Paths(vec![path()])),
            (Request::CountDescendants { path: path() }, Response::Count(stat.num_children)),
            (Request::Reconfig { change, from: stat.ephemeral_owner.map(|n| n.0) }, node),
            (Request::WhoAmI, Response::Identities(identities)),
        ]
    })
}

/// The body of the one message that `write` appends.
pub(crate) fn body(write: impl FnOnce(&mut BytesMut)) -> Bytes {
    let mut wire = BytesMut::new();
    write(&mut wire);
    let frame = Framer::new(usize::MAX).decode(&mut wire).unwrap().unwrap();
    assert!(wire.is_empty());
    frame.body
}

fn arrived(request: &Request) -> Incoming {
    Incoming::read(body(|out| write_request(7, request, out))).unwrap()
}

#[track_caller]
fn check_reply(request: &Request, result: Result<Response, Error>) {
    let reply = body(|out| arrived(request).write_reply(Zxid(9), &result, out));
    let read = Message::read(reply, request).unwrap();
    let written = Message::Reply { xid: 7, zxid: Zxid(9), result };
    assert_eq!(format!("{read:?}"), format!("{written:?}"));
}

proptest! {
    #![proptest_config(proptest_config(64))]

    #[test]
    fn requests_and_replies_round_trip(exchanges in exchanges(), error in error()) {
        for (request, response) in exchanges {
            prop_assert_eq!(arrived(&request).command, Command::Request(request.clone()));
            check_reply(&request, Ok(response));
            check_reply(&request, Err(error.clone()));
        }
    }

    #[test]
    fn a_failed_multi_names_its_culprit(ops in vec(op(), 1..5), error in error(), culprit: Index) {
        let error = error.with_operation(Some(culprit.index(ops.len())));
        check_reply(&Request::Multi(ops.into_iter().map(|(op, _)| op).collect()), Err(error));
    }

    #[test]
    fn events_round_trip(path in any_path(), kind in 0..4usize, zxid in prop::option::of(1i64..)) {
        use EventKind::*;
        let kind = [Created, Deleted, DataChanged, ChildrenChanged][kind];
        let event = WatchEvent { kind, path, zxid: zxid.map(Zxid) };
        let read = Message::read(body(|out| write_event(&event, out)), &Request::Barrier);
        prop_assert!(matches!(read, Ok(Message::Event(Some(read))) if read == event));
    }

    #[test]
    fn greetings_round_trip(id in 1i64.., password in data(), millis in 0..1u64 << 31, flag: bool) {
        let ticket = Ticket { id: SessionId(id), password };
        let timeout = Duration::from_millis(millis);
        let resume = flag.then(|| ticket.clone());
        let hello = Hello { resume, last_zxid: Zxid(-id), timeout, allow_read_only: !flag };
        prop_assert_eq!(Hello::read(body(|out| hello.write(out))), Ok(hello));
        for welcome in [Welcome { ticket, timeout, read_only: flag }, Welcome::expired()] {
            prop_assert_eq!(Welcome::read(body(|out| welcome.write(out))), Ok(welcome));
        }
    }

    /// Damaged real messages get further into the decoders than random bytes do. A decoder that
    /// believed a length of `i32::MAX` would ask for 48 GiB for a list of names.
    #[test]
    fn damaged_messages_neither_panic_nor_yield_more_than_they_hold(
        exchanges in exchanges(),
        noise in vec(any::<u8>(), 0..64),
        word in prop_oneof![Just(i32::MAX), Just(i32::MIN), -2..24, any::<i32>()],
    ) {
        for (request, response) in exchanges {
            let asked = body(|out| write_request(7, &request, out));
            let answered = body(|out| arrived(&request).write_reply(Zxid(9), &Ok(response), out));
            for whole in [asked, answered, noise.clone().into()] {
                for at in 0..whole.len() {
                    let (start, end) = (&whole[..at], whole.get(at + 4..).unwrap_or_default());
                    let damaged: Bytes = [start, &word.to_be_bytes(), end].concat().into();
                    for input in [whole.slice(..at), damaged] {
                        _ = (Hello::read(input.clone()), Welcome::read(input.clone()));
                        _ = Incoming::read(input.clone());
                        if let Ok(Message::Reply { result: Ok(response), .. }) =
                            Message::read(input.clone(), &request)
                        {
                            prop_assert!(reserved(&response) <= input.len());
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn frames_survive_any_split_and_oversized_ones_are_skipped(
        bodies in vec(vec(any::<u8>(), 0..64), 0..6),
        step in 1..80usize,
    ) {
        let framed = |body: &Vec<u8>| [&(body.len() as u32).to_be_bytes()[..], body].concat();
        let stream: Vec<u8> = bodies.iter().flat_map(framed).collect();
        let (mut framer, mut input, mut frames) = (Framer::new(32), BytesMut::new(), Vec::new());
        for chunk in stream.chunks(step) {
            input.put_slice(chunk);
            frames.extend(std::iter::from_fn(|| framer.decode(&mut input).unwrap()));
            prop_assert!(input.len() < 4 + 32);
        }
        prop_assert_eq!(frames.len(), bodies.len());
        for (frame, body) in frames.iter().zip(&bodies) {
            let oversized = (body.len() > 32).then_some(body.len());
            prop_assert_eq!(frame.oversized, oversized);
            prop_assert_eq!(&frame.body, &body[..oversized.map_or(body.len(), |_| 16)]);
        }
    }
}

/// How many items the lists of a response have room for.
fn reserved(response: &Response) -> usize {
    match response {
        Response::Node(node) => node.data.len(),
        Response::Children(children) => children.names.capacity(),
        Response::Acl(acl, _) => acl.capacity(),
        Response::Paths(paths) => paths.capacity(),
        Response::Identities(identities) => identities.capacity(),
        _ => 0,
    }
}

#[test]
fn a_claimed_length_reserves_nothing() {
    let mut input = BytesMut::from(&[0x3f, 0xff, 0xff, 0xff, 1][..]);
    assert_eq!(Framer::new(usize::MAX).decode(&mut input).unwrap(), None);
    assert!(input.capacity() < 1024);
    assert!(Framer::new(1024).decode(&mut BytesMut::from(&[0xff; 4][..])).is_err());
}

fn int(value: i32) -> Vec<u8> {
    value.to_be_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    [int(text.len() as i32), text.into()].concat()
}

fn spelled(opcode: i32, fields: &[Vec<u8>]) -> Incoming {
    Incoming::read([int(7), int(opcode), fields.concat()].concat().into()).unwrap()
}

#[test]
fn the_plain_opcodes_get_replies_without_metadata() {
    let open = [int(1), int(31), text("world"), text("anyone")].concat();
    let create = spelled(1, &[text("/a"), int(-1), open, int(0)]);
    assert_eq!(create.command, Command::Request(Request::Create(persistent("/a"))));
    let created = Response::Created(Created { path: path("/a"), stat: Stat::default() });
    assert_eq!(body(|out| create.write_reply(Zxid(1), &Ok(created), out))[16..], text("/a"));

    let list = spelled(8, &[text("/"), vec![1]]);
    let request = Request::Children { path: ZPath::root(), watch: true };
    assert_eq!(list.command, Command::Request(request));
    let listed = Response::Children(Children { names: vec!["a".into()], stat: Stat::default() });
    let reply = body(|out| list.write_reply(Zxid(1), &Ok(listed), out));
    assert_eq!(reply[16..], [int(1), text("a")].concat());
}

#[test]
fn the_commands_beside_requests_are_read() {
    assert_eq!(spelled(11, &[]).command, Command::Ping);
    assert_eq!(spelled(-11, &[]).command, Command::CloseSession);
    assert_eq!(spelled(999, &[int(1)]).command, Command::Unknown(999));

    use WatchType::*;
    let types =
        [Children, Data, Any, Persistent(WatchMode::Node), Persistent(WatchMode::Recursive)];
    for (number, which) in (1..).zip(types) {
        let fields = [text("/a"), int(number)];
        assert_eq!(spelled(17, &fields).command, Command::CheckWatches(path("/a"), which));
        assert_eq!(spelled(18, &fields).command, Command::RemoveWatches(path("/a"), which));
    }
    let removal = arrived(&Request::RemoveWatches { path: path("/a") });
    assert_eq!(removal.command, Command::RemoveWatches(path("/a"), Any));
    let check = Request::Multi(vec![Op::Check(ZPath::root(), Version::Any)]);
    assert_eq!(arrived(&Request::Barrier).command, Command::Request(check));

    let (since, one) = ([int(0), int(5)].concat(), [int(1), text("/a")].concat());
    let lists = [since, int(0), int(-1), one.clone(), int(0), one];
    let mut watches = SetWatches { since: Zxid(5), ..SetWatches::default() };
    watches.paths[2] = vec![path("/a")];
    assert_eq!(spelled(101, &lists[..4]).command, Command::SetWatches(watches.clone()));
    watches.paths[4] = vec![path("/a")];
    assert_eq!(spelled(105, &lists).command, Command::SetWatches(watches));
}
