//! `ls -l`, `du`, `find`, `ephemerals` and `acl set -r`.

use curator_recipes::CreateMode;
use serde_json::json;

use crate::support::Ctl;

async fn planted() -> Ctl {
    let ctl = Ctl::zookeeper().await;
    for (path, data) in [("/t/a/one.json", "1"), ("/t/a/two.txt", "22"), ("/t/b.json", "55555")] {
        ctl.ok(&["create", "-p", path, data]).await;
    }
    ctl
}

#[tokio::test]
async fn a_long_listing_shows_each_childs_metadata() {
    let ctl = planted().await;
    ctl.ok(&["set", "/t/b.json", "666666"]).await;
    let stat = ctl.run(&["stat", "/t/b.json", "--json"]).await.ok().json().remove(0);
    let listed = ctl.ok(&["ls", "-l", "/t"]).await;
    let (folder, file) = listed.split_once('\n').unwrap();
    assert!(folder.starts_with("0\t2\t0\t") && folder.ends_with("\t-\ta"), "{folder}");
    assert_eq!(file, format!("6\t0\t1\t{}\t-\tb.json\n", stat["mtime"].as_str().unwrap()));
    let mut json = ctl.run(&["ls", "-l", "/t", "--json"]).await.ok().json().remove(1);
    assert_eq!(json.as_object_mut().unwrap().remove("name").unwrap(), "b.json");
    assert_eq!(json, stat);
}

#[tokio::test]
async fn sizes_are_summed_and_a_hidden_part_is_named() {
    let ctl = planted().await;
    assert_eq!(ctl.ok(&["du", "/t"]).await, "3\t3\t/t/a\n1\t5\t/t/b.json\n5\t8\t/t\n");
    let total = ctl.run(&["du", "/t", "--depth", "0", "--json"]).await.ok().json();
    assert_eq!(total, [json!({ "nodes": 5, "bytes": 8, "path": "/t" })]);
    ctl.user("alice").ok(&["acl", "set", "/t/a", "auth::cdrwa"]).await;
    let partial = ctl.run(&["du", "/t", "--depth", "0"]).await.fails(6, "/t/a: permission denied");
    assert_eq!(partial.text(), "3\t5\t/t\n");
    for command in ["find", "ephemerals"] {
        ctl.run(&[command, "/t"]).await.fails(6, "/t/a: permission denied");
        ctl.run(&[command, "/missing"]).await.fails(3, "no such node");
    }
}

#[tokio::test]
async fn nodes_are_found_by_name_size_age_and_session() {
    let ctl = planted().await;
    let clients = [ctl.client().await, ctl.client().await];
    let sessions = clients.each_ref().map(|zk| zk.session().id().unwrap().to_string());
    for (zk, path) in [(0, "/t/z"), (1, "/t/m"), (0, "/t/a/e")] {
        clients[zk].create(path).data("").mode(CreateMode::Ephemeral).await.unwrap();
    }
    for (conditions, found) in [
        ("--name *.json", "/t/a/one.json /t/b.json"),
        ("--name *.json --depth 1", "/t/b.json"),
        ("--name [a-b] --newer 1h", "/t/a"),
        ("--min-bytes 2", "/t/a/two.txt /t/b.json"),
        ("--min-children 4", "/t"),
        ("--older 1h", ""),
        ("--older 0 --name t", "/t"),
        ("--newer 0", ""),
        ("--ephemeral", "/t/a/e /t/m /t/z"),
        (&format!("--session {}", sessions[1]), "/t/m"),
    ] {
        let arguments: Vec<_> = ["find", "/t"].into_iter().chain(conditions.split(' ')).collect();
        assert_eq!(ctl.ok(&arguments).await.trim_end().replace('\n', " "), found, "{conditions}");
    }
    let [first, second] = &sessions;
    assert!(ctl.ok(&["find", "-l", "/t/m"]).await.ends_with(&format!("\t{second}\t/t/m\n")));
    let expected = format!("{first}\t/t/a/e\n{first}\t/t/z\n{second}\t/t/m\n");
    assert_eq!(ctl.ok(&["ephemerals", "/t"]).await, expected);
    let one = ctl.run(&["ephemerals", "/t", "--session", &second[2..], "--json"]).await.ok().json();
    assert_eq!(one, [json!({ "session": second, "path": "/t/m" })]);
}

#[tokio::test]
async fn an_acl_that_shuts_its_setter_out_still_reaches_the_whole_tree() {
    let ctl = planted().await;
    ctl.user("bob").ok(&["create", "/t/a/bobs", "--acl", "auth::cdrwa,world:anyone:r"]).await;
    let acl = format!("digest:{}:r", curator_recipes::Identity::digest("alice", Ctl::PASSWORD).id);
    let set = ctl.run(&["acl", "set", "-r", "/t", &acl, "--json"]).await.fails(6, "/t/a/bobs");
    assert_eq!(set.json(), [json!({ "path": "/t", "changed": 5 })]);
    for path in ["/t", "/t/a", "/t/a/one.json", "/t/a/two.txt", "/t/b.json"] {
        assert_eq!(ctl.user("alice").ok(&["acl", "get", path]).await, "digest:alice:x:r\n");
    }
}
