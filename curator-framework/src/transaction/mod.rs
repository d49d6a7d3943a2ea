//! Several writes that happen together or not at all.

mod once;
mod receipt;

use std::fmt;
use std::sync::Arc;

pub(crate) use receipt::Sweeps;

use crate::call::{Call, Options, call_options};
use crate::lookup::{Lookup, Verdict, Write};
use crate::ops::make_namespace;
use crate::schema::Access;
use crate::{
    CreateMode, Curator, Error, ErrorKind, IntoData, NewNode, Op, OpResult, Outcome, Pending,
    Reply, Result, Session, Version, ZPath,
};

impl Curator {
    /// Starts a transaction.
    pub fn transaction(&self) -> Transaction {
        let options = Options::new(self);
        Transaction {
            options,
            ops: Ok(Vec::new()),
            guards: Vec::new(),
            compressed: None,
            receipts: None,
        }
    }
}

/// Writes and checks that are applied in order, all or none.
///
/// ```
/// # use curator_framework::Curator;
/// # async fn run(zk: Curator) -> curator_framework::Result<()> {
/// # for _ in 0..7 { zk.set("/epoch", "").await?; }
/// let results = zk
///     .transaction()
///     .check("/epoch", 7)
///     .create("/orders/17", "new")
///     .delete("/drafts/17")
///     .commit()
///     .await?;
/// # Ok(())
/// # }
/// # let nodes = [("/epoch", ""), ("/orders", ""), ("/drafts/17", "")];
/// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
/// # curator_test::run_example(&nodes, start);
/// ```
///
/// There is one result for each operation. If one fails, the error has its
/// [position](Error::operation) and its path.
#[doc(alias = "multi", alias = "CuratorMultiTransaction")]
#[derive(Clone, Debug)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    options: Options,
    ops: Result<Vec<Op>>,
    guards: Vec<Guard>,
    compressed: Option<bool>,
    receipts: Option<Result<ZPath>>,
}

#[derive(Clone)]
struct Guard {
    node: ZPath,
    is_held: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.node).finish()
    }
}

impl Transaction {
    call_options!();

    /// Creates a persistent node, with the provider's ACL.
    pub fn create(self, path: impl AsRef<str>, data: impl IntoData) -> Self {
        self.create_as(path, data, CreateMode::Persistent)
    }

    /// Creates a node of any mode, with the provider's ACL.
    pub fn create_as(self, path: impl AsRef<str>, data: impl IntoData, mode: CreateMode) -> Self {
        let op = NewNode::new(path.as_ref(), mode).map(|mut node| {
            node.data = data.into_data();
            node.acl = self.options.zk.default_acl(node.path());
            Op::Create(node)
        });
        self.push(op)
    }

    /// Sets a node's data.
    pub fn set(self, path: impl AsRef<str>, data: impl IntoData) -> Self {
        self.set_if(path, data, Version::Any)
    }

    /// Sets the data of a node that has this version.
    pub fn set_if(
        self,
        path: impl AsRef<str>,
        data: impl IntoData,
        version: impl Into<Version>,
    ) -> Self {
        self.push(
            ZPath::new(path.as_ref()).map(|path| Op::Set(path, data.into_data(), version.into())),
        )
    }

    /// Deletes a node.
    pub fn delete(self, path: impl AsRef<str>) -> Self {
        self.delete_if(path, Version::Any)
    }

    /// Deletes a node that has this version.
    pub fn delete_if(self, path: impl AsRef<str>, version: impl Into<Version>) -> Self {
        self.push(ZPath::new(path.as_ref()).map(|path| Op::Delete(path, version.into())))
    }

    /// Requires a node to exist, with this version.
    pub fn check(self, path: impl AsRef<str>, version: impl Into<Version>) -> Self {
        self.push(ZPath::new(path.as_ref()).map(|path| Op::Check(path, version.into())))
    }

    /// Adds any operation, such as a create with an ACL of its own.
    pub fn op(self, op: Op) -> Self {
        self.push(Ok(op))
    }

    fn push(mut self, op: Result<Op>) -> Self {
        self.ops = self.ops.and_then(|mut ops| {
            ops.push(op.map_err(|error| error.with_operation(Some(ops.len())))?);
            Ok(ops)
        });
        self
    }

    /// Compresses the data of every operation.
    pub fn compressed(self) -> Self {
        Self { compressed: Some(true), ..self }
    }

    /// Stores all data as it is, even if the client compresses everything.
    pub fn uncompressed(self) -> Self {
        Self { compressed: Some(false), ..self }
    }

    /// Commits only while `node` exists, and starts only if `is_held` says so. Otherwise the error is
    /// [`ErrorKind::GuardLost`], as it is when the session of a pinned view ends.
    ///
    /// This is how a lock guards writes. The check has no result and no position of its own.
    pub fn guarded_by(
        mut self,
        node: ZPath,
        is_held: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        self.guards.push(Guard { node, is_held: Arc::new(is_held) });
        self
    }

    /// Where [`commit_once`](Self::commit_once) puts its receipt, in place of `/_receipts` in the
    /// view's namespace. The node is made as a container if it is missing.
    pub fn receipts_in(self, path: impl AsRef<str>) -> Self {
        Self { receipts: Some(ZPath::new(path.as_ref())), ..self }
    }

    /// Queues the transaction now.
    ///
    /// After a lost reply it is repeated if the tree shows that it was not applied. Otherwise its
    /// outcome is unknown; [`commit_once`](Self::commit_once) avoids that.
    ///
    /// # Cancel safety
    /// A transaction that has left may still commit.
    pub fn commit(self) -> Pending<Vec<OpResult>> {
        self.run(|mut call, multi, _| async move {
            multi.commit(&mut call, &multi).await.map_err(|error| multi.explain(error, 0))
        })
    }

    /// Queues the transaction now, and applies it exactly once even if replies are lost.
    ///
    /// It also creates a receipt node, whose presence settles a lost reply in any later session, and
    /// which is deleted in the background. A request that is lost on its way is fenced off by a
    /// tombstone in the receipt's place. Tombstones, and receipts left by a crash, are deleted by
    /// later calls once their [lifetime](crate::CuratorBuilder::receipt_lifetime) is over. The
    /// outcome stays unknown only if no server can be asked before the deadline or the last retry.
    ///
    /// A result is `None` only if the reply was lost and its node has changed again since.
    ///
    /// # Cancel safety
    /// A transaction that has left may still commit. Its receipt is deleted all the same.
    pub fn commit_once(self) -> Pending<Vec<Option<OpResult>>> {
        self.run(once::commit)
    }

    fn run<T, F>(self, body: impl FnOnce(Call, Multi, ZPath) -> F + Send + 'static) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let Self { options, ops, guards, compressed, receipts } = self;
        let pending = options.run("transaction", Ok(ZPath::root()), move |call, _| async move {
            let mut ops = ops?;
            for (index, op) in ops.iter_mut().enumerate() {
                prepare(&call, op, compressed)
                    .map_err(|error| error.with_operation(Some(index)))?;
            }
            if let Some(lost) = guards.iter().find(|guard| !(guard.is_held)()) {
                return Err(
                    Error::new(ErrorKind::GuardLost, Outcome::NotSent).with_path(lost.node.clone())
                );
            }
            let checks = guards.iter().map(|guard| Op::Check(guard.node.clone(), Version::Any));
            let multi = Multi { ops: checks.chain(ops).collect(), guards: guards.len() };
            body(call, multi, receipts.unwrap_or_else(|| ZPath::new("/_receipts"))?).await
        });
        pending.started()
    }
}

/// Checks `op` against the schemas, and compresses its data.
fn prepare(call: &Call, op: &mut Op, compressed: Option<bool>) -> Result<()> {
    match &*op {
        Op::Create(node) => call.check_create(node)?,
        Op::Set(path, data, _) => call.check(path, Access::Set(data))?,
        Op::Delete(path, _) => call.check(path, Access::Delete)?,
        Op::Check(..) => {}
    }
    let path = op.path().clone();
    if let Op::Create(NewNode { data, .. }) | Op::Set(_, data, _) = op {
        *data = call.zk.pack(&path, std::mem::take(data), compressed)?;
    }
    Ok(())
}

/// A transaction as it is sent: the guards' checks, and then the caller's operations.
struct Multi {
    ops: Vec<Op>,
    guards: usize,
}

impl Multi {
    /// Runs `write`, which sends this, and makes the namespace if that is what it lacks.
    async fn commit<W: Write>(&self, call: &mut Call, write: &W) -> Result<W::Output> {
        let mut has_made_namespace = false;
        loop {
            match call.write(write).await {
                Err(error) if !has_made_namespace && self.may_lack_namespace(&error) => {
                    make_namespace(call, error).await?;
                    has_made_namespace = true;
                }
                result => return result,
            }
        }
    }

    fn may_lack_namespace(&self, error: &Error) -> bool {
        let is_culprit = |op: &Op| match op {
            Op::Create(node) => node.parent().is_some_and(|parent| parent.is_root()),
            other => other.path().is_root(),
        };
        error.kind() == ErrorKind::NoNode
            && self.ops.iter().any(|op| Some(op.path()) == error.path() && is_culprit(op))
    }

    /// Puts an error into the caller's terms, given how many operations went before the guards.
    fn explain(&self, error: Error, hidden: usize) -> Error {
        let index = error.operation().and_then(|index| index.checked_sub(hidden));
        let lost_guard = match error.kind() {
            ErrorKind::NoNode => index.filter(|&index| index < self.guards),
            ErrorKind::SessionLost => (self.guards > 0).then_some(0),
            _ => None,
        };
        let error = error.with_operation(index.and_then(|index| index.checked_sub(self.guards)));
        let Some(guard) = lost_guard else { return error };
        let lost = Error::new(ErrorKind::GuardLost, error.outcome())
            .with_path(self.ops[guard].path().clone());
        lost.with_source(error)
    }
}

impl Write for Multi {
    type Reply = Vec<OpResult>;
    type Output = Vec<OpResult>;

    fn send(&self, session: &Session) -> Reply<Vec<OpResult>> {
        session.multi(self.ops.clone())
    }

    fn output(&self, mut results: Vec<OpResult>) -> Vec<OpResult> {
        results.split_off(self.guards)
    }

    /// It is all or none, so one operation that left no trace speaks for the rest.
    async fn settle(&self, lookup: &Lookup) -> Result<Verdict<Vec<OpResult>>> {
        const WITNESSES: usize = 8;
        for op in self.ops.iter().filter(|op| !matches!(op, Op::Check(..))).take(WITNESSES) {
            if lookup.shows_no_trace(op).await? {
                return Ok(lookup.absent(false));
            }
        }
        Ok(Verdict::Unclear)
    }
}
