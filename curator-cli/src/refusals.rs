//! Nodes of a tree that an ACL keeps a command away from.

use crate::failure::{Exit, Failure, Result};
use crate::output::Output;

/// Reports each node that the server refuses to show or change. The command carries on, and fails
/// at the end if there was any.
#[derive(Default)]
pub(crate) struct Refusals(bool);

impl Refusals {
    pub(crate) fn note(&mut self, out: &Output, refusal: Option<&curator_recipes::Error>) {
        if let Some(refusal) = refusal {
            out.note(refusal);
            self.0 = true;
        }
    }

    pub(crate) fn finish(self) -> Result {
        if self.0 { Err(Failure::silent(Exit::Denied)) } else { Ok(()) }
    }
}
