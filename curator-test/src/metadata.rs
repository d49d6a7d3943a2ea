//! The nodes in ZooKeeper that describe a BookKeeper cluster.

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
pub(crate) struct Metadata {
    pub(crate) servers: Vec<SocketAddr>,
    pub(crate) root: String,
    pub(crate) layout: Layout,
}

impl Metadata {
    pub(crate) fn uri(&self) -> String {
        let servers: Vec<_> = self.servers.iter().map(SocketAddr::to_string).collect();
        format!("zk+{}://{}{}", self.layout.name().to_lowercase(), servers.join(";"), self.root)
    }

    /// Opens a session on the first server that answers.
    pub(crate) async fn probe(&self) -> Result<Probe> {
        let mut outcome = Err(Error::Settings("a cluster needs a ZooKeeper server".into()));
        for &server in &self.servers {
            outcome = Probe::connect(server).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// The paths and data of the znodes that `bookkeeper shell initnewcluster` writes, in order.
    pub(crate) fn nodes(&self, instance_id: &str) -> [(String, String); 5] {
        let class =
            format!("org.apache.bookkeeper.meta.{}LedgerManagerFactory", self.layout.name());
        let nodes = [
            ("", String::new()),
            ("/available", String::new()),
            ("/available/readonly", String::new()),
            ("/INSTANCEID", instance_id.into()),
            ("/LAYOUT", format!("2\n{class}:1")),
        ];
        nodes.map(|(path, data)| (format!("{}{path}", self.root), data))
    }

    /// Creates the [nodes](Self::nodes) of a new cluster. This is much faster than running the Java
    /// shell.
    pub(crate) async fn format(&self) -> Result<()> {
        let mut probe = self.probe().await?;
        probe.create_parents(&self.root).await?;
        for (path, data) in self.nodes(&uuid::Uuid::new_v4().to_string()) {
            probe.create(&path, data.as_bytes()).await?;
        }
        probe.close().await
    }

    /// The znode with a ledger's metadata.
    pub(crate) fn ledger_path(&self, ledger: i64) -> String {
        let (width, folders): (usize, &[usize]) = match self.layout {
            Layout::Flat => (10, &[]),
            Layout::Hierarchical if ledger < i32::MAX.into() => (10, &[2, 4]),
            Layout::Hierarchical | Layout::LongHierarchical => (19, &[3, 4, 4, 4]),
        };
        let (mut path, mut digits) = (self.root.clone(), format!("{ledger:0width$}"));
        for &length in folders {
            path.push('/');
            path.extend(digits.drain(..length));
        }
        format!("{path}/L{digits}")
    }

    /// The znodes that announce a bookie as writable and as read-only.
    pub(crate) fn registrations(&self, id: &str) -> [String; 2] {
        ["available", "available/readonly"].map(|parent| format!("{}/{parent}/{id}", self.root))
    }
}
