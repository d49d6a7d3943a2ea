//! Settings that change while a program runs, and that a typo cannot break.
//!
//! `cargo run -p tests --example live_config -- HOST:PORT`

use std::io::Write;

use curator_recipes::cache::{Cache, CacheEvent};
use curator_recipes::{BoxError, Curator};
use futures::StreamExt;
use serde::Deserialize;

const PATH: &str = "/examples/live-config";

#[derive(Deserialize)]
struct Limits {
    requests_per_second: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let servers = std::env::args().nth(1).ok_or("give ZooKeeper's address, as HOST:PORT")?;
    run(&servers, &mut std::io::stdout()).await
}

async fn run(servers: &str, out: &mut impl Write) -> Result<(), BoxError> {
    let operator = Curator::builder(servers).connect().await?;
    let first = r#"{"requests_per_second": 100}"#;
    operator.create(PATH).data(first).with_container_parents().or_set().await?;

    let zk = Curator::builder(servers).connect().await?;
    // If the node holds a bad value, this fails and says what is wrong with it.
    let limits = Cache::node(&zk, PATH).typed::<Limits>().await?;
    // This is a local read, cheap enough for every request.
    let rate = || limits.get(PATH).map_or(10, |limits| limits.value().requests_per_second);
    writeln!(out, "started: {} per second", rate())?;

    let mut changes = limits.changes().1.filter_map(|event| {
        std::future::ready(match event {
            CacheEvent::Created(_) | CacheEvent::Changed { .. } => Some("changed"),
            CacheEvent::Failed(_) => Some("refused a bad value"),
            CacheEvent::Deleted(_) => Some("back to the default"),
            _ => None,
        })
    });
    for edit in [Some(r#"{"requests_per_second": 250}"#), Some(r#"{"requests": 5"#), None] {
        match edit {
            Some(json) => _ = operator.set(PATH, json).await?,
            None => operator.delete(PATH).await?,
        }
        let change = changes.next().await.ok_or("the cache has closed")?;
        writeln!(out, "{change}: {} per second", rate())?;
    }
    tokio::join!(zk.close(), operator.close());
    Ok(())
}

#[tokio::test]
async fn the_limit_follows_the_edits() {
    let (server, mut out) = (curator_test::ZooKeeper::shared().await, Vec::new());
    curator_test::within("the example", run(&server.connect_string(), &mut out)).await.unwrap();
    let expected = [
        "started: 100 per second",
        "changed: 250 per second",
        "refused a bad value: 250 per second",
        "back to the default: 10 per second",
    ];
    assert_eq!(Vec::from_iter(String::from_utf8(out).unwrap().lines()), expected);
}
