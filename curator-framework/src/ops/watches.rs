//! Removing every watch on a path.

use crate::call::{Options, awaitable};
use crate::{Curator, ErrorKind, Pending, Result, ZPath, unless};

impl Curator {
    /// Ends every watch of this session on `path`, whoever holds it, if there is any. A
    /// [`Watch`](crate::Watch) then fails and a [`Watcher`](crate::Watcher) ends. To remove one
    /// watch, drop it.
    #[doc(alias = "removeAll")]
    pub fn remove_watches(&self, path: impl AsRef<str>) -> RemoveWatches {
        RemoveWatches { options: Options::new(self), path: ZPath::new(path) }
    }
}

/// The builder of [`Curator::remove_watches`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct RemoveWatches {
    options: Options,
    path: Result<ZPath>,
}

awaitable!(RemoveWatches => ());

impl RemoveWatches {
    fn run(self) -> Pending<()> {
        self.options.run("remove_watches", self.path, |mut call, path| async move {
            let removed = call.repeat(|session| session.remove_watches(&path)).await;
            unless(ErrorKind::NoWatch, removed).map(drop)
        })
    }
}
