//! Protected creates. A UUID in the node's name lets its creator find the node after a lost reply.

use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::strays::{self, find};
use crate::call::Call;
use crate::{Created, Error, ErrorKind, NewNode, Outcome, Reply, Result, Session, ZPath, unless};

/// A protected name is this mark, a UUID, a hyphen and the plain name. Java Curator uses the same
/// form.
pub(super) const MARK: &str = "_c_";

/// A node's name without its protection prefix, if it has one.
///
/// ```
/// # use curator_framework::ops::unprotected_name;
/// assert_eq!(unprotected_name("_c_0b0e7a52-3f4c-4d3e-9a51-6f1f0c2d8e77-lock-7"), "lock-7");
/// assert_eq!(unprotected_name("_c_lock-7"), "_c_lock-7");
/// ```
#[doc(alias = "ProtectedUtils")]
pub fn unprotected_name(name: &str) -> &str {
    let strip = || {
        let (uuid, rest) = name.strip_prefix(MARK)?.split_at_checked(Hyphenated::LENGTH)?;
        Uuid::try_parse(uuid).ok().and(rest.strip_prefix('-'))
    };
    strip().unwrap_or(name)
}

/// The state of one protected create: the name of its latest attempt, and what that attempt may
/// have left on the server. If the call fails or is dropped, [`clean_up`](Self::clean_up) uses this
/// to delete the node.
pub(super) struct Protection {
    /// What goes before the UUID.
    mark: &'static str,
    /// The path that the latest attempt asked for, before any sequence number.
    marked: ZPath,
    leftover: Leftover,
}

/// What the latest attempt may have left on the server.
enum Leftover {
    None,
    /// An ephemeral create is on its way.
    InFlight(Session, Reply<Created>),
    /// The reply to an ephemeral create was lost.
    Lost(Session),
    /// A persistent create may have been applied.
    Persistent,
    /// The node exists, but the caller has not received it yet.
    Made(ZPath),
}

impl Protection {
    pub(super) fn new(node: &NewNode, mark: &'static str) -> Result<Self> {
        if node.path_text() == "/" && !node.mode().is_sequential() {
            return Err(Error::not_sent(ErrorKind::InvalidPath, "the root has no name to protect"));
        }
        if mark.contains('/') {
            return Err(Error::not_sent(ErrorKind::InvalidPath, "a mark cannot contain a slash"));
        }
        Ok(Self { mark, marked: node.path().clone(), leftover: Leftover::None })
    }

    /// The node to create in the next attempt, with a new UUID in its name.
    fn mark(&mut self, plain: &NewNode) -> Result<NewNode> {
        let (path, uuid) = (plain.path_text(), crate::host::unique_id());
        let (folder, name) = path.split_at(path.len() - plain.name().len());
        let mut node = NewNode::new([folder, self.mark, &uuid, "-", name].concat(), plain.mode())?;
        node.data = plain.data.clone();
        node.acl.clone_from(&plain.acl);
        self.marked = node.path().clone();
        Ok(node)
    }

    /// The persistent node to create. From now on, [`clean_up`](Self::clean_up) looks for it on the
    /// server.
    pub(super) fn arm(&mut self, plain: &NewNode) -> Result<NewNode> {
        let node = self.mark(plain)?;
        self.leftover = Leftover::Persistent;
        Ok(node)
    }

    pub(super) fn made(&mut self, node: ZPath) {
        self.leftover = Leftover::Made(node);
    }

    /// Creates an ephemeral node. If the reply is lost, it looks for the node on the server. If the
    /// node is not there, the request may still arrive later. So its name is handed to [`strays`],
    /// and the next attempt uses another name.
    pub(super) async fn create_ephemeral(
        &mut self,
        call: &mut Call,
        plain: &NewNode,
    ) -> Result<Created> {
        loop {
            let session = call.session()?;
            self.leftover = Leftover::InFlight(session.clone(), session.create(self.mark(plain)?));
            let mut error = match self.answer(call).await {
                Ok(created) => return Ok(created),
                Err(error) => error,
            };
            if error.may_have_written() {
                if !error.kind().is_transient() {
                    return Err(error);
                }
                match Box::pin(self.look_for_node(call, &session)).await {
                    Ok(Some(created)) => return Ok(created),
                    Ok(None) => strays::add(&call.zk, &session, self.marked.clone()),
                    // If the node was created, it is deleted with its session.
                    Err(cause) if cause.kind() == ErrorKind::SessionLost => {}
                    Err(cause) => return Err(cause.after(&error)),
                }
                (self.leftover, error) = (Leftover::None, error.settled());
            }
            call.pause(&session, error).await?;
        }
    }

    /// Waits for the reply to the create that is in flight, and notes what it may have left.
    async fn answer(&mut self, call: &Call) -> Result<Created> {
        let Leftover::InFlight(_, reply) = &mut self.leftover else {
            unreachable!("a create was sent")
        };
        let answer = call.deadline.run(reply).await;
        let Leftover::InFlight(session, reply) =
            std::mem::replace(&mut self.leftover, Leftover::None)
        else {
            unreachable!("a create was sent")
        };
        let marked = &self.marked;
        let timeout = || Error::new(ErrorKind::Timeout, Outcome::NotSent).with_path(marked.clone());
        match answer {
            Some(Err(error)) if error.may_have_written() => {
                self.leftover = Leftover::Lost(session);
                Err(error)
            }
            Some(result) => result,
            None => match reply.cancel_unless_sent() {
                Some(reply) => {
                    self.leftover = Leftover::InFlight(session, reply);
                    Err(timeout().in_doubt())
                }
                None => Err(timeout()),
            },
        }
    }

    async fn look_for_node(&self, call: &Call, session: &Session) -> Result<Option<Created>> {
        let mut call = call.fork(call.zk.pinned_to(session)).through_read_only();
        // The create may have been applied by a server that is ahead of the one we are on now. The
        // barrier makes ours catch up.
        call.repeat(Session::barrier).await?;
        let Some(path) = find(&mut call, [&self.marked].into()).await?.pop() else {
            return Ok(None);
        };
        let stat = call.repeat(|session| session.exists(&path)).await?;
        Ok(stat.map(|stat| Created { path, stat }))
    }

    /// Deletes, in the background, whatever a call that failed or was dropped has left.
    pub(super) fn clean_up(self, call: &Call) {
        let (Self { marked, leftover, .. }, zk) = (self, call.zk.unpinned());
        match leftover {
            Leftover::None => {}
            Leftover::Made(node) => {
                drop(zk.in_background(|zk| async move { Call::on(&zk).discard(&node).await }));
            }
            Leftover::Lost(session) => strays::add(&zk, &session, marked),
            Leftover::InFlight(session, reply) => {
                let Some(reply) = reply.cancel_unless_sent() else { return };
                drop(zk.pinned_to(&session).in_background(|zk| async move {
                    match reply.await {
                        Ok(created) => Call::on(&zk).discard(&created.path).await?,
                        Err(error) if error.may_have_written() => {
                            strays::add(&zk, &session, marked)
                        }
                        Err(_) => {}
                    }
                    Ok(())
                }));
            }
            Leftover::Persistent => {
                let slot = call.open_slot.clone();
                drop(zk.in_background(|zk| delete_persistent(zk, slot, marked)));
            }
        }
    }
}

async fn delete_persistent(zk: crate::Curator, slot: Option<ZPath>, marked: ZPath) -> Result<()> {
    let (mut call, parent) = (Call::on(&zk), marked.parent().expect("a marked node has a name"));
    // A late copy of the create needs its slot. Deleting the slot first ensures that no copy is
    // applied after the listing.
    if let Some(slot) = slot {
        call.discard(&slot).await?;
    }
    call.repeat(Session::barrier).await?;
    let listed = call.repeat(|session| session.children(&parent)).await;
    let listed = unless(ErrorKind::NoAuth, unless(ErrorKind::NoNode, listed))?.flatten();
    for name in listed.iter().flat_map(|listed| &listed.names) {
        if name.starts_with(marked.name()) {
            call.discard(&parent.child(name)?).await?;
        }
    }
    Ok(())
}
