//! Several writes that happen together or not at all.

mod atomically;
mod conditions;
mod multi;

use std::fmt;
use std::sync::Arc;

pub use atomically::Draft;
pub(crate) use conditions::{new_child_probe, next_sequence_number};
use multi::{Multi, Sent};

use crate::call::{Call, Options, call_options};
use crate::once::Once;
use crate::schema::Access;
use crate::{
    Bytes, CreateMode, Curator, Error, ErrorKind, IntoData, NewNode, Op, OpResult, Outcome,
    Pending, Receipts, Result, Version, ZPath,
};

impl Curator {
    /// Starts a transaction.
    pub fn transaction(&self) -> Transaction {
        let options = Options::new(self);
        Transaction {
            options,
            ops: Ok(Vec::new()),
            upserts: Vec::new(),
            guards: Vec::new(),
            compressed: None,
            receipts: None,
            spare: None,
            needs_slot: false,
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
    /// The positions of the sets that create their node if it is missing.
    upserts: Vec<usize>,
    guards: Vec<Guard>,
    compressed: Option<bool>,
    receipts: Option<Result<Receipts>>,
    spare: Option<(ZPath, Bytes)>,
    needs_slot: bool,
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
        let op = NewNode::new(path, mode).map(|mut node| {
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

    /// Sets a node's data or, if the node is missing, creates it and any missing parents within the
    /// same transaction. They are persistent, with the provider's ACL.
    ///
    /// Its result is `Set` or `Created`. Finding a node missing costs two more round trips.
    pub fn create_or_set(mut self, path: impl AsRef<str>, data: impl IntoData) -> Self {
        self.upserts.extend(self.ops.as_ref().map(Vec::len));
        self.set(path, data)
    }

    /// Sets the data of a node that has this version.
    pub fn set_if(
        self,
        path: impl AsRef<str>,
        data: impl IntoData,
        version: impl Into<Version>,
    ) -> Self {
        self.push(ZPath::new(path).map(|path| Op::Set(path, data.into_data(), version.into())))
    }

    /// Deletes a node.
    pub fn delete(self, path: impl AsRef<str>) -> Self {
        self.delete_if(path, Version::Any)
    }

    /// Deletes a node that has this version.
    pub fn delete_if(self, path: impl AsRef<str>, version: impl Into<Version>) -> Self {
        self.push(ZPath::new(path).map(|path| Op::Delete(path, version.into())))
    }

    /// Requires a node to exist, with this version.
    pub fn check(self, path: impl AsRef<str>, version: impl Into<Version>) -> Self {
        self.push(ZPath::new(path).map(|path| Op::Check(path, version.into())))
    }

    /// Adds any operation, such as a create with an ACL of its own.
    pub fn op(self, op: Op) -> Self {
        self.push(Ok(op))
    }

    /// The operations so far, with their data not yet compressed.
    ///
    /// # Errors
    /// That of the first operation that was invalid.
    pub fn ops(&self) -> Result<&[Op]> {
        self.ops.as_deref().map_err(Error::clone)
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

    /// Makes the transaction depend on a lock. It is sent only if `is_held` returns `true`, and the
    /// server applies it only if `node` exists. Otherwise the error is [`ErrorKind::GuardLost`].
    /// That is also the error if the session of a pinned view ends.
    ///
    /// The check of `node` adds no result, and does not shift the positions of the other
    /// operations.
    pub fn guarded_by(
        mut self,
        node: ZPath,
        is_held: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        self.guards.push(Guard { node, is_held: Arc::new(is_held) });
        self
    }

    /// Keeps the slot of an exactly-once commit in the folder at `path`, in place of `/_receipts` in
    /// the view's namespace. The folder is made as a container if it is missing.
    pub fn receipts_in(self, path: impl AsRef<str>) -> Self {
        Self { receipts: Some(Receipts::in_folder(path)), ..self }
    }

    /// Keeps the slot of an exactly-once commit where `receipts` says.
    pub fn receipts(self, receipts: &Receipts) -> Self {
        Self { receipts: Some(Ok(receipts.clone())), ..self }
    }

    /// Offers the caller's own `node` as the write slot, in case the client may not create one. A
    /// lock's guard uses this to find out about a lost reply even if it has permissions only on the
    /// lock's path.
    ///
    /// If the node is used, each commit sets it to `data` again, which wakes its watchers. It is
    /// used only while it has that data. No other node may ever be created under the same name.
    pub fn spare_slot(self, node: ZPath, data: Bytes) -> Self {
        Self { spare: Some((node, data)), ..self }
    }

    /// Queues the transaction now.
    ///
    /// If the reply is lost, the outcome is unknown; [`commit_once`](Self::commit_once) avoids
    /// that. A [guarded](Self::guarded_by) transaction is always committed as by `commit_once`.
    ///
    /// # Cancel safety
    /// A transaction that has been sent may still be applied.
    pub fn commit(self) -> Pending<Vec<OpResult>> {
        let is_once = !self.guards.is_empty();
        self.run(is_once, |call, multi, sent| async move {
            match sent {
                Sent::Plain(results) => Ok(results),
                Sent::Once(mut commit) => commit.all_results(&call, &multi.ops).await,
            }
            .map(|results| multi.for_caller(results))
        })
    }

    /// Queues the transaction now, and applies it [exactly once](crate#writes-and-lost-replies) even
    /// if replies are lost. The outcome stays unknown only if no server can be asked before the
    /// deadline or the last retry.
    ///
    /// A result is `None` only if the reply was lost and its node has changed again since.
    ///
    /// # Cancel safety
    /// A transaction that has been sent may still be applied, until the client has deleted its slot
    /// in the background.
    pub fn commit_once(self) -> Pending<Vec<Option<OpResult>>> {
        self.run(true, |call, multi, sent| async move {
            Ok(multi.for_caller(match sent {
                Sent::Plain(results) => results.into_iter().map(Some).collect(),
                Sent::Once(mut commit) => commit.results(&call, &multi.ops).await,
            }))
        })
    }

    /// As [`commit_once`](Self::commit_once), without results.
    fn apply_once(self) -> Pending<()> {
        self.run(true, |_, _, _| async { Ok(()) })
    }

    /// Applies the transaction. `present` then turns what was sent into the caller's result.
    fn run<T, F>(
        self,
        is_once: bool,
        present: impl FnOnce(Call, Multi, Sent) -> F + Send + 'static,
    ) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let Self { options, ops, upserts, guards, compressed, receipts, spare, needs_slot } = self;
        let root = Ok(ZPath::root());
        let pending = options.run("transaction", root, move |mut call, root| async move {
            let (mut ops, receipts) = (ops?, receipts.transpose()?);
            for (index, op) in ops.iter_mut().enumerate() {
                prepare(&call, op, compressed)
                    .map_err(|error| error.with_operation(Some(index)))?;
            }
            if let Some(lost) = guards.iter().find(|guard| !(guard.is_held)()) {
                return Err(
                    Error::new(ErrorKind::GuardLost, Outcome::NotSent).with_path(lost.node.clone())
                );
            }
            let once = is_once.then(|| {
                // The slot must stay out of the lock's folder, where any child counts as a
                // contender.
                let lock = guards.first().and_then(|guard| guard.node.parent());
                let written = lock.or_else(|| ops.first().map(Once::anchor));
                Once { spare, needs_slot, ..Once::new(receipts, &written.unwrap_or(root)) }
            });
            let mut multi = Multi::new(guards.into_iter().map(|guard| guard.node), ops, upserts);
            match multi.commit(&mut call, once.as_ref()).await {
                Ok(sent) => present(call, multi, sent).await,
                Err(error) => Err(multi.explain(error)),
            }
        });
        pending.started()
    }
}

/// Awaiting a transaction is the same as awaiting [`commit`](Transaction::commit).
impl IntoFuture for Transaction {
    type Output = Result<Vec<OpResult>>;
    type IntoFuture = Pending<Vec<OpResult>>;

    fn into_future(self) -> Self::IntoFuture {
        self.commit()
    }
}

impl Receipts {
    /// Applies `transaction` [exactly once](Transaction::commit_once). It returns no results, which
    /// saves looking them up after a lost reply.
    pub async fn commit(&self, transaction: Transaction) -> Result<()> {
        transaction.receipts(self).apply_once().await
    }

    /// As [`commit`](Self::commit), but if the client can make no slot, it sends nothing and
    /// returns `false`.
    pub async fn try_commit(&self, mut transaction: Transaction) -> Result<bool> {
        transaction.needs_slot = true;
        Ok(crate::unless(ErrorKind::Unsupported, self.commit(transaction).await)?.is_some())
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
