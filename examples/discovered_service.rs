//! Two servers that announce themselves, and a client that finds them and outlives one.
//!
//! `cargo run -p tests --example discovered_service -- HOST:PORT`

use std::io::Write;
use std::time::Duration;

use curator_recipes::discovery::{
    Registration, ServiceDiscovery, ServiceInstance, ServiceProvider,
};
use curator_recipes::{BoxError, Curator};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const BASE: &str = "/examples/services";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let servers = std::env::args().nth(1).ok_or("give ZooKeeper's address, as HOST:PORT")?;
    run(&servers, &mut std::io::stdout()).await
}

async fn run(servers: &str, out: &mut impl Write) -> Result<(), BoxError> {
    let zk = Curator::builder(servers).connect().await?;
    let discovery = ServiceDiscovery::new(&zk, BASE)?;
    let (ada, _bob) = (serve(&discovery, "Ada").await?, serve(&discovery, "Bob").await?);

    let greeters = discovery.provider("greeter").await?;
    let mut answers = [call(&greeters).await?, call(&greeters).await?];
    answers.sort();
    writeln!(out, "two servers: {}", answers.join(", "))?;

    ada.unregister().await?;
    greeters.cache().wait_until(Duration::from_secs(60), |now| now.len() == 1).await?;
    writeln!(out, "one server: {}, {}", call(&greeters).await?, call(&greeters).await?)?;
    zk.close().await;
    Ok(())
}

/// Starts a server that tells each caller its name. It is announced while the result is kept.
async fn serve(discovery: &ServiceDiscovery, name: &'static str) -> Result<Registration, BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let instance = ServiceInstance::new("greeter", "127.0.0.1", listener.local_addr()?.port());
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            _ = caller.write_all(name.as_bytes()).await;
        }
    });
    Ok(discovery.register(instance).await?)
}

/// Calls the next instance, and tells the provider if that fails.
async fn call(greeters: &ServiceProvider) -> Result<String, BoxError> {
    let instance = greeters.instance().ok_or("no greeter is up")?;
    ask(instance.value()).await.inspect_err(|_| greeters.note_error(&instance))
}

async fn ask(instance: &ServiceInstance) -> Result<String, BoxError> {
    let address = instance.address.as_deref().zip(instance.port).ok_or("it has no address")?;
    let mut answer = String::new();
    TcpStream::connect(address).await?.read_to_string(&mut answer).await?;
    Ok(answer)
}

#[tokio::test]
async fn the_client_reaches_the_servers_that_are_announced() {
    let (server, mut out) = (curator_test::ZooKeeper::shared().await, Vec::new());
    curator_test::within("the example", run(&server.connect_string(), &mut out)).await.unwrap();
    assert_eq!(String::from_utf8(out).unwrap(), "two servers: Ada, Bob\none server: Bob, Bob\n");
}
