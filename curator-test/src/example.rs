use std::fmt::Debug;

use crate::error::OrPanic;
use crate::wait::within;
use crate::zookeeper::ZooKeeper;

/// Runs an example of the documentation on an [embedded](ZooKeeper::embedded) server, in one line.
///
/// The server starts with `nodes`, each a path and its data, and `example` gets its connect string.
///
/// ```
/// use curator_client::{Client, Result};
///
/// async fn read_rate(servers: &str) -> Result<()> {
///     let client = Client::builder(servers).connect().await?;
///     assert_eq!(client.session().get(&"/config/rate".parse()?).await?.data, "5");
///     Ok(())
/// }
///
/// curator_test::run_example(&[("/config/rate", "5")], read_rate);
/// ```
///
/// # Panics
///
/// If the example fails or outlasts [`PATIENCE`](crate::PATIENCE), or a runtime is running already.
pub fn run_example<T, E: Debug>(
    nodes: &[(&str, &str)],
    example: impl AsyncFnOnce(&str) -> Result<T, E>,
) -> T {
    let server = ZooKeeper::embedded();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.expect("the system can spare a runtime").block_on(async {
        let mut probe = server.probe().await;
        for (path, data) in nodes {
            probe.create_parents(path).await.or_panic();
            probe.create(path, data.as_bytes()).await.or_panic();
        }
        let outcome = within("the example ends", example(&server.connect_string())).await;
        outcome.expect("the example succeeds")
    })
}
