//! Visits every node of a tree, without holding the whole tree in memory.

use std::collections::VecDeque;

use futures::stream::{self, BoxStream, StreamExt};

use crate::{Curator, Error, ErrorKind, Result, ZPath};

/// How many nodes are listed at once. That many batched reads share one round trip.
const READ_AHEAD: usize = 96;

impl Curator {
    /// Visits a node and everything below it, depth first, with siblings in the order of their names.
    ///
    /// ```
    /// # use futures::TryStreamExt;
    /// # use curator_framework::Curator;
    /// # async fn run(zk: Curator) -> curator_framework::Result<()> {
    /// let mut visits = zk.walk("/config").max_depth(2).into_stream();
    /// while let Some(visit) = visits.try_next().await? {
    ///     println!("{}", visit.path);
    /// }
    /// # Ok(())
    /// # }
    /// # let nodes = [("/config/rate", "")];
    /// # let start = async |at: &str| run(Curator::builder(at).connect().await?).await;
    /// # curator_test::run_example(&nodes, start);
    /// ```
    pub fn walk(&self, path: impl AsRef<str>) -> Walk {
        let root = ZPath::new(path);
        Walk { zk: self.clone(), root, max_depth: usize::MAX, children_first: false }
    }
}

/// The builder of [`Curator::walk`].
///
/// A walk is not a snapshot: a node that is created or deleted meanwhile may be visited or not.
///
/// It lists the next 96 nodes at once, whichever parents they have. So it takes about one round trip
/// for every 96 nodes, plus one for each level of the tree. For each level, it holds the paths of
/// the children of up to 96 nodes.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `into_stream`"]
pub struct Walk {
    zk: Curator,
    root: Result<ZPath>,
    max_depth: usize,
    children_first: bool,
}

/// A node that a [`Walk`] has reached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Visit {
    /// Its path.
    pub path: ZPath,
    /// How far it is below the start of the walk.
    pub depth: usize,
    /// Why its children are left out, if the server refused to list them.
    pub refusal: Option<Error>,
}

impl Walk {
    /// Leaves out nodes that are more than `depth` levels below the start.
    pub fn max_depth(self, depth: usize) -> Self {
        Self { max_depth: depth, ..self }
    }

    /// Visits each node after its descendants, so that it can be deleted then.
    pub fn children_first(self) -> Self {
        Self { children_first: true, ..self }
    }

    /// The visits. The stream ends after its first error, which is [`ErrorKind::NoNode`] if the
    /// start does not exist.
    pub fn into_stream(self) -> BoxStream<'static, Result<Visit>> {
        let walker = Walker { walk: self, has_started: false, steps: VecDeque::new() };
        stream::try_unfold(walker, |mut walker| async move {
            Ok(walker.next().await?.map(|visit| (visit, walker)))
        })
        .boxed()
    }

    /// The steps that replace an unlisted node, given the answer to listing its children.
    fn expand(&self, path: ZPath, depth: usize, listing: Result<Vec<String>>) -> Result<Vec<Step>> {
        let (mut names, refusal) = match listing {
            Err(error) if error.kind() == ErrorKind::NoAuth => (Vec::new(), Some(error)),
            listing => (listing?, None),
        };
        let mut steps = Vec::new();
        if depth < self.max_depth {
            names.sort_unstable();
            for name in names {
                let (path, depth) = (path.child(name)?, depth + 1);
                steps.push(if depth == self.max_depth {
                    Step::Ready(Visit { path, depth, refusal: None })
                } else {
                    Step::Unlisted(path, depth)
                });
            }
        }
        let position = if self.children_first { steps.len() } else { 0 };
        steps.insert(position, Step::Ready(Visit { path, depth, refusal }));
        Ok(steps)
    }
}

/// A walk in progress.
struct Walker {
    walk: Walk,
    has_started: bool,
    /// Every node that is known and not yet visited, in the order of the walk.
    steps: VecDeque<Step>,
}

enum Step {
    Ready(Visit),
    /// A node, with its depth, whose children are not known yet. It stands for its whole subtree.
    Unlisted(ZPath, usize),
}

impl Walker {
    async fn next(&mut self) -> Result<Option<Visit>> {
        if !std::mem::replace(&mut self.has_started, true) {
            // The start is listed alone, as it is an error if this node is missing.
            let path = self.walk.root.clone()?;
            let listing = self.walk.zk.children(&path).await.map(|children| children.names);
            self.steps = self.walk.expand(path, 0, listing)?.into();
        }
        loop {
            match self.steps.pop_front() {
                None => return Ok(None),
                Some(Step::Ready(visit)) => return Ok(Some(visit)),
                Some(unlisted) => {
                    self.steps.push_front(unlisted);
                    self.list_ahead().await?;
                }
            }
        }
    }

    /// Lists the first [`READ_AHEAD`] unlisted nodes, and expands each in its place.
    async fn list_ahead(&mut self) -> Result<()> {
        let unlisted = self.steps.iter().enumerate().filter_map(|(index, step)| match step {
            Step::Unlisted(path, _) => Some((index + 1, path)),
            Step::Ready(_) => None,
        });
        let (ends, paths): (Vec<_>, Vec<_>) = unlisted.take(READ_AHEAD).unzip();
        let mut listings = self.walk.zk.children_many(paths).await?.into_iter();
        let mut expanded = Vec::new();
        for step in self.steps.drain(..ends.last().copied().unwrap_or(0)) {
            match step {
                Step::Unlisted(path, depth) => {
                    match listings.next().expect("there is a result for each path") {
                        // The node has been deleted since its parent was listed.
                        Err(error) if error.kind() == ErrorKind::NoNode => {}
                        listing => expanded.extend(self.walk.expand(path, depth, listing)?),
                    }
                }
                ready => expanded.push(ready),
            }
        }
        for step in expanded.into_iter().rev() {
            self.steps.push_front(step);
        }
        Ok(())
    }
}
