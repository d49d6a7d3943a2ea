//! Works out what an import would change, without changing anything.

use std::fmt;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use futures::TryStreamExt;

use super::acl::{granted, is_same, opens_up};
use super::contents::{Stored, fetch};
use super::export::export;
use super::format::{Entry, Reader, unreadable};
use super::work::{Action, Step, Work};
use super::{BATCH_BYTES, BATCH_NODES, apply};
use crate::transaction::next_sequence_number;
use crate::{Acl, Curator, Error, ErrorKind, Identity, Permissions, Result, ZPath, unless};

/// How far one import raises sequence counters in all. Each step costs a create and a delete.
const MAX_COUNTER_STEPS: u32 = 100_000;

/// Recreates an [export](export()) at a path, in two stages.
///
/// [`plan`](Self::plan) reads the whole file and compares it with the nodes that exist. It writes
/// nothing, so it is also a dry run. [`Plan::apply`] then reads the file again and writes in batches.
///
/// - A node that exists with the same data and ACL is kept, so an import can be repeated. Nodes that
///   are not in the file are never deleted.
/// - Data is never stored under a wider ACL than the file gives it, and no existing ACL is widened.
///   There is one exception. If a node's ACL might stop the import from writing the node or its
///   children, the importer's own login is added to that ACL until the import ends.
/// - Every node is created as persistent, since the servers do not show which nodes are containers
///   or have a TTL.
/// - The server numbers a sequential node by counting the children ever created under its parent.
///   The import raises that count past the highest imported number, so that new nodes sort after
///   the imported ones. If that would take too long, the parent is listed in
///   [`Plan::counters_left_behind`].
#[derive(Clone, Debug)]
#[must_use = "an import does nothing until it is planned and applied"]
pub struct Import {
    zk: Curator,
    top: ZPath,
    overwrite: bool,
}

/// The changes that an [`Import`] would make. It holds a few bytes for each node.
#[must_use = "a plan does nothing until it is applied"]
pub struct Plan<F> {
    pub(super) file: F,
    pub(super) work: Work,
}

impl Import {
    /// An import whose top node goes to `path`. The parent of `path` must exist.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`].
    pub fn new(zk: &Curator, path: impl AsRef<str>) -> Result<Self> {
        Ok(Self { zk: zk.clone(), top: ZPath::new(path)?, overwrite: false })
    }

    /// Replaces the data and ACLs of nodes that differ, unless that would widen an ACL.
    pub fn overwrite(self) -> Self {
        Self { overwrite: true, ..self }
    }

    /// Plans the import of `file`, which must not change until the plan is dropped.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if the file is cut short or malformed, and those of reading the
    /// nodes that exist. Conflicts are no error here: see [`Plan::check`].
    pub async fn plan<F: Read + Seek>(self, mut file: F) -> Result<Plan<F>> {
        entries(&mut file)?.try_for_each(|entry| entry.map(drop))?;
        let mut planner = Planner::start(self).await?;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for entry in entries(&mut file)? {
            let entry = entry?;
            bytes += entry.data.len();
            batch.push(entry);
            if batch.len() == BATCH_NODES || bytes >= BATCH_BYTES {
                planner.add(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        planner.add(batch).await?;
        Ok(Plan { file, work: planner.finish().await? })
    }

    /// Plans a copy of the tree at `path` on `source`, which may be another ensemble's client.
    ///
    /// The tree is first exported to `spool`, an empty file. So nothing is written unless the whole
    /// source could be read, and a tree can be copied to a path within itself.
    ///
    /// # Errors
    /// Those of [`export()`] and of [`plan`](Self::plan).
    pub async fn plan_copy<F: Read + Write + Seek>(
        self,
        source: &Curator,
        path: impl AsRef<str>,
        spool: F,
    ) -> Result<Plan<F>> {
        let (mut lines, mut spool) = (export(source, path), BufWriter::new(spool));
        while let Some(line) = lines.try_next().await? {
            writeln!(spool, "{line}").map_err(unreadable)?;
        }
        self.plan(spool.into_inner().map_err(|error| unreadable(error.into_error()))?).await
    }
}

impl<F: Read + Seek> Plan<F> {
    /// How many nodes get `action`.
    pub fn count(&self, action: Action) -> usize {
        self.work.steps.iter().filter(|step| step.action == action).count()
    }

    /// Each node's path, and what is done about it.
    ///
    /// # Errors
    /// If the file can no longer be read.
    pub fn actions(&mut self) -> Result<impl Iterator<Item = Result<(ZPath, Action)>>> {
        let Work { top, steps, .. } = &self.work;
        let steps = entries(&mut self.file)?.zip(steps);
        Ok(steps.map(|(entry, step)| Ok((top.join(&entry?.path), step.action))))
    }

    /// The parents whose sequence counter will not be raised past their imported children, because
    /// one import raises counters by at most 100,000 in all. Under these parents, new sequential
    /// children will sort before the imported ones.
    pub fn counters_left_behind(&self) -> &[ZPath] {
        &self.work.counters_left_behind
    }

    /// Whether the plan can be applied. The servers may still refuse a write, as for a quota.
    ///
    /// # Errors
    /// [`ErrorKind::NodeExists`] for the first [`Action::Conflict`], or [`ErrorKind::TooLarge`] for
    /// a node that fits in no request. [`ErrorKind::NoAuth`] if an imported ACL would shut this
    /// client out before it is done, and the client has no login that could be added to that ACL.
    pub fn check(&self) -> Result<()> {
        self.work.refusal.clone().map_or(Ok(()), Err)
    }

    /// Makes the changes, and calls `progress` with the number of nodes that are done.
    ///
    /// # Errors
    /// Those of [`check`](Self::check), before anything is changed, and those of any write. A node
    /// that somebody has created or changed since the plan is not overwritten.
    ///
    /// # Cancel safety
    /// An import that fails or is dropped leaves the batches that it has written. Run it again with
    /// [`overwrite`](Import::overwrite) to finish it, and to remove the importer's login from the
    /// ACLs.
    pub async fn apply(mut self, progress: impl FnMut(usize)) -> Result<()> {
        self.check()?;
        apply::run(&self.work, entries(&mut self.file)?, progress).await
    }
}

impl<F> fmt::Debug for Plan<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Work { top, steps, .. } = &self.work;
        f.debug_struct("Plan").field("path", top).field("nodes", &steps.len()).finish()
    }
}

fn entries<F: Read + Seek>(file: &mut F) -> Result<Reader<BufReader<&mut F>>> {
    file.rewind().map_err(unreadable)?;
    Ok(Reader::new(BufReader::new(file)))
}

struct Planner {
    work: Work,
    overwrite: bool,
    /// The latest node and its ancestors, from the top down. The permissions that the import needs
    /// on a node are known only when all its children have been seen, so they are worked out in
    /// `leave`.
    branch: Vec<Level>,
    counter_steps_left: u32,
    /// The first node whose ACL has to admit the importer.
    first_protected: Option<ZPath>,
}

struct Level {
    path: ZPath,
    step: usize,
    /// What the file's ACL lets everybody do.
    public: Permissions,
    /// What the import must be allowed to do once the node has that ACL.
    needed: Permissions,
    /// The number that the node's next sequential child would get after the import.
    counter: u32,
    /// One more than the highest number among the imported children. `counter` must be raised to
    /// this.
    least_counter: u32,
}

impl Planner {
    async fn start(Import { zk, top, overwrite }: Import) -> Result<Self> {
        if let Some(parent) = top.parent().filter(|parent| !parent.is_root())
            && let Some(None) = unless(ErrorKind::NoAuth, zk.exists(&parent).await)?
        {
            let detail = "create it first, with the ACL that it should have";
            return Err(Error::not_sent(ErrorKind::NoNode, detail).with_path(parent));
        }
        let (steps, counters, counters_left_behind) = Default::default();
        Ok(Self {
            work: Work { zk, top, steps, counters, counters_left_behind, refusal: None },
            overwrite,
            branch: Vec::new(),
            counter_steps_left: MAX_COUNTER_STEPS,
            first_protected: None,
        })
    }

    async fn add(&mut self, mut batch: Vec<Entry>) -> Result<()> {
        batch.iter_mut().for_each(|entry| entry.path = self.work.top.join(&entry.path));
        // There is no need to look below a node that is missing.
        let is_new = |level: &&Level| self.work.steps[level.step].action == Action::Create;
        let missing = self.branch.iter().find(is_new).map(|level| level.path.clone());
        let may_exist = |path: &ZPath| missing.as_ref().is_none_or(|above| !path.is_within(above));
        let paths = batch.iter().map(|entry| entry.path.clone()).filter(may_exist).collect();
        let mut existing = fetch(&self.work.zk, paths);
        for entry in batch {
            let found = if may_exist(&entry.path) { existing.try_next().await? } else { None };
            let (step, stored) = match found.map(|(_, stored)| stored) {
                Some(Err(error)) if error.kind() == ErrorKind::NoAuth => (self.skip(&entry), None),
                found => {
                    let stored = unless(ErrorKind::NoNode, found.transpose())?.flatten();
                    (self.step(&entry, stored.as_ref()), stored)
                }
            };
            self.enter(entry, step, stored);
        }
        Ok(())
    }

    fn enter(&mut self, entry: Entry, step: Step, stored: Option<Stored>) {
        while let Some(level) = self.branch.pop_if(|level| !entry.path.is_within(&level.path)) {
            self.leave(level);
        }
        if let Some(parent) = self.branch.last_mut() {
            if step.action == Action::Create {
                parent.needed |= Permissions::CREATE;
                parent.counter += 1;
            }
            let next = sequence_number(entry.path.name()).map_or(0, |number| number + 1);
            parent.least_counter = parent.least_counter.max(next);
        }
        self.branch.push(Level {
            step: self.work.steps.len(),
            public: granted(&entry.acl, &Identity::ANYONE),
            needed: step.data_version.map_or(Permissions::empty(), |_| Permissions::WRITE),
            counter: stored.map_or(0, |stored| next_sequence_number(&stored.stat)),
            least_counter: 0,
            path: entry.path,
        });
        self.work.steps.push(step);
    }

    fn step(&mut self, entry: &Entry, stored: Option<&Stored>) -> Step {
        let mut step = Step::new(Action::Create);
        if let Some(Stored { data, acl, stat }) = stored {
            let same_acl = is_same(acl, &entry.acl);
            step.data_version = (*data != entry.data).then_some(stat.version);
            step.acl_version = (same_acl == Some(false)).then_some(stat.aversion);
            let differs = step.data_version.is_some() || step.acl_version.is_some();
            let conflict = if stat.ephemeral_owner.is_some() {
                Some("it is ephemeral, and would vanish with its session")
            } else {
                differs.then(|| self.obstacle(acl, same_acl, &entry.acl)).flatten()
            };
            step.action = match conflict {
                Some(why) => {
                    self.refuse(ErrorKind::NodeExists, &entry.path, why);
                    Action::Conflict
                }
                None if differs => Action::Overwrite,
                None => Action::Keep,
            };
        }
        let size = apply::request_bytes(&self.work.zk, entry);
        let limit = self.work.zk.client().settings().max_request_bytes;
        if size > limit && (step.action == Action::Create || step.data_version.is_some()) {
            self.refuse(ErrorKind::TooLarge { size, limit }, &entry.path, "it fits no request");
        }
        step
    }

    /// The step for a node that we may not read. With overwriting on, it is skipped. An interrupted
    /// import may have created it, and it must not stop the second run from finishing.
    fn skip(&mut self, entry: &Entry) -> Step {
        if self.overwrite {
            return Step::new(Action::Skip);
        }
        self.refuse(ErrorKind::NodeExists, &entry.path, "it may not be read, so it may differ");
        Step::new(Action::Conflict)
    }

    /// Why a node that differs may not be replaced.
    fn obstacle(&self, old: &[Acl], is_same: Option<bool>, new: &[Acl]) -> Option<&'static str> {
        match is_same {
            _ if !self.overwrite => Some("its data or ACL differs, and overwriting is off"),
            None => Some("its ACL may differ, as the server hides the hashes from this user"),
            Some(false) if opens_up(old, new) => {
                Some("the new ACL would open it up; if that is meant, set the ACL first")
            }
            Some(_) => None,
        }
    }

    fn leave(&mut self, mut level: Level) {
        match level.least_counter.saturating_sub(level.counter) {
            0 => {}
            _ if self.work.steps[level.step].action == Action::Skip => {}
            gap if gap <= self.counter_steps_left => {
                self.counter_steps_left -= gap;
                level.needed |= Permissions::CREATE | Permissions::DELETE;
                self.work.counters.push((level.path.clone(), gap));
            }
            _ => self.work.counters_left_behind.push(level.path.clone()),
        }
        // Only the server knows which entries match this client, so we rely only on what
        // `world:anyone` may do.
        let step = &mut self.work.steps[level.step];
        let gets_acl = step.action == Action::Create || step.acl_version.is_some();
        if gets_acl && !level.public.contains(level.needed) {
            step.admits_importer = true;
            self.first_protected.get_or_insert(level.path);
        }
    }

    async fn finish(mut self) -> Result<Work> {
        while let Some(level) = self.branch.pop() {
            self.leave(level);
        }
        let zk = &self.work.zk;
        let retry = zk.client().retry().deadline(zk.default_deadline());
        let who_am_i = retry.run(|session| session.who_am_i());
        if let Some(path) = self.first_protected.take()
            // A server before 3.7 cannot list our identities. If we have no login, it refuses the
            // ACL later, during the import.
            && let Some(ids) = unless(ErrorKind::Unsupported, who_am_i.await)?
            && ids.iter().all(|identity| identity.scheme == "ip")
        {
            let why = "its ACL would shut out a client with no login before the import is done; log \
                       in as any user, who then has access until the import ends";
            self.refuse(ErrorKind::NoAuth, &path, why);
        }
        Ok(self.work)
    }

    fn refuse(&mut self, kind: ErrorKind, path: &ZPath, why: &str) {
        self.work.refusal.get_or_insert_with(|| {
            Error::not_sent(kind, why).with_detail("nothing was changed").with_path(path.clone())
        });
    }
}

/// The number in the ten digits that end a sequential node's name. Ten digits without a leading
/// zero are ignored, as they are more likely to be a Unix time.
fn sequence_number(name: &str) -> Option<u32> {
    let digits = name.get(name.len().checked_sub(10)?..)?;
    let is_number = digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| is_number)
}
