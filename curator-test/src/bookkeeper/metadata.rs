use std::net::SocketAddr;

use crate::error::{Error, Result};
use crate::probe::Probe;

/// How a cluster arranges its ledgers' znodes.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// `00/0012/L3456`, and the long form for large ids.
    #[default]
    Hierarchical,
    /// `000/0000/0000/0012/L3456`.
    LongHierarchical,
    /// `L0000123456`.
    Flat,
}

impl Layout {
    /// Every layout.
    pub const ALL: [Self; 3] = [Self::Hierarchical, Self::LongHierarchical, Self::Flat];

    /// As in the name of BookKeeper's class and, in lower case, in a service URI.
    fn name(self) -> &'static str {
        match self {
            Self::Hierarchical => "Hierarchical",
            Self::LongHierarchical => "LongHierarchical",
            Self::Flat => "Flat",
        }
    }
}

/// Where a cluster keeps its metadata.
#[derive(Debug, Clone)]
pub(super) struct Metadata {
    pub(super) servers: Vec<SocketAddr>,
    pub(super) root: String,
    pub(super) layout: Layout,
}

impl Metadata {
    pub(super) fn uri(&self) -> String {
        let servers: Vec<_> = self.servers.iter().map(SocketAddr::to_string).collect();
        format!("zk+{}://{}{}", self.layout.name().to_lowercase(), servers.join(";"), self.root)
    }

    /// A session on the first server that gives one.
    pub(super) async fn probe(&self) -> Result<Probe> {
        let mut outcome = Err(Error::Settings("a cluster needs a ZooKeeper server".into()));
        for &server in &self.servers {
            outcome = Probe::connect(server).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Writes the znodes that `bookkeeper shell initnewcluster` would, without the cost of a JVM.
    pub(super) async fn format(&self) -> Result<()> {
        let class =
            format!("org.apache.bookkeeper.meta.{}LedgerManagerFactory", self.layout.name());
        let nodes = [
            ("", String::new()),
            ("/available", String::new()),
            ("/available/readonly", String::new()),
            ("/INSTANCEID", uuid::Uuid::new_v4().to_string()),
            ("/LAYOUT", format!("2\n{class}:1")),
        ];
        let mut probe = self.probe().await?;
        probe.create_parents(&self.root).await?;
        for (path, data) in nodes {
            probe.create(&format!("{}{path}", self.root), data.as_bytes()).await?;
        }
        probe.close().await
    }

    /// The znodes that announce a bookie as writable and as read-only.
    pub(super) fn registrations(&self, id: &str) -> [String; 2] {
        ["available", "available/readonly"].map(|parent| format!("{}/{parent}/{id}", self.root))
    }
}
