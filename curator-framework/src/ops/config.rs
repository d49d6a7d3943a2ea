//! Reading and changing the ensemble's membership.

use crate::call::{Options, awaitable};
use crate::lookup::{Lookup, Verdict, Write};
use crate::{Curator, Node, Pending, Reconfig, Reply, Result, Session, Watch, ZPath};

/// Where the servers publish their membership. No chroot or namespace applies to it.
const CONFIG: &str = "/zookeeper/config";

impl Curator {
    /// Reads the ensemble's membership: a `server.<id>=` line for each member, and its `version=`.
    pub fn get_config(&self) -> GetConfig {
        GetConfig { options: Options::new(self) }
    }

    /// Changes the ensemble's membership, and returns the new one. The servers need
    /// `reconfigEnabled`, and the client needs write access to `/zookeeper/config`.
    pub fn reconfig(&self, change: Reconfig) -> Reconfigure {
        Reconfigure { options: Options::new(self), change: Change { change, from: None } }
    }
}

/// The builder of [`Curator::get_config`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct GetConfig {
    options: Options,
}

/// A [`GetConfig`] that also returns a [`Watch`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct WatchConfig {
    options: Options,
}

/// The builder of [`Curator::reconfig`].
///
/// A change can close the very connection that asked for it. Its outcome is then unknown: read the
/// membership to see, or repeat it with [`from_version`](Self::from_version).
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is awaited"]
pub struct Reconfigure {
    options: Options,
    change: Change,
}

awaitable!(GetConfig => Node);
awaitable!(WatchConfig => (Node, Watch));
awaitable!(Reconfigure => Node);

impl GetConfig {
    /// Also watches for the membership to change.
    pub fn watched(self) -> WatchConfig {
        WatchConfig { options: self.options }
    }

    fn run(self) -> Pending<Node> {
        let get = |session: &Session, path: &ZPath| session.without_chroot().get(path);
        self.options.read("get_config", ZPath::new(CONFIG), get)
    }
}

impl WatchConfig {
    fn run(self) -> Pending<(Node, Watch)> {
        let get = |session: &Session, path: &ZPath| session.without_chroot().get_watched(path);
        self.options.read("get_config", ZPath::new(CONFIG), get)
    }
}

impl Reconfigure {
    /// Makes the change only if the membership has this version.
    #[doc(alias = "fromConfig")]
    pub fn from_version(mut self, version: i64) -> Self {
        self.change.from = Some(version);
        self
    }

    fn run(self) -> Pending<Node> {
        self.options.run("reconfig", ZPath::new(CONFIG), move |mut call, _| async move {
            call.write(&self.change).await
        })
    }
}

#[derive(Clone, Debug)]
struct Change {
    change: Reconfig,
    from: Option<i64>,
}

impl Write for Change {
    type Reply = Node;
    type Output = Node;

    fn send(&self, session: &Session) -> Reply<Node> {
        session.reconfig(self.change.clone(), self.from)
    }

    fn output(&self, config: Node) -> Node {
        config
    }

    async fn settle(&self, _: &Lookup) -> Result<Verdict<Node>> {
        Ok(Verdict::Unclear)
    }
}
