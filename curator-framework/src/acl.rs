//! The ACL that a new node gets if the caller gives none.

use std::fmt::Debug;

use crate::{Acl, ZPath};

/// Chooses the ACL of each node that is created without an explicit ACL, including missing parents.
///
/// A `Vec<Acl>` gives every node that list. The default is [`Acl::open`].
#[doc(alias = "ACLProvider")]
pub trait AclProvider: Debug + Send + Sync + 'static {
    /// The ACL for `path`, which includes the namespace but not the chroot.
    fn acl_for(&self, path: &ZPath) -> Vec<Acl>;
}

impl AclProvider for Vec<Acl> {
    fn acl_for(&self, _: &ZPath) -> Vec<Acl> {
        self.clone()
    }
}
