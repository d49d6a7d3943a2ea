//! Random writes under random faults on a real server, against the embedded server's tree.

use std::collections::BTreeMap;

use curator_test::Tree;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::support::*;

const PATHS: [&str; 4] = ["/t/a", "/t/b", "/t/a/x", "/t/b/y"];

/// The model's name for whichever session the client has.
const SESSION: SessionId = SessionId(1);

/// Nodes by their paths without protection and number. Every numbered create has a name of its own.
#[derive(Debug, Default, PartialEq)]
struct View(BTreeMap<String, Entry>);

#[derive(Debug, PartialEq)]
struct Entry {
    data: Bytes,
    version: i32,
    is_ephemeral: bool,
}

impl View {
    fn of(model: &Tree) -> Self {
        let (mut view, root) = (Self::default(), path("/t"));
        model.nodes().filter(|(at, _)| at.is_within(&root)).for_each(|(at, it)| view.add(at, it));
        view
    }

    /// The real tree, once no node of a session other than `current` is in it.
    async fn read(zk: &Curator, current: SessionId) -> Option<Self> {
        let (mut view, mut left) = (Self::default(), vec![path("/t")]);
        while let Some(at) = left.pop() {
            let node = zk.get(&at).await.ok()?;
            if node.stat.ephemeral_owner.is_some_and(|owner| owner != current) {
                return None;
            }
            left.extend(
                zk.children(&at).await.ok()?.names.iter().map(|name| at.child(name).unwrap()),
            );
            view.add(&at, node);
        }
        Some(view)
    }

    fn add(&mut self, at: &ZPath, Node { data, stat }: Node) {
        let name = ops::unprotected_name(at.name()).split('#').next().unwrap();
        let suffix = if at.contains('#') { "#" } else { "" };
        let entry =
            Entry { data, version: stat.version, is_ephemeral: stat.ephemeral_owner.is_some() };
        let key = format!("{}{suffix}", at.parent().unwrap().child(name).unwrap());
        assert_eq!(self.0.insert(key, entry), None, "{at} was made twice");
    }
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Create(CreateMode),
    Set(Version),
    Delete(Version),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    /// Protected if it is numbered, and otherwise idempotent or quiet.
    Careful,
    Commit,
    CommitOnce,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The connection is cut, and the write follows at once.
    Cut,
    LostRequest,
    LostReply,
}

#[derive(Clone, Debug)]
struct Step {
    /// A transaction has all of them, and any other form the first.
    changes: Vec<(&'static str, Change)>,
    form: Form,
    fault: Fault,
    /// The session expires during the fault or, without one, before the write.
    expires: bool,
}

fn steps(forms: &'static [Form]) -> impl Strategy<Value = Vec<Step>> {
    use CreateMode::{Ephemeral, EphemeralSequential, Persistent, PersistentSequential};
    use proptest::collection::vec;
    use proptest::sample::select;
    let version =
        || select(&[Version::Any, Version::Any, Version::Exactly(0), Version::Exactly(1)]);
    let mode =
        select(&[Persistent, Persistent, PersistentSequential, Ephemeral, EphemeralSequential]);
    let change = prop_oneof![
        mode.prop_map(Change::Create),
        version().prop_map(Change::Set),
        version().prop_map(Change::Delete)
    ];
    let fault =
        select(&[Fault::None, Fault::Cut, Fault::LostRequest, Fault::LostReply, Fault::LostReply]);
    let step =
        (vec((select(&PATHS), change), 1..3), select(forms), fault, proptest::bool::weighted(0.25));
    vec(
        step.prop_map(|(changes, form, fault, expires)| Step { changes, form, fault, expires }),
        4..10,
    )
}

impl Step {
    fn ops(&self, number: usize) -> Vec<Op> {
        let count = if matches!(self.form, Form::Plain | Form::Careful) { 1 } else { usize::MAX };
        let op = |(index, &(at, change)): (usize, &(&str, Change))| {
            let data = Bytes::from(format!("{number}.{index}"));
            match change {
                Change::Create(mode) => {
                    let at = if mode.is_sequential() {
                        format!("{at}{number}.{index}#")
                    } else {
                        at.to_owned()
                    };
                    let mut node = NewNode::new(&at, mode).unwrap();
                    node.data = data;
                    Op::Create(node)
                }
                Change::Set(version) => Op::Set(path(at), data, version),
                Change::Delete(version) => Op::Delete(path(at), version),
            }
        };
        self.changes.iter().enumerate().take(count).map(op).collect()
    }

    async fn write(&self, zk: &Curator, ops: &[Op]) -> Result<()> {
        let all = ops.iter().cloned().fold(zk.transaction(), Transaction::op);
        let is_careful = self.form == Form::Careful;
        match (self.form, ops[0].clone()) {
            (Form::Commit, _) => all.commit().await.map(drop),
            (Form::CommitOnce, _) => all.commit_once().await.map(drop),
            (_, Op::Create(node)) => {
                let create = zk.create(node.path()).mode(node.mode()).data(node.data.clone());
                match (is_careful, node.mode().is_sequential()) {
                    (true, true) => create.protected(),
                    (true, false) => create.idempotent(),
                    (false, _) => create,
                }
                .await
                .map(drop)
            }
            (_, Op::Set(at, data, version)) => {
                let set = zk.set(at, data).version(version);
                if is_careful { set.idempotent() } else { set }.await.map(drop)
            }
            (_, Op::Delete(at, version) | Op::Check(at, version)) => {
                let delete = zk.delete(at).version(version);
                if is_careful { delete.quiet() } else { delete }.await
            }
        }
    }

    fn predict(&self, tree: &Tree, ops: &[Op]) -> Result<Tree, ErrorKind> {
        let mut tree = tree.clone();
        let is_quiet = self.form == Form::Careful && matches!(ops[0], Op::Delete(..));
        match tree.commit(SESSION, ops).map_err(|error| error.kind()) {
            Err(kind) if !(is_quiet && kind == ErrorKind::NoNode) => Err(kind),
            _ => Ok(tree),
        }
    }

    /// The table in the manual, for a client that has no rival and does reach a server again.
    fn may_be_unknown(&self, has_slots: bool) -> bool {
        let is_once = matches!(self.form, Form::Careful | Form::CommitOnce) && has_slots;
        self.fault != Fault::None && !is_once
    }
}

async fn play(site: Site, steps: Vec<Step>) {
    let (zk, observer) = (site.client().await, site.rival().await);
    zk.create("/t/a/x").with_parents().await.unwrap();
    zk.create("/t/b").await.unwrap();
    let read = async || {
        // This also shows the client the latest zxid.
        zk.sync("/").await.unwrap();
        let session = site.session().id;
        curator_test::eventually_some("old sessions are gone", async || {
            View::read(&observer, session).await
        })
        .await
    };
    let mut before = Tree::default();
    let create = |at| Op::Create(NewNode::new(at, CreateMode::Persistent).unwrap());
    before.commit(SESSION, &["/t", "/t/a", "/t/a/x", "/t/b"].map(create)).unwrap();
    assert_eq!(read().await, View::of(&before));
    for (number, step) in steps.iter().enumerate() {
        let (ops, session) = (step.ops(number), zk.session());
        let writes = site.writes_of("/t/");
        let (write, expire) = (step.write(&zk, &ops), async {
            if step.expires {
                site.expire().await;
            }
        });
        let result = match step.fault {
            Fault::None => {
                expire.await;
                if step.expires {
                    session.ended().await;
                }
                write.await
            }
            Fault::Cut => {
                site.proxy.cut();
                expire.await;
                write.await
            }
            Fault::LostRequest => {
                site.with_outage(site.proxy.on(writes).cut(), write, expire).await
            }
            Fault::LostReply => {
                site.with_outage(site.proxy.on(writes).lose_reply(), write, expire).await
            }
        };
        let after = read().await;

        // If the session ended, the write may have come before that or after it.
        let ended = session.end_reason().is_some();
        let settle = |mut tree: Tree| {
            if ended {
                tree.end_session(SESSION);
            }
            tree
        };
        let untouched = settle(before.clone());
        let once = [step.predict(&before, &ops).map(settle), step.predict(&untouched, &ops)];
        let applied = once.iter().flatten().find(|&tree| View::of(tree) == after);
        let (is_applied, is_untouched) = (applied.is_some(), View::of(&untouched) == after);
        let is_right = match &result {
            Ok(()) => is_applied,
            Err(error) if error.may_have_written() => {
                (is_applied || is_untouched) && step.may_be_unknown(site.is_wire)
            }
            Err(error) => {
                is_untouched
                    && error.outcome() == Outcome::Refused
                    && once.iter().any(|it| it.as_ref().err() == Some(&error.kind()))
            }
        };
        assert!(
            is_right,
            "{step:?}\ngave {result:?}\nbefore: {:?}\nafter: {after:?}",
            View::of(&before)
        );
        before = applied.unwrap_or(&untouched).clone();
    }
    zk.close().await;
}

fn check(cases: u32, forms: &'static [Form], site: impl AsyncFn() -> Site) {
    let config = ProptestConfig { max_shrink_iters: 32, ..curator_test::proptest_config(cases) };
    let outcome = TestRunner::new(config).run(&steps(forms), |steps| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { play(site().await, steps).await });
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn each_write_happens_once_or_not_at_all() {
    check(32, &[Form::Plain, Form::Careful, Form::Commit, Form::CommitOnce], Site::new);
}

#[cfg(feature = "zookeeper-async")]
#[test]
fn each_write_happens_once_or_not_at_all_on_zookeeper_async() {
    check(12, &[Form::Plain, Form::Careful], Site::on_zookeeper_async);
}
