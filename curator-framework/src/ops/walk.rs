//! A tour of a tree that never holds all of it.

use std::collections::VecDeque;

use futures::stream::{self, BoxStream, StreamExt};

use crate::{Curator, Error, ErrorKind, Result, ZPath};

/// How many siblings are listed in one go.
const READ_AHEAD: usize = 64;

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
/// A walk is no snapshot: a node that is created or deleted meanwhile may be visited or not. For each
/// level of the present branch it holds the names of the siblings, and of the children of 64 of them.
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
        let tour = Tour { walk: self, branch: None };
        stream::try_unfold(tour, |mut tour| async move {
            Ok(tour.next().await?.map(|visit| (visit, tour)))
        })
        .boxed()
    }
}

struct Tour {
    walk: Walk,
    /// The levels from the start down to the present node, once the start has been listed.
    branch: Option<Vec<Level>>,
}

struct Level {
    /// The visit to the parent, if that comes last.
    parent: Option<Visit>,
    /// Children, each with its own children.
    listed: VecDeque<(Visit, Vec<String>)>,
    /// The children after those.
    unlisted: VecDeque<ZPath>,
}

impl Tour {
    async fn next(&mut self) -> Result<Option<Visit>> {
        let Walk { zk, root, max_depth, children_first } = &self.walk;
        let branch = match &mut self.branch {
            Some(branch) => branch,
            unstarted => {
                let path = root.clone()?;
                let listing = zk.children(&path).await.map(|children| children.names);
                let listed = [arrive(path, 0, listing)?].into();
                unstarted.insert(vec![Level { parent: None, listed, unlisted: VecDeque::new() }])
            }
        };
        while let Some(depth) = branch.len().checked_sub(1) {
            let level = &mut branch[depth];
            if let Some((visit, mut names)) = level.listed.pop_front() {
                if names.is_empty() || depth == *max_depth {
                    return Ok(Some(visit));
                }
                names.sort_unstable();
                let unlisted = names.into_iter().map(|name| visit.path.child(&name));
                let unlisted = unlisted.collect::<Result<_>>()?;
                let parent = children_first.then(|| visit.clone());
                branch.push(Level { parent, listed: VecDeque::new(), unlisted });
                if !children_first {
                    return Ok(Some(visit));
                }
            } else if level.unlisted.is_empty() {
                if let Some(parent) = branch.pop().and_then(|level| level.parent) {
                    return Ok(Some(parent));
                }
            } else {
                let count = level.unlisted.len().min(READ_AHEAD);
                let paths: Vec<_> = level.unlisted.drain(..count).collect();
                let listings = if depth == *max_depth {
                    vec![Ok(Vec::new()); count]
                } else {
                    zk.children_many(&paths).await?
                };
                for (path, listing) in paths.into_iter().zip(listings) {
                    match arrive(path, depth, listing) {
                        Err(error) if error.kind() == ErrorKind::NoNode => {}
                        arrived => level.listed.push_back(arrived?),
                    }
                }
            }
        }
        Ok(None)
    }
}

fn arrive(path: ZPath, depth: usize, listing: Result<Vec<String>>) -> Result<(Visit, Vec<String>)> {
    let (names, refusal) = match listing {
        Err(error) if error.kind() == ErrorKind::NoAuth => (Vec::new(), Some(error)),
        listing => (listing?, None),
    };
    Ok((Visit { path, depth, refusal }, names))
}
