//! Protection: a mark in a node's name by which its creator can find it after a lost reply.

use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::strays::{self, find};
use crate::call::Call;
use crate::{Created, Error, ErrorKind, NewNode, Outcome, Reply, Result, Session, ZPath, unless};

/// Java Curator reads and writes names as this, a UUID, a hyphen and the name.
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

/// The names that one protected create uses, and what its latest attempt may have left.
pub(super) struct Protection {
    /// The node as the caller named it.
    plain: NewNode,
    /// What goes before the UUID.
    mark: &'static str,
    parent: ZPath,
    /// The path that the latest attempt asked for, before any sequence number.
    marked: ZPath,
    trace: Trace,
}

enum Trace {
    None,
    /// An ephemeral create is on its way.
    InFlight(Session, Reply<Created>),
    /// The reply to an ephemeral create was lost.
    Lost(Session),
    /// A persistent create may have been applied.
    Persistent,
    Made(ZPath),
}

impl Protection {
    pub(super) fn new(node: &NewNode, mark: &'static str) -> Result<Self> {
        let no_name = || Error::not_sent(ErrorKind::InvalidPath, "the root has no name to protect");
        let parent = node.parent().ok_or_else(no_name)?;
        Ok(Self { plain: node.clone(), mark, marked: parent.clone(), parent, trace: Trace::None })
    }

    /// The node under a new prefix.
    fn mark(&mut self) -> Result<NewNode> {
        let name = format!("{}{}-{}", self.mark, crate::host::unique_id(), self.plain.name());
        self.marked = self.parent.child(&name)?;
        let mut node = NewNode::new(&self.marked, self.plain.mode())?;
        (node.data, node.acl) = (self.plain.data.clone(), self.plain.acl.clone());
        Ok(node)
    }

    /// The persistent node to create. From now on, clean-up looks for it.
    pub(super) fn arm(&mut self) -> Result<NewNode> {
        self.trace = Trace::Persistent;
        self.mark()
    }

    pub(super) fn made(&mut self, node: ZPath) {
        self.trace = Trace::Made(node);
    }

    /// Creates an ephemeral node, and adopts it if the reply is lost. An attempt that is not found may
    /// still arrive, so it is left to [`strays`], and the next attempt has another name.
    pub(super) async fn create_ephemeral(&mut self, call: &mut Call) -> Result<Created> {
        loop {
            let session = call.session()?;
            self.trace = Trace::InFlight(session.clone(), session.create(self.mark()?));
            let mut error = match self.answer(call).await {
                Ok(created) => return Ok(created),
                Err(error) => error,
            };
            if error.may_have_written() {
                if !error.kind().is_transient() {
                    return Err(error);
                }
                match self.look_for_node(call, &session).await {
                    Ok(Some(created)) => return Ok(created),
                    Ok(None) => strays::add(&call.zk, &session, self.marked.clone()),
                    // The node, if there is one, goes with its session.
                    Err(cause) if cause.kind() == ErrorKind::SessionLost => {}
                    Err(cause) => return Err(cause.after(&error)),
                }
                (self.trace, error) = (Trace::None, error.settled());
            }
            call.pause(&session, error).await?;
        }
    }

    /// Waits for the reply to the create that is in flight, and notes what it may have left.
    async fn answer(&mut self, call: &Call) -> Result<Created> {
        let Trace::InFlight(_, reply) = &mut self.trace else { unreachable!("a create was sent") };
        let answer = call.deadline.run(reply).await;
        let Trace::InFlight(session, reply) = std::mem::replace(&mut self.trace, Trace::None)
        else {
            unreachable!("a create was sent")
        };
        let timeout = Error::new(ErrorKind::Timeout, Outcome::NotSent);
        let timeout = timeout.with_path(self.marked.clone());
        match answer {
            Some(Err(error)) if error.may_have_written() => {
                self.trace = Trace::Lost(session);
                Err(error)
            }
            Some(result) => result,
            None => match reply.cancel_unless_sent() {
                Some(reply) => {
                    self.trace = Trace::InFlight(session, reply);
                    Err(timeout.in_doubt())
                }
                None => Err(timeout),
            },
        }
    }

    async fn look_for_node(&self, call: &Call, session: &Session) -> Result<Option<Created>> {
        let mut call = call.fork(call.zk.pinned_to(session)).through_read_only();
        // The create may have gone to a server that is ahead of our present one.
        call.repeat(Session::barrier).await?;
        let Some(path) = find(&mut call, [&self.marked].into()).await?.pop() else {
            return Ok(None);
        };
        let stat = call.repeat(|session| session.exists(&path)).await?;
        Ok(stat.map(|stat| Created { path, stat }))
    }

    /// Deletes, in the background, whatever a call that failed or was dropped has left.
    pub(super) fn clean_up(self, call: &Call) {
        let (Self { parent, marked, trace, .. }, zk) = (self, call.zk.unpinned());
        match trace {
            Trace::None => {}
            Trace::Made(node) => {
                drop(zk.in_background(|zk| async move { Call::on(&zk).discard(&node).await }));
            }
            Trace::Lost(session) => strays::add(&zk, &session, marked),
            Trace::InFlight(session, reply) => {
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
            Trace::Persistent => {
                let slot = call.open_slot.clone();
                drop(zk.in_background(|zk| delete_persistent(zk, slot, parent, marked)));
            }
        }
    }
}

async fn delete_persistent(
    zk: crate::Curator,
    slot: Option<ZPath>,
    parent: ZPath,
    marked: ZPath,
) -> Result<()> {
    let mut call = Call::on(&zk);
    // Once the slot is gone, no copy of the create can arrive after the listing.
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
