use std::fmt::Debug;

use crate::bookkeeper::BookKeeper;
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
    run(async |server| {
        let mut probe = server.probe().await;
        for (path, data) in nodes {
            probe.create_parents(path).await.or_panic();
            probe.create(path, data.as_bytes()).await.or_panic();
        }
        example(&server.connect_string()).await
    })
}

/// Like [`run_example`], with five [embedded](BookKeeper::embedded) bookies under `/ledgers`.
///
/// `example` gets ZooKeeper's connect string and the cluster's metadata service URI.
///
/// # Panics
///
/// As [`run_example`] does.
pub fn run_ledger_example<T, E: Debug>(example: impl AsyncFnOnce(&str, &str) -> Result<T, E>) -> T {
    run(async |server| {
        let builder = BookKeeper::builder().embedded().bookies(5).root("/ledgers");
        let cluster = builder.start(server).await;
        example(&server.connect_string(), &cluster.uri()).await
    })
}

fn run<T, E: Debug>(example: impl AsyncFnOnce(&ZooKeeper) -> Result<T, E>) -> T {
    let server = ZooKeeper::embedded();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime
        .expect("the system can spare a runtime")
        .block_on(within("the example ends", example(&server)));
    outcome.expect("the example succeeds")
}
