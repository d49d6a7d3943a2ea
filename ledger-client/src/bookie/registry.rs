//! Which bookies are running, and where, as they have told ZooKeeper.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use curator_framework::{Curator, ErrorKind};
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::RwLock;
use tokio_util::task::AbortOnDropHandle;

use super::{Bookie, BookieAddress, Racks};
use crate::metadata::children_or_none;
use crate::{BookieId, Result};

/// How long a connection waits for ZooKeeper to say whether a bookie has just registered.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The cluster at one moment.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) running: BTreeMap<BookieId, Bookie>,
    /// All bookies that have a cookie, which marks them as members of the cluster, running or not.
    pub(crate) known: Vec<BookieId>,
    pub(crate) quarantine_allowed: bool,
    pub(crate) racks: Racks,
}

/// Keeps a [`View`] up to date until it is dropped. While ZooKeeper is away, the last view is used.
pub(crate) struct Registry {
    loader: Arc<ViewLoader>,
    _follower: AbortOnDropHandle<()>,
}

struct ViewLoader {
    zk: Curator,
    root: String,
    view: RwLock<Arc<View>>,
    /// Keeps an older reading from replacing a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

impl Registry {
    pub(crate) async fn start(zk: Curator, root: String) -> Result<Self> {
        let rack_map = Racks::path(&root).map(|path| zk.watcher(path).into_future());
        let (available, cookies, switch, rack_map) = futures::try_join!(
            zk.watcher(format!("{root}/available")).recursive().into_future(),
            zk.watcher(format!("{root}/cookies")).into_future(),
            zk.watcher(format!("{root}/disableHealthCheck")).into_future(),
            OptionFuture::from(rack_map).map(Option::transpose),
        )?;
        let mut changes =
            stream::select_all([available, cookies, switch].into_iter().chain(rack_map));
        let (view, refreshing) = Default::default();
        let loader = Arc::new(ViewLoader { zk, root, view, refreshing });
        loader.refresh().await?;
        let follower = loader.clone();
        let follow = async move {
            while changes.next().await.is_some() {
                while changes.next().now_or_never().flatten().is_some() {}
                let mut outage = follower.zk.outage();
                while let Err(error) = follower.refresh().await {
                    tracing::warn!(root = follower.root, %error, "cannot list the bookies");
                    if !error.is_transient() || outage.pause().await.is_err() {
                        break;
                    }
                }
            }
        };
        Ok(Self { loader, _follower: AbortOnDropHandle::new(tokio::spawn(follow)) })
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.loader.view.read().clone()
    }

    /// Updates the view, so that it shows every change that was made before this call.
    pub(crate) async fn refresh(&self) -> Result<()> {
        self.loader.zk.sync(&self.loader.root).await?;
        self.loader.refresh().await
    }

    /// `None` if the bookie is not registered.
    pub(crate) fn is_read_only(&self, id: &BookieId) -> Option<bool> {
        self.loader.view.read().running.get(id).map(|bookie| bookie.is_read_only)
    }

    /// Whether the bookie had neither a cookie nor a registration at the last reading.
    pub(crate) fn is_gone(&self, id: &BookieId) -> bool {
        let view = self.view();
        !view.running.contains_key(id) && !view.known.contains(id)
    }

    /// Whether a fresh reading shows that the bookie has left the cluster. It is `false` if
    /// ZooKeeper is away.
    pub(super) async fn has_left(&self, id: &BookieId) -> bool {
        self.is_gone(id)
            && matches!(tokio::time::timeout(LOOKUP_TIMEOUT, self.refresh()).await, Ok(Ok(())))
            && self.is_gone(id)
    }

    /// Where to connect to a bookie now.
    ///
    /// A bookie that has lost its ZooKeeper session is not registered, but may still serve. If its
    /// id is an address, that address is tried. If its id is a name, its last known address is not
    /// tried. Another bookie may have that address now, and we would take its answers as those of
    /// this one.
    pub(super) async fn resolve(&self, id: &BookieId) -> Option<BookieAddress> {
        if let Some(bookie) = self.view().running.get(id) {
            return bookie.address.clone();
        }
        let nodes = [false, true].map(|is_read_only| (id.clone(), is_read_only));
        match tokio::time::timeout(LOOKUP_TIMEOUT, self.loader.read(nodes.into())).await {
            Ok(Ok(mut found)) if !found.is_empty() => found.pop()?.address,
            _ => BookieAddress::from_id(id),
        }
    }
}

impl ViewLoader {
    async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let ids = async |parent: &str| -> Result<Vec<BookieId>> {
            let names = children_or_none(&self.zk, &format!("{}/{parent}", self.root)).await?;
            // The node `readonly` lies among the writable bookies, and is no id.
            Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
        };
        let switch =
            async { Ok(self.zk.exists(format!("{}/disableHealthCheck", self.root)).await?) };
        let (writable, read_only, known, switch, racks) = futures::try_join!(
            ids("available"),
            ids("available/readonly"),
            ids("cookies"),
            switch,
            Racks::read(&self.zk, &self.root),
        )?;
        // A bookie that turns read-only has both nodes for a moment. The read-only node comes later
        // in this list, and wins.
        let nodes = writable.into_iter().map(|id| (id, false));
        let nodes = nodes.chain(read_only.into_iter().map(|id| (id, true))).collect();
        let in_rack =
            |bookie: Bookie| (bookie.id.clone(), Bookie { rack: racks.of(&bookie), ..bookie });
        let running = self.read(nodes).await?.into_iter().map(in_rack).collect();
        let view = View { running, known, quarantine_allowed: switch.is_none(), racks };
        *self.view.write() = Arc::new(view);
        Ok(())
    }

    /// Reads the registrations that exist, each named by an id and whether it is read-only.
    async fn read(&self, nodes: Vec<(BookieId, bool)>) -> Result<Vec<Bookie>> {
        let path = |(id, is_read_only): &(BookieId, bool)| {
            format!("{}/available/{}{id}", self.root, if *is_read_only { "readonly/" } else { "" })
        };
        let results = self.zk.get_many(nodes.iter().map(path)).uncompressed().await?;
        let mut bookies = Vec::with_capacity(nodes.len());
        for ((id, is_read_only), result) in nodes.into_iter().zip(results) {
            match result {
                Err(error) if error.kind() == ErrorKind::NoNode => {}
                node => bookies.push(Bookie::decode(id, is_read_only, &node?.data)),
            }
        }
        Ok(bookies)
    }
}
