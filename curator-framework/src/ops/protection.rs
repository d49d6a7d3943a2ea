//! Protection: a mark in a node's name by which its creator can find it after a lost reply.

use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::call::{Call, Options};
use crate::{Curator, Error, ErrorKind, NewNode, Result, Session, ZPath, unless};

/// Java Curator reads and writes names as this, a UUID, a hyphen and the name.
const MARK: &str = "_c_";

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

/// The prefix of one create. Unless disarmed, dropping it deletes whatever node bears it.
pub(super) struct Protection {
    pub(super) parent: ZPath,
    pub(super) prefix: String,
    armed: Option<Curator>,
    spared: Option<ZPath>,
}

impl Protection {
    /// Puts a new prefix before the name of `node`.
    pub(super) fn mark(node: &mut NewNode) -> Result<Self> {
        let no_name = || Error::not_sent(ErrorKind::InvalidPath, "the root has no name to protect");
        let (parent, prefix) =
            (node.parent().ok_or_else(no_name)?, format!("{MARK}{}-", Uuid::new_v4()));
        let marked = NewNode::new(&parent.child(&[&prefix, node.name()].concat())?, node.mode())?;
        let plain = std::mem::replace(node, marked);
        (node.data, node.acl) = (plain.data, plain.acl);
        Ok(Self { parent, prefix, armed: None, spared: None })
    }

    /// A node that outlives its session is cleaned up in a later one too.
    pub(super) fn arm(&mut self, zk: &Curator, is_ephemeral: bool) {
        self.armed = Some(if is_ephemeral { zk.clone() } else { zk.unpinned() });
    }

    pub(super) fn disarm(&mut self) {
        self.armed = None;
    }

    /// Leaves the node that the call returns. An attempt in an earlier session may have made another.
    pub(super) fn spare(&mut self, node: ZPath) {
        self.spared = Some(node);
    }
}

impl Drop for Protection {
    fn drop(&mut self) {
        if let Some(zk) = self.armed.take() {
            let (parent, prefix) = (self.parent.clone(), std::mem::take(&mut self.prefix));
            let spared = self.spared.take();
            drop(zk.in_background(|zk| delete_orphans(zk, parent, prefix, spared)));
        }
    }
}

async fn delete_orphans(
    zk: Curator,
    parent: ZPath,
    prefix: String,
    spared: Option<ZPath>,
) -> Result<()> {
    let mut call = Call::new(Options::new(&zk));
    // The create may have gone to a server that is ahead of our present one.
    call.repeat(Session::barrier).await?;
    let listed = unless(ErrorKind::NoNode, call.repeat(|session| session.children(&parent)).await)?;
    for name in listed.iter().flat_map(|listed| &listed.names) {
        if name.starts_with(&prefix) && spared.as_ref().is_none_or(|node| node.name() != name) {
            call.discard(&parent.child(name)?).await?;
        }
    }
    Ok(())
}
