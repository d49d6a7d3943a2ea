//! Deletes the ephemeral nodes of protected creates that arrive after their call has moved on.
//!
//! A create whose reply was lost may be stuck in a paused server, and make its node at any time
//! while the session lives. Nobody owns such a *stray* node, so it would block a lock for
//! everybody.
//!
//! One job for each session remembers the names of those creates. Every second or two it asks for
//! the session's ephemeral nodes, and deletes any stray among them. That is one small request
//! however many contenders there are, and it leaves no watch on the server.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::call::Call;
use crate::{Curator, ErrorKind, Result, Session, ZPath, unless};

/// The latest session that has lost the reply to a create, and the channel to its job. The channel
/// carries one name for each such create.
#[derive(Default)]
pub(crate) struct Strays(Mutex<Option<(Session, mpsc::UnboundedSender<ZPath>)>>);

/// Deletes the node that a create of `marked` in `session` has made or will make.
pub(super) fn add(zk: &Curator, session: &Session, marked: ZPath) {
    let marked = zk.namespace().join(&marked);
    let inbox = {
        let mut job = zk.shared().strays.0.lock();
        // Checked under the lock, so that an ended session cannot replace the job of a later one.
        if session.end_reason().is_some() {
            return;
        }
        if let Some((_, names)) = job.as_ref().filter(|(watched, _)| watched.is_same(session))
            && names.send(marked.clone()).is_ok()
        {
            return;
        }
        let (names, inbox) = mpsc::unbounded_channel();
        *job = Some((session.clone(), names));
        inbox
    };
    let whole = zk.in_namespace(ZPath::root()).pinned_to(session);
    drop(whole.in_background(|zk| delete_strays(zk, [marked].into(), inbox)));
}

/// Runs until the session ends or the client closes, either of which deletes every stray.
async fn delete_strays(
    zk: Curator,
    mut expected: BTreeSet<ZPath>,
    mut inbox: mpsc::UnboundedReceiver<ZPath>,
) -> Result<()> {
    let (session, mut outage) = (zk.session(), zk.outage());
    let rounds = async {
        loop {
            if let Err(error) = delete_arrivals(&zk, &mut expected).await {
                // No permission, for instance. The next round tries again.
                tracing::debug!(%error, "could not look for the node of a lost create");
            }
            tokio::select! {
                biased;
                added = inbox.recv() => match added {
                    Some(added) => {
                        expected.insert(added);
                        expected.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
                        outage.reset();
                    }
                    None => return,
                },
                paused = outage.pause(), if !expected.is_empty() => if paused.is_err() { return },
            }
        }
    };
    tokio::select! {
        biased;
        _ = session.ended() => {}
        () = zk.closing() => {}
        () = rounds => {}
    }
    Ok(())
}

async fn delete_arrivals(zk: &Curator, expected: &mut BTreeSet<ZPath>) -> Result<()> {
    let mut call = Call::on(zk);
    for node in find(&mut call, expected.iter().collect()).await? {
        // If an ACL forbids deleting this node, we still go on to the others.
        if unless(ErrorKind::NoAuth, call.discard(&node).await)?.is_some() {
            // Each name was sent once, so no second node can follow.
            expected.retain(|marked| !node.starts_with(marked.as_str()));
        }
    }
    Ok(())
}

/// The ephemeral nodes whose paths start with any of `marked`, in the call's session.
pub(super) async fn find(call: &mut Call, marked: BTreeSet<&ZPath>) -> Result<Vec<ZPath>> {
    let (Some(&first), Some(&last)) = (marked.first(), marked.last()) else {
        return Ok(Vec::new());
    };
    let mut ancestors = std::iter::successors(Some(first.clone()), ZPath::parent);
    let common = ancestors.find(|it| last.starts_with(it.as_str())).unwrap_or_else(ZPath::root);
    let listed = call.repeat(|session| session.ephemerals(&common)).await;
    let mut nodes = match unless(ErrorKind::Unsupported, listed)? {
        Some(nodes) => nodes,
        None => siblings(call, &marked).await?,
    };
    nodes.retain(|node| {
        let nearest = marked.range::<&ZPath, _>(..=node).next_back();
        nearest.is_some_and(|marked| node.starts_with(marked.as_str()))
    });
    nodes.sort();
    Ok(nodes)
}

/// ZooKeeper 3.5 and some drivers cannot list a session's nodes, so the parents are listed instead.
async fn siblings(call: &mut Call, marked: &BTreeSet<&ZPath>) -> Result<Vec<ZPath>> {
    let mut nodes = Vec::new();
    for parent in marked.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
        let listed = call.repeat(|session| session.children(&parent)).await;
        for name in unless(ErrorKind::NoNode, listed)?.into_iter().flat_map(|it| it.names) {
            nodes.push(parent.child(&name)?);
        }
    }
    Ok(nodes)
}
