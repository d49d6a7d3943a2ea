use super::ZooKeeper;
use crate::error::OrPanic;

impl ZooKeeper {
    /// Whether the servers run this release or a later one, as in `is_at_least([3, 8, 4])`. An
    /// embedded server counts as the newest.
    ///
    /// # Panics
    ///
    /// If the first server does not tell its version.
    pub async fn is_at_least(&self, release: [u32; 3]) -> bool {
        let report = self.server(0).command("srvr").await.or_panic();
        let version = report.lines().find_map(|line| line.strip_prefix("Zookeeper version: "));
        let version = version.expect("`srvr` tells the version");
        let numbers = version.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
        version.contains("embedded") || numbers.take(3).ge(release)
    }

    /// Whether the servers check ACLs for `exists` and for watch events, as newer releases do.
    ///
    /// # Panics
    ///
    /// If the first server does not tell its version.
    pub async fn hides_unreadable_nodes(&self) -> bool {
        let is_3_9 = self.is_at_least([3, 9, 0]).await;
        self.is_at_least(if is_3_9 { [3, 9, 2] } else { [3, 8, 4] }).await
    }
}
