use curator_test::Port;
use rustix::process::Signal;

use crate::support::Ctl;

#[tokio::test]
async fn it_serves_the_other_commands_until_a_signal() {
    let mut server = Ctl::bare().spawn(&["dev-server", "--port", "0"]);
    let address = server.line().await;
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let ctl = Ctl::bare().env("CURATOR_CONNECT", address);
    ctl.ok(&["create", "--parents", "/config/rate", "5"]).await;
    assert_eq!(ctl.ok(&["get", "/config/rate"]).await, "5");
    assert_eq!(ctl.ok(&["lock", "/locks/a", "--", "echo", "held"]).await, "held\n");

    server.signal(Signal::INT);
    assert_eq!(server.wait().await.fails(130, "for tests").text(), "");
}

#[tokio::test]
async fn it_takes_the_given_port_unless_that_is_taken() {
    let port = Port::reserve().expect("a port is free");
    let arguments = ["--json", "dev-server", "--port", &port.number().to_string()];
    let mut server = Ctl::bare().spawn(&arguments);
    assert_eq!(server.line().await, format!(r#"{{"connect":"{}"}}"#, port.address()));

    Ctl::bare().run(&arguments).await.fails(1, &format!("cannot listen on {}", port.address()));
    Ctl::bare().run(&["dev-server", "--port", "65536"]).await.fails(2, "--port");
}

#[tokio::test]
async fn with_bookies_it_serves_logs_too() {
    let arguments = ["dev-server", "--port", "0", "--bookies", "3"];
    let mut server = Ctl::bare().spawn(&arguments);
    let (connect, uri) = (server.line().await, server.line().await);
    assert_eq!(uri, format!("zk+hierarchical://{connect}/ledgers"));
    let ctl = Ctl::bare().env("CURATOR_LEDGER_URI", uri);
    ctl.shell(r#"echo hello | "$0" log append /logs/events"#).finish().await.ok();
    assert_eq!(ctl.ok(&["log", "read", "/logs/events"]).await, "hello\n");

    let line = Ctl::bare().spawn(&[&["--json"], &arguments[..]].concat()).line().await;
    let printed: serde_json::Value = serde_json::from_str(&line).expect("the line is JSON");
    let connect = printed["connect"].as_str().expect("it names ZooKeeper");
    assert_eq!(printed["ledger_uri"], format!("zk+hierarchical://{connect}/ledgers"));

    for count in ["17", "-1"] {
        Ctl::bare().run(&["dev-server", "--bookies", count]).await.fails(2, "0..=16");
    }
}
