//! Starts the embedded server, which needs no Java, and writes to it through a fault proxy.

use curator_test::{Match, Op, Probe, ZooKeeper};

#[tokio::main(flavor = "current_thread")]
async fn main() -> curator_test::Result<()> {
    let server = ZooKeeper::embedded();
    let proxy = server.proxy();
    let mut client = Probe::connect(proxy.address()).await?;
    let _lost = proxy.on(Match::request(Op::Create)).lose_reply();
    assert!(client.create("/order", b"17").await.is_err());
    assert!(server.probe().await.data("/order").await?.is_some());
    println!("the create failed for its caller, and was applied all the same");
    Ok(())
}
