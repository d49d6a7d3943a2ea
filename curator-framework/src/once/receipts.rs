//! The caller's choice of where write slots may be kept.

use crate::{Result, ZPath};

/// The name of a folder for slots, unless the caller chooses the folder.
pub(super) const NAME: &str = "_receipts";

/// Where the slots of [exactly-once writes](crate#writes-and-lost-replies) are kept. Only the
/// author of a recipe needs this type.
///
/// By default, slots are in `/_receipts` in the namespace. A client that an ACL shuts out of that
/// folder uses `/_receipts-2`, and so on. A client that may not create nodes at the root tries each
/// level of the path that it writes to.
///
/// A client creates one slot for each write that it has in flight, and reuses it. It deletes its
/// slots when it closes. The slots of a client that crashed are deleted by the next client that
/// uses the folder, once the last call's deadline and a session timeout have passed.
#[derive(Clone, Debug)]
pub struct Receipts(pub(super) Choice);

#[derive(Clone, Debug)]
pub(super) enum Choice {
    /// In a `_receipts` folder under the root. If that is refused, under each next node on the way
    /// down to this path, ending with the path itself.
    DownTo(ZPath),
    In(ZPath),
}

impl Receipts {
    /// The default for a recipe at `path`. Slots go at the root of the namespace or, if an ACL
    /// forbids that, further down towards `path`. They never go below `path`, where the recipe's
    /// own nodes are.
    pub fn near(path: &ZPath) -> Result<Self> {
        Ok(Self::above(path))
    }

    pub(crate) fn above(path: &ZPath) -> Self {
        Self(Choice::DownTo(path.parent().unwrap_or_else(ZPath::root)))
    }

    /// Keeps all slots in `folder`, which is made as a container if it is missing.
    pub fn in_folder(folder: impl AsRef<str>) -> Result<Self> {
        Ok(Self(Choice::In(ZPath::new(folder)?)))
    }

    pub(super) fn allow(&self, folder: &ZPath) -> bool {
        match &self.0 {
            Choice::DownTo(deepest) => {
                folder.name().starts_with(NAME)
                    && folder.parent().is_some_and(|parent| deepest.is_within(&parent))
            }
            Choice::In(chosen) => chosen == folder,
        }
    }

    /// Whether a slot could lie within `tree`, if these receipts were chosen for a write to `tree`.
    pub(crate) fn may_be_within(&self, tree: &ZPath) -> bool {
        match &self.0 {
            Choice::DownTo(_) => tree.is_root() || tree.name().starts_with(NAME),
            Choice::In(folder) => folder.is_within(tree),
        }
    }
}
