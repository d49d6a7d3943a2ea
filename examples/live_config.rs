//! Settings that change while a program runs, and that a typo cannot break.
//!
//! `cargo run -p tests --example live_config -- HOST:PORT`

use std::io::Write;

use curator_recipes::settings::Settings;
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
    operator.create(PATH).data(first).with_parents().or_set().await?;

    let zk = Curator::builder(servers).connect().await?;
    // If the node holds a bad value, this fails and says what is wrong with it.
    let limits = Settings::<Limits>::node(&zk, PATH)
        .validate(|limits| if limits.requests_per_second > 0 { Ok(()) } else { Err("no rate") })
        .if_missing(Limits { requests_per_second: 10 })
        .await?;
    // This is a local read, cheap enough for every request.
    let rate = || limits.get().requests_per_second;
    writeln!(out, "started: {} per second", rate())?;

    let mut changes = limits.changes();
    let edits =
        [r#"{"requests_per_second": 250}"#, r#"{"requests": 5}"#, r#"{"requests_per_second": 0}"#];
    for edit in edits.map(Some).into_iter().chain([None]) {
        match edit {
            Some(json) => _ = operator.set(PATH, json).await?,
            None => operator.delete(PATH).await?,
        }
        match changes.next().await.ok_or("the client has closed")? {
            Ok(_) => writeln!(out, "changed: {} per second", rate())?,
            Err(error) => writeln!(out, "still {} per second: {error}", rate())?,
        }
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
        "still 250 per second: /examples/live-config: invalid data: \
         missing field `requests_per_second` at line 1 column 15",
        "still 250 per second: /examples/live-config: invalid data: no rate",
        "changed: 10 per second",
    ];
    assert_eq!(Vec::from_iter(String::from_utf8(out).unwrap().lines()), expected);
}
