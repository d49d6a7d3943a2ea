//! Does some work under a lock, on the servers in `CURATOR_CONNECT`.

use curator_recipes::locks::Mutex;
use curator_recipes::{BoxError, Curator};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let zk = Curator::builder(std::env::var("CURATOR_CONNECT")?).connect().await?;
    let guard = Mutex::new(&zk, "/locks/invoice")?.lock().await?;
    guard.run(async { println!("the only holder, with token {}", guard.fencing_token()) }).await?;
    guard.release().await?;
    zk.close().await;
    Ok(())
}
