//! `status`, `whoami`, `quota`, `config` and `reconfig`, on real servers.

use curator_test::{Direction, Match, Op, ZooKeeper, eventually, java};
use serde_json::{Value, json};

use crate::support::Ctl;

#[tokio::test]
async fn status_tells_roles_lag_and_outages_with_stock_words() {
    let builder = ZooKeeper::builder().servers(2).observers(1).proxied_links();
    let ensemble = builder.property("4lw.commands.whitelist", "srvr").start().await;
    let (leader, follower) = (ensemble.leader().await, ensemble.follower().await);
    let observer = ensemble.observer().await;
    let hosts = [leader, follower, observer].map(|server| server.connect_string());
    let ctl = Ctl::bare().env("CURATOR_CONNECT", hosts.join(","));
    let column = async |name: &str| {
        let rows = ctl.run(&["status", "--json"]).await.json();
        rows.iter().map(|row| row[name].clone()).collect::<Value>()
    };
    assert_eq!(column("role").await, json!(["leader", "follower", "observer"]));
    let text = ctl.ok(&["status"]).await;
    assert!(text.starts_with(&format!("{}\tleader\tlag=0 connections=", hosts[0])), "{text}");
    assert!(text.contains(&format!(" version={}\n", java::zookeeper_version())), "{text}");
    assert!(column("latency_mean_ms").await[1].is_number());

    let mut probe = curator_test::Probe::connect(leader.address()).await.unwrap();
    let only = |index: usize| ["status", "--json", "--connect", &hosts[index]];
    assert_eq!(ctl.run(&only(1)).await.ok().json()[0]["lag"], Value::Null);
    observer.link_to(leader).silence_only(Direction::ToClient);
    for n in 0..50 {
        probe.create(&format!("/{n}"), b"").await.unwrap();
    }
    let lags = column("lag").await;
    assert!(lags[0] == 0 && lags[2].as_u64().unwrap() >= 50, "{lags}");
    ensemble.heal();
    eventually("the observer catches up", async || column("lag").await == json!([0, 0, 0])).await;

    follower.kill();
    let is_down = async || column("error").await[0] == "it is running, but has no quorum";
    eventually("the leader steps down", is_down).await;
    let down = ctl.run(&["status"]).await.fails(5, "").text();
    assert!(down.contains(&format!("{}\tunavailable\tConnection refused", hosts[1])), "{down}");
}

#[tokio::test]
async fn members_are_shown_removed_and_added() {
    let ensemble = ZooKeeper::builder().servers(2).observers(1).start().await;
    let proxy = ensemble.leader().await.proxy();
    let ctl = Ctl::bare().env("CURATOR_CONNECT", proxy.connect_string());
    let (user, password) = ZooKeeper::SUPER_USER.split_once(':').unwrap();
    let admin = ctl.env("CURATOR_USER", user).env("CURATOR_PASSWORD", password);
    let before = ctl.run(&["config", "--json"]).await.ok().json().remove(0);
    let (observer, version) = (&before["members"][2], before["version"].as_str().unwrap());
    assert_eq!(observer["role"], "observer");
    assert_eq!(observer["client_address"], ensemble.server(2).connect_string());
    assert_eq!(ctl.run(&["status", "--members", "--json"]).await.ok().json().len(), 3);

    ctl.run(&["reconfig", "--remove", "3"]).await.fails(6, "super user");
    admin.run(&["reconfig", "--remove", "4"]).await.fails(2, "server 4 is no member");
    admin.run(&["reconfig", "--add", "4=localhost:2181"]).await.fails(2, "HOST:PORT:PORT");
    let removed = admin.ok(&["reconfig", "--remove", "3", "--if-version", version]).await;
    assert_eq!(removed.matches("server.").count(), 2);
    assert_eq!(ctl.ok(&["config"]).await, removed);

    let line = observer["line"].as_str().unwrap();
    admin.run(&["reconfig", "--add", line, "--if-version", version]).await.fails(4, "version");
    let lost = proxy.on(Match::request(Op::Reconfig)).lose_reply();
    let added = admin.run(&["reconfig", "--add", &line["server.".len()..], "--json"]).await.ok();
    assert!(lost.has_fired());
    assert_eq!(added.json()[0]["members"], before["members"]);

    let never_sent = proxy.on(Match::request(Op::Reconfig)).cut();
    let voters: Vec<_> = removed.lines().take(2).collect();
    let replaced = admin.ok(&["reconfig", "--members", &voters.join(",")]).await;
    assert!(never_sent.has_fired());
    assert!(replaced.lines().take(2).eq(voters) && !replaced.contains("server.3"), "{replaced}");
}

#[tokio::test]
async fn a_standalone_server_has_no_members_and_knows_who_we_are() {
    let ctl = Ctl::other_ensemble().await;
    assert_eq!(ctl.run(&["config"]).await.fails(0, "standalone").text(), "version=0\n");
    assert!(ctl.ok(&["status", "--members"]).await.contains("\tstandalone\tlag=0 "));
    assert_eq!(ctl.ok(&["whoami"]).await, "ip:127.0.0.1\n");
    let identities = ctl.user("alice").run(&["whoami", "--json"]).await.ok().json();
    assert!(identities.contains(&json!({ "scheme": "digest", "id": "alice" })), "{identities:?}");
}

#[tokio::test]
async fn a_quota_is_set_counted_enforced_and_removed() {
    let ctl = Ctl::other_ensemble().await;
    let (address, chroot) = ctl.variable("CURATOR_CONNECT").split_once('/').unwrap();
    ctl.ok(&["create", "-p", "/a/q/one", "123"]).await;
    ctl.ok(&["create", "/a/r"]).await;
    ctl.run(&["quota", "get", "/a/q"]).await.fails(3, "no quota");
    ctl.run(&["quota", "set", "/missing", "--hard-nodes", "3"]).await.fails(3, "no such node");
    ctl.ok(&["quota", "set", "/a/q", "--hard-nodes", "3"]).await;
    ctl.ok(&["quota", "set", "/a/q", "--soft-bytes", "100"]).await;
    ctl.ok(&["quota", "set", "/a/r", "--hard-bytes", "0"]).await;
    for nested in ["/a", "/a/q/one"] {
        ctl.run(&["quota", "set", nested, "--soft-nodes", "9"]).await.fails(4, "cannot be nested");
    }
    ctl.run(&["quota", "set", "/a/q", "--hard-bytes", &u64::MAX.to_string()])
        .await
        .fails(2, "2^63");

    ctl.ok(&["create", "/a/q/two", "45"]).await;
    ctl.run(&["create", "/a/q/three"]).await.fails(1, "quota exceeded");
    ctl.run(&["set", "/a/r", "x"]).await.fails(1, "quota exceeded");
    let expected = json!({
        "path": format!("/{chroot}/a/q"), "nodes": 3, "soft_nodes": null, "hard_nodes": 3,
        "bytes": 5, "soft_bytes": 100, "hard_bytes": null,
    });
    assert_eq!(ctl.run(&["quota", "get", "/a/q/one", "--json"]).await.ok().json(), [expected]);
    let listed = format!("/{chroot}/a/q\t3\t-\t3\t5\t100\t-\n/{chroot}/a/r\t1\t-\t-\t0\t-\t0\n");
    assert_eq!(ctl.ok(&["quota", "list"]).await, listed);

    ctl.run(&["quota", "rm", "/a/q/one"]).await.fails(3, "of its own");
    ctl.ok(&["quota", "rm", "/a/q"]).await;
    ctl.ok(&["create", "/a/q/three"]).await;
    ctl.run(&["set", "/a/r", "x"]).await.fails(1, "quota exceeded");
    ctl.ok(&["quota", "rm", "/a/r"]).await;
    let folder = format!("/zookeeper/quota/{chroot}");
    ctl.run(&["stat", &folder, "--connect", address]).await.fails(3, "no such node");
}

#[tokio::test]
async fn a_quota_is_changed_once_though_replies_are_lost() {
    let proxy = crate::support::other_ensemble().await.proxy();
    let ctl = Ctl::bare().env("CURATOR_CONNECT", proxy.connect_string());
    ctl.ok(&["create", "/lost-replies"]).await;
    for (command, left) in [("set --soft-nodes=5", "5"), ("set --soft-nodes=6", "6"), ("rm", "")] {
        let lost = proxy.on(Match::request(Op::Multi).path_contains("/quota/")).lose_reply();
        let words = ["quota"].into_iter().chain(command.split(' ')).chain(["/lost-replies"]);
        ctl.ok(&words.collect::<Vec<_>>()).await;
        assert!(lost.has_fired());
        let listed = ctl.ok(&["quota", "list", "/lost-replies"]).await;
        assert_eq!(listed.split('\t').nth(2).unwrap_or_default(), left);
    }
}
