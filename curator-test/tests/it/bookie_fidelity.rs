//! The same requests to an embedded bookie and to Apache's must get the same bytes back.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::TcpStream;

use curator_test::{BookKeeper, Bookie, BookieSettings, PATIENCE, ZooKeeper, proptest_config};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use prost::encoding::{WireType, encode_key, encode_varint};

const MAX_FRAME: usize = 4096;

/// One request. Its ledger is one of two that each script has to itself.
#[derive(Debug, Clone)]
struct Step {
    ledger: i64,
    has_right_key: bool,
    is_urgent: bool,
    action: Action,
}

#[derive(Debug, Clone)]
enum Action {
    Add {
        v2: bool,
        entry: i64,
        confirmed: i64,
        size: usize,
        recovery: bool,
        deferred: bool,
    },
    Read {
        v2: bool,
        entry: i64,
        fence: bool,
    },
    Batch {
        first: i64,
        count: i32,
        max_bytes: i64,
        fence: bool,
    },
    Poll {
        entry: i64,
        previous: i64,
        waits: bool,
        piggyback: bool,
    },
    FenceWithoutKey,
    WriteLac(i64),
    ReadLac,
    Force,
    List,
    Auth {
        v2: bool,
    },
    /// StartTLS, or an operation that v3 names and no bookie serves.
    Other(i64),
}

fn step() -> impl Strategy<Value = Step> {
    use prop::bool::{ANY, weighted};
    let id = || -1..8_i64;
    let action = prop_oneof![
        12 => (ANY, 0..8_i64, id(), 0..60_usize, weighted(0.2), ANY).prop_map(
            |(v2, entry, confirmed, size, recovery, deferred)| Action::Add { v2, entry, confirmed, size, recovery, deferred }),
        5 => (ANY, id(), weighted(0.15)).prop_map(|(v2, entry, fence)| Action::Read { v2, entry, fence }),
        5 => (id(), -1..6, -1..400_i64, weighted(0.05)).prop_map(
            |(first, count, max_bytes, fence)| Action::Batch { first, count, max_bytes, fence }),
        4 => (weighted(0.9), id(), weighted(0.2), weighted(0.8)).prop_map(
            |(last, previous, waits, piggyback)| Action::Poll { entry: if last { -1 } else { 1 }, previous, waits, piggyback }),
        2 => id().prop_map(Action::WriteLac),
        2 => Just(Action::ReadLac),
        2 => Just(Action::List),
        2 => prop_oneof![
            Just(Action::Force),
            Just(Action::FenceWithoutKey),
            ANY.prop_map(|v2| Action::Auth { v2 }),
            prop::sample::select(&[3, 4, 9, 12][..]).prop_map(Action::Other),
        ],
    ];
    (weighted(0.2), weighted(0.93), weighted(0.3), action).prop_map(
        |(second, has_right_key, is_urgent, action)| Step {
            ledger: second.into(),
            has_right_key,
            is_urgent,
            action,
        },
    )
}

/// A protobuf message, written field by field.
#[derive(Default)]
struct Proto(Vec<u8>);

impl Proto {
    fn int(mut self, tag: u32, value: impl Into<Option<i64>>) -> Self {
        if let Some(value) = value.into() {
            encode_key(tag, WireType::Varint, &mut self.0);
            encode_varint(value.cast_unsigned(), &mut self.0);
        }
        self
    }

    fn bytes(mut self, tag: u32, value: &[u8]) -> Self {
        prost::encoding::bytes::encode(tag, &value.to_vec(), &mut self.0);
        self
    }
}

fn longs<const N: usize>(values: [i64; N]) -> Vec<u8> {
    values.map(i64::to_be_bytes).concat()
}

impl Step {
    fn plain(action: Action) -> Self {
        Self { ledger: 0, has_right_key: true, is_urgent: false, action }
    }

    fn encode(&self, first_ledger: i64) -> Vec<u8> {
        let (ledger, key) = (first_ledger + self.ledger, [u8::from(self.has_right_key); 20]);
        let v2 = |opcode, flags: u8, fields: &[&[u8]]| {
            [&[2, opcode, 0, flags | u8::from(self.is_urgent) << 2], &fields.concat()[..]].concat()
        };
        let v3 = |operation, tag, fields: Proto| {
            let header = Proto::default().int(1, 3).int(2, operation).int(3, 77);
            let header = header.int(4, self.is_urgent.then_some(100));
            Proto::default().bytes(1, &header.0).bytes(tag, &fields.0).0
        };
        let of_ledger = Proto::default().int(1, ledger);
        let key_if = |fence| if fence { &key[..] } else { &[] };
        let login = Proto::default().bytes(1, b"sasl").bytes(2, b"hello");
        match self.action {
            Action::Add { v2: old, entry, confirmed, size, recovery, deferred } => {
                let body = [longs([ledger, entry, confirmed, 0]), vec![size as u8; size]].concat();
                if old {
                    return v2(1, u8::from(recovery) << 1, &[&key, &body]);
                }
                let add = of_ledger.int(2, entry).bytes(3, &key).bytes(4, &body);
                v3(2, 101, add.int(5, deferred.then_some(1)).int(100, recovery.then_some(1)))
            }
            Action::Read { v2: true, entry, fence } => {
                v2(2, fence.into(), &[&longs([ledger, entry]), key_if(fence)])
            }
            Action::Read { entry, fence: false, .. } => v3(1, 100, of_ledger.int(2, entry)),
            Action::Read { entry, .. } => {
                v3(1, 100, of_ledger.int(2, entry).bytes(3, &key).int(100, 1))
            }
            Action::Batch { first, count, max_bytes, fence } => {
                let place = longs([ledger, first, 77]);
                v2(
                    7,
                    fence.into(),
                    &[&place, &count.to_be_bytes(), &longs([max_bytes]), key_if(fence)],
                )
            }
            Action::Poll { entry, previous, waits, piggyback } => {
                let poll = of_ledger.int(2, entry).int(4, previous).int(5, waits.then_some(1));
                v3(1, 100, poll.int(100, piggyback.then_some(2)))
            }
            Action::FenceWithoutKey => v3(1, 100, of_ledger.int(2, 0).int(100, 1)),
            Action::WriteLac(lac) => {
                v3(6, 103, of_ledger.int(2, lac).bytes(3, &key).bytes(4, &longs([ledger, lac])))
            }
            Action::ReadLac => v3(7, 104, of_ledger),
            Action::Force => v3(10, 107, of_ledger),
            Action::List => v3(11, 108, of_ledger),
            Action::Auth { v2: true } => v2(3, 0, &[&login.0]),
            Action::Auth { v2: false } => v3(5, 102, login),
            Action::Other(operation) => v3(operation, 106, Proto::default()),
        }
    }
}

struct Wire(TcpStream);

impl Wire {
    fn connect(bookie: &Bookie) -> Self {
        let stream = TcpStream::connect(bookie.address()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    /// The reply, or `None` if the bookie hangs up.
    fn call(&mut self, request: &[u8]) -> Option<Vec<u8>> {
        self.0.write_all(&[&(request.len() as u32).to_be_bytes(), request].concat()).ok()?;
        let mut length = [0; 4];
        if let Err(error) = self.0.read_exact(&mut length) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the bookie is silent");
            return None;
        }
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut reply).unwrap();
        Some(reply)
    }
}

/// Plays `cases` scripts on both bookies, on ledgers from `first_ledger` on.
fn compare(bookies: &[Bookie; 2], first_ledger: i64, cases: u32) {
    let next = Cell::new(first_ledger);
    let outcome = TestRunner::new(proptest_config(cases)).run(
        &prop::collection::vec(step(), 1..40),
        |script| {
            let ledger = next.replace(next.get() + 2);
            let mut wires =
                bookies.each_ref().map(|bookie| [(); 2].map(|()| Wire::connect(bookie)));
            for step in script {
                let request = step.encode(ledger);
                let [real, embedded] = wires
                    .each_mut()
                    .map(|wires| wires[usize::from(request[0] == 2)].call(&request));
                prop_assert!(real.is_some(), "{step:?}");
                prop_assert_eq!(embedded, real, "{:?}", step);
            }
            Ok(())
        },
    );
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// For each of some odd sequences of frames, whether the bookie closes the connection.
fn hang_ups(bookie: &Bookie) -> Vec<bool> {
    let read = |v2| Step::plain(Action::Read { v2, entry: 0, fence: false }).encode(0);
    let add = |frame: usize| {
        let (size, confirmed) = (frame - 60, -1);
        let add =
            Action::Add { v2: true, entry: 0, confirmed, size, recovery: false, deferred: false };
        Step::plain(add).encode(0)
    };
    let sequences = [
        vec![read(false), read(true)],
        vec![read(true), read(false)],
        vec![vec![2, 99, 0, 0]],
        vec![read(true)[..10].to_vec()],
        vec![add(MAX_FRAME)],
        vec![add(MAX_FRAME + 1)],
    ];
    let hangs_up = |frames: &Vec<Vec<u8>>| {
        let mut wire = Wire::connect(bookie);
        frames.iter().any(|frame| wire.call(frame).is_none())
    };
    sequences.iter().map(hangs_up).collect()
}

#[tokio::test]
async fn an_embedded_bookie_answers_and_registers_as_a_real_one_does() {
    let zk = ZooKeeper::shared().await;
    let builder = BookKeeper::builder().bookies(0).property("nettyMaxFrameSizeBytes", MAX_FRAME);
    // A flush changes which of two copies of an entry a real bookie finds.
    let real = builder.clone().property("flushInterval", 3_600_000).start(zk).await;
    let embedded = builder.embedded().start(zk).await;
    let settings = BookieSettings::default().id("shelf");
    let bookies = [real.add_bookie(settings.clone()).await, embedded.add_bookie(settings).await];

    let mut probe = zk.probe().await;
    let mut records = Vec::new();
    for (cluster, bookie) in [&real, &embedded].into_iter().zip(&bookies) {
        let mut read =
            async |node| probe.data(&format!("{}/{node}", cluster.root())).await.unwrap().unwrap();
        let endpoint =
            Proto::default().bytes(1, b"bookie").int(2, i64::from(bookie.address().port()));
        let endpoint = endpoint.bytes(3, b"127.0.0.1").bytes(4, b"bookie-rpc");
        assert_eq!(read("available/shelf").await, Proto::default().bytes(6, &endpoint.0).0);
        let instance = String::from_utf8(read("INSTANCEID").await).unwrap();
        let cookie = String::from_utf8(read("cookies/shelf").await).unwrap();
        records.push(
            cookie.replace(&instance, "ID").replace(bookies[0].dir().to_str().unwrap(), "/memory"),
        );
    }
    assert_eq!(records[1], records[0]);

    assert_eq!(hang_ups(&bookies[0]), [false, true, true, true, false, true]);
    assert_eq!(hang_ups(&bookies[1]), hang_ups(&bookies[0]));
    compare(&bookies, 10, 150);

    for bookie in &bookies {
        bookie.set_property("forceReadOnlyBookie", true);
        bookie.restart().await;
        assert_eq!(bookie.entries(0).await, [0]);
    }
    compare(&bookies, 1 << 40, 30);
}
