//! A web service that announces itself, follows its settings, shares a job with its other
//! instances, and serves `/ready` and `/metrics`. Stop it with SIGTERM.
//!
//! `cargo run -p tests --example web_service -- HOST:PORT`

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use curator_recipes::cache::Status;
use curator_recipes::discovery::{ServiceDiscovery, ServiceInstance};
use curator_recipes::schedule::Schedule;
use curator_recipes::settings::Settings;
use curator_recipes::{BoxError, Curator};
use futures::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Deserialize)]
struct Config {
    greeting: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let servers = std::env::args().nth(1).ok_or("give ZooKeeper's address, as HOST:PORT")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    let shutdown = async move { _ = terminate.recv().await };
    serve(&servers, listener, Duration::from_secs(60), shutdown).await
}

async fn serve(
    servers: &str,
    listener: TcpListener,
    report_every: Duration,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), BoxError> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let zk = Curator::builder(servers).connect().await?;
    let config = Settings::node(&zk, "/examples/web/config");
    let config = Arc::new(config.if_missing(Config { greeting: "Hello".into() }).await?);

    let followed = config.clone();
    let ready = async move || match followed.status() {
        Status::InSync => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let app = Router::new()
        .route("/", get(async move || config.get().greeting.clone()))
        .route("/ready", get(ready))
        .route("/metrics", get(async move || metrics.render()));

    let instance = ServiceInstance::new("web", "127.0.0.1", listener.local_addr()?.port());
    let registration = ServiceDiscovery::new(&zk, "/examples/services")?.register(instance).await?;
    let report = Schedule::every(&zk, "/examples/web/report", report_every)?;

    // Callers stop finding us first. Then requests and a running job finish, and the session ends.
    let unlisted = shutdown.then(async |()| _ = registration.unregister().await).boxed().shared();
    let web = axum::serve(listener, app).with_graceful_shutdown(unlisted.clone()).into_future();
    let jobs = report.run_until(unlisted, async |run| {
        println!("reporting on {}", humantime::format_rfc3339_seconds(run.slot()));
        Ok::<_, Infallible>(())
    });
    let (web, jobs) = tokio::join!(web, jobs);
    zk.close().await;
    web?;
    Ok(jobs?)
}

#[tokio::test]
async fn it_is_listed_follows_its_settings_reports_and_leaves() {
    use curator_test::{eventually, eventually_some};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let servers = curator_test::ZooKeeper::shared().await.connect_string();
    let (listener, every) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Duration::from_millis(50));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let user = async {
        let zk = Curator::builder(&servers).connect().await.unwrap();
        let discovery = ServiceDiscovery::new(&zk, "/examples/services").unwrap();
        let listed = async || discovery.instances("web").await.unwrap().pop();
        let port = eventually_some("it is listed", listed).await.port.unwrap();
        let get = async |path: &str| {
            let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            let mut response = String::new();
            socket.read_to_string(&mut response).await.map(|_| response).unwrap()
        };
        assert!(get("/ready").await.contains("200 OK") && get("/").await.ends_with("Hello"));
        let config = zk.create("/examples/web/config").data(r#"{"greeting": "Hi"}"#);
        config.with_parents().await.unwrap();
        eventually("it follows", async || get("/").await.ends_with("Hi")).await;
        assert!(get("/metrics").await.contains(r#"curator_caches{status="in_sync"} 1"#));
        let report = Schedule::every(&zk, "/examples/web/report", every).unwrap();
        eventually("it reports", async || report.last_run().await.unwrap().is_some()).await;
        drop(stop);
        eventually("it has left", async || listed().await.is_none()).await;
    };
    let service = serve(&servers, listener, every, stopped.map(drop));
    curator_test::within("the example", async { tokio::join!(service, user) }).await.0.unwrap();
}
