//! Looking for nodes that are open to anyone, below nodes that are not.

use std::collections::BTreeSet;

use curator_framework::{Curator, ErrorKind, Identity, Permissions, ZPath};
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, TryStreamExt};

use super::{Diagnosis, Finding};
use crate::Result;
use crate::admin::Admin;

const READS_IN_FLIGHT: usize = 64;

/// The permissions of a session that has not logged in, and the node that sets this limit.
type Limit = (Permissions, ZPath);

/// Examines everything under the cluster's root, and the logs that its ledgers name.
pub(super) async fn check(admin: &Admin, diagnosis: &mut Diagnosis) -> Result<()> {
    let (zk, root) = (&admin.cluster.zk, ZPath::new(&admin.cluster.root)?);
    let mut audit = Audit { zk, first: None, count: 0 };
    audit.tree(root, (Permissions::ALL, ZPath::root())).await?;
    let mut findings = Vec::from_iter(audit.take_finding());

    let (mut logs, mut ledgers) = (BTreeSet::new(), admin.scan());
    while let Some((_, record)) = ledgers.try_next().await? {
        let Ok(Some(record)) = record else { continue };
        let path = record.custom.get("log").and_then(|path| str::from_utf8(path).ok());
        logs.extend(path.and_then(|path| ZPath::new(path).ok()));
    }
    for log in logs {
        // Whoever made the log may also have made the node above it, so the limit is set by the
        // nearest node that is not open to all.
        let mut limit = (Permissions::ALL, ZPath::root());
        for level in std::iter::successors(Some(log.clone()), ZPath::parent) {
            if let Some((allowed, _)) = look(zk, &level).await?
                && allowed != Permissions::ALL
            {
                limit = (allowed, level);
                break;
            }
        }
        if limit.0 != Permissions::ALL {
            audit.tree(log.child("_log")?, limit).await?;
        }
    }
    findings.extend(audit.take_finding());
    if findings.is_empty() {
        let passed =
            "no node of the cluster or of its logs is more open to anyone than those above";
        diagnosis.passed.push(passed.into());
    }
    diagnosis.findings.extend(findings);
    Ok(())
}

struct Audit<'a> {
    zk: &'a Curator,
    /// The first node that is too open, and the node whose limit it passes.
    first: Option<(ZPath, ZPath)>,
    count: u64,
}

impl Audit<'_> {
    async fn tree(&mut self, top: ZPath, limit: Limit) -> Result<()> {
        self.visit(vec![top], limit).await
    }

    /// Judges `nodes`, which are siblings, and all that lies below them.
    fn visit(&mut self, nodes: Vec<ZPath>, limit: Limit) -> BoxFuture<'_, Result<()>> {
        let zk = self.zk;
        async move {
            for chunk in nodes.chunks(READS_IN_FLIGHT) {
                let looks = try_join_all(chunk.iter().map(|path| look(zk, path))).await?;
                for (path, found) in chunk.iter().zip(looks) {
                    let Some((allowed, has_children)) = found else { continue };
                    let mut below = limit.clone();
                    if !limit.0.contains(allowed) {
                        self.count += 1;
                        self.first.get_or_insert((path.clone(), limit.1.clone()));
                    } else if allowed != limit.0 {
                        below = (allowed, path.clone());
                    }
                    if has_children {
                        self.visit(children(zk, path).await?, below).await?;
                    }
                }
            }
            Ok(())
        }
        .boxed()
    }

    fn take_finding(&mut self) -> Option<Finding> {
        let (path, above) = self.first.take()?;
        let others = std::mem::take(&mut self.count) - 1;
        Some(Finding::OpenNodes { path: path.to_string(), above: above.to_string(), others })
    }
}

/// What anyone may do with a node, and whether it has children that we can list. `None` if it does
/// not exist.
async fn look(zk: &Curator, path: &ZPath) -> Result<Option<(Permissions, bool)>> {
    match zk.get_acl(path).await {
        Ok((acl, stat)) => {
            let for_anyone = acl.iter().filter(|entry| entry.identity == Identity::ANYONE);
            Ok(Some((for_anyone.map(|entry| entry.permissions).collect(), stat.num_children > 0)))
        }
        Err(error) if error.kind() == ErrorKind::NoAuth => Ok(Some((Permissions::empty(), false))),
        Err(error) if error.kind() == ErrorKind::NoNode => Ok(None),
        Err(error) => Err(error.into()),
    }
}

async fn children(zk: &Curator, path: &ZPath) -> Result<Vec<ZPath>> {
    let mut names = match zk.children(path).await {
        Err(error) if matches!(error.kind(), ErrorKind::NoNode | ErrorKind::NoAuth) => Vec::new(),
        children => children?.names,
    };
    names.sort_unstable();
    Ok(names.iter().filter_map(|name| path.child(name).ok()).collect())
}
