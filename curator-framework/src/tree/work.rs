//! What an import is going to do. `import` works it out, and `apply` carries it out.

use crate::{Curator, Error, ZPath};

/// What an import does about one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The node is missing, and is created.
    Create,
    /// The node is as the file has it.
    Keep,
    /// The node's data or ACL is replaced.
    Overwrite,
    /// The node exists but may not be read, so it is left as it is. Without
    /// [`overwrite`](super::Import::overwrite) that is a conflict.
    Skip,
    /// The node differs and may not be replaced, so the whole import is refused.
    Conflict,
}

pub(super) struct Work {
    pub(super) zk: Curator,
    pub(super) top: ZPath,
    /// One for each entry of the file.
    pub(super) steps: Vec<Step>,
    /// Parents, and by how much to raise their sequence counters.
    pub(super) counters: Vec<(ZPath, u32)>,
    pub(super) counters_left_behind: Vec<ZPath>,
    /// The first reason why the plan cannot be applied.
    pub(super) refusal: Option<Error>,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) action: Action,
    /// The versions of an existing node's data and ACL, for each that is to be replaced.
    pub(super) data_version: Option<i32>,
    pub(super) acl_version: Option<i32>,
    /// Whether the ACL needs an entry for the importer until the import ends.
    pub(super) admits_importer: bool,
}

impl Step {
    pub(super) fn new(action: Action) -> Self {
        Self { action, data_version: None, acl_version: None, admits_importer: false }
    }
}
