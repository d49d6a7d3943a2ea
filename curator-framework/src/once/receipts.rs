//! The caller's choice of where write slots may be kept.

use crate::{Result, ZPath};

/// The name of a folder for slots, unless the caller chooses the folder.
pub(super) const NAME: &str = "_receipts";

/// Where the slots of exactly-once writes may live.
#[derive(Clone, Debug)]
pub struct Receipts(pub(super) Choice);

#[derive(Clone, Debug)]
pub(super) enum Choice {
    /// In a folder below the root or, failing that, below the next node on the way down to this one.
    DownTo(ZPath),
    In(ZPath),
}

impl Receipts {
    /// The default for a recipe at `path`: at the root of the namespace or, if an ACL closes that,
    /// further down, but never below `path` itself.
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

    /// Whether a slot could lie within `tree`, given that these receipts were chosen for it.
    pub(crate) fn may_be_within(&self, tree: &ZPath) -> bool {
        match &self.0 {
            Choice::DownTo(_) => tree.is_root() || tree.name().starts_with(NAME),
            Choice::In(folder) => folder.is_within(tree),
        }
    }
}
