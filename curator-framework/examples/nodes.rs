//! Writes a node and watches it change, on the servers in `CURATOR_CONNECT`.

use curator_framework::{BoxError, Curator};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let servers = std::env::var("CURATOR_CONNECT")?;
    let zk = Curator::builder(servers).namespace("billing").connect().await?;
    zk.create("/config/rate").data("5").with_parents().or_set().await?;
    let (rate, changed) = zk.get("/config/rate").watched().await?;
    zk.set("/config/rate", "6").version(rate.stat.version).await?;
    println!("{:?}", changed.await?);
    zk.close().await;
    Ok(())
}
