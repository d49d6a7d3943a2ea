//! Holds an ephemeral node under a lease, on the servers in `CURATOR_CONNECT`.

use curator_client::{BoxError, Client, CreateMode, NewNode};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let client = Client::builder(std::env::var("CURATOR_CONNECT")?).connect().await?;
    let session = client.session();
    let node = session.create(NewNode::new("/worker-", CreateMode::EphemeralSequential)?).await?;
    let lease = session.lease().await?;
    println!("{} is ours for at least {:.0?}", node.path, lease.time_left()?);
    client.close().await;
    Ok(())
}
