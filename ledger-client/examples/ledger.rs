//! Writes a ledger and reads it back, on the cluster in `CURATOR_LEDGER_URI`.

use ledger_client::LedgerClient;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bk = LedgerClient::connect(&std::env::var("CURATOR_LEDGER_URI")?).await?;
    let writer = bk.create_ledger().await?;
    let id = writer.append("hello").await?;
    writer.close().await?;
    let entry = bk.open_ledger(writer.id()).await?.read_entry(id).await?;
    println!("entry {id} of ledger {} is {:?}", writer.id(), str::from_utf8(entry.payload())?);
    bk.close().await;
    Ok(())
}
