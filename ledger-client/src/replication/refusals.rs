//! The rule that keeps a writer from skipping an append that it has refused.

use crate::{Error, Result};

/// The appends that a writer has refused, and whose callers have not seen the error yet.
///
/// Later appends may depend on an earlier one, as a `COMMIT` record depends on the records of its
/// transaction. So a writer goes on after a refusal only if the caller saw the error before it
/// appended again.
#[derive(Default)]
pub(crate) struct Refusals {
    /// The first such error, and how many there are.
    unseen: Option<(Error, usize)>,
}

impl Refusals {
    /// Notes that an append was refused.
    pub(crate) fn note(&mut self, error: &Error) {
        self.unseen.get_or_insert_with(|| (error.clone(), 0)).1 += 1;
    }

    /// Notes that the future of a refused append has returned its error.
    pub(crate) fn seen(&mut self) {
        self.unseen.take_if(|(_, count)| {
            *count -= 1;
            *count == 0
        });
    }

    /// Called at each append, flush and close. If it returns an error, the writer must stop with
    /// it.
    pub(crate) fn check(&self) -> Result<()> {
        self.unseen.as_ref().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }
}
