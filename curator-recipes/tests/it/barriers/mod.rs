mod barrier;
mod countdown;
mod double;

use curator_test::eventually;

use crate::support::Site;

/// Waits until `sessions` sessions watch `path`.
async fn watched_by(site: &Site, path: &str, sessions: usize) {
    let path = [&site.namespace, path].concat();
    let watches = async || site.server.watches_under(&path).await.len();
    eventually("the waiters wait", async || watches().await == sessions).await;
}
