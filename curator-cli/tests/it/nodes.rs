//! Reading, writing and watching znodes.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use curator_recipes::Curator;
use curator_test::{Match, Op, ScratchDir, ZooKeeper, eventually};
use futures::future::try_join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{BINARY, Ctl};

/// Makes `/big` with this many children, each of which has one child.
async fn plant(ctl: &Ctl, children: usize) {
    let zk = Curator::builder(ctl.variable("CURATOR_CONNECT"))
        .connect()
        .await
        .expect("the server is up");
    zk.create("/big").await.expect("the server is up");
    let paths = (0..children).flat_map(|n| [format!("/big/{n:04}"), format!("/big/{n:04}/leaf")]);
    try_join_all(paths.map(|path| zk.create(path).send())).await.expect("the server is up");
    zk.close().await;
}

#[tokio::test]
async fn a_node_is_created_set_and_deleted() {
    let ctl = Ctl::zookeeper().await;
    ctl.run(&["create", "/a/b"]).await.fails(3, "--parents");
    assert_eq!(ctl.ok(&["create", "--parents", "//a//b/", "one"]).await, "/a/b\n");
    ctl.run(&["create", "/a/b", "two"]).await.fails(4, "already exists");
    assert_eq!(ctl.ok(&["get", "/a/b/"]).await, "one");
    assert_eq!(ctl.ok(&["create", "--or-set", "/a/b", "two"]).await, "/a/b\n");
    assert_eq!(ctl.ok(&["get", "/a/b"]).await, "two");
    ctl.run(&["set", "/a/b", "x", "--if-version", "0"]).await.fails(4, "another version");
    assert_eq!(ctl.ok(&["set", "/a/b", "three", "--if-version", "1"]).await, "");

    let stat = ctl.run(&["--json", "stat", "/a/b"]).await.ok().json().remove(0);
    assert_eq!((&stat["version"], &stat["data_length"]), (&json!(2), &json!(5)));
    assert!(humantime::parse_rfc3339(stat["mtime"].as_str().unwrap()).is_ok());
    assert!(ctl.ok(&["stat", "/a"]).await.contains("\nnum_children: 1\n"));

    ctl.run(&["rm", "/a"]).await.fails(4, "has children");
    ctl.run(&["rm", "/a/b", "--if-version", "0"]).await.fails(4, "another version");
    assert_eq!(ctl.ok(&["rm", "/a/b"]).await, "");
    for command in
        [&["ls"][..], &["tree"], &["stat"], &["get"], &["rm"], &["rm", "-r"], &["acl", "get"]]
    {
        ctl.run(&[command, &["/a/b"]].concat()).await.fails(3, "/a/b: no such node");
    }
    ctl.run(&["set", "/a/b", "x"]).await.fails(3, "no such node");
    ctl.ok(&["rm", "-rf", "/a/b"]).await;
    ctl.ok(&["rm", "-f", "/a/b"]).await;
}

#[tokio::test]
async fn nodes_can_be_numbered_or_left_to_the_server_to_delete() {
    let ctl = Ctl::zookeeper().await;
    assert_eq!(ctl.ok(&["create", "-ps", "/q/n-"]).await, "/q/n-0000000000\n");
    assert_eq!(ctl.ok(&["create", "--sequential", "/q//"]).await, "/q/0000000001\n");
    ctl.ok(&["create", "--ttl", "100ms", "/brief"]).await;
    ctl.ok(&["create", "--container", "/box"]).await;
    ctl.ok(&["create", "/box/last"]).await;
    ctl.ok(&["rm", "/box/last"]).await;
    eventually("the server deletes both", async || ctl.ok(&["ls"]).await == "q\n").await;
}

#[tokio::test]
async fn data_comes_back_byte_for_byte() {
    let ctl = Ctl::zookeeper().await;
    ctl.ok(&["create", "/a"]).await;
    let stored = async || ctl.run(&["get", "/a"]).await.ok().stdout;
    for data in [&b"-5"[..], b"-Xmx1g", b"-----BEGIN X", b"", b"\xff\xfe\x1b\r\n", b" a\n\n"] {
        ctl.ok(&["set".as_ref(), "/a".as_ref(), OsStr::from_bytes(data)]).await;
        assert_eq!(stored().await, data);
    }
    for data in ["-", "--json", "--"] {
        ctl.ok(&["set", "/a", "--", data]).await;
        assert_eq!(stored().await, data.as_bytes());
    }
    let large: Vec<u8> = (0..=255).cycle().take(1_000_000).collect();
    ctl.feed(&["set", "/a", "-"], large.clone()).await.ok();
    assert!(stored().await == large);
    ctl.feed(&["set", "/a", "-"], vec![0; 3 << 20]).await.fails(1, "limit");
    ctl.run(&["set", "/a", "--file", "/dev/zero"]).await.fails(1, "limit");

    let folder = ScratchDir::new().unwrap();
    let file = folder.path().join("data");
    fs::write(&file, b"\0\xff").unwrap();
    ctl.ok(&["create", "/b", "--file", file.to_str().unwrap()]).await;
    let got = ctl.run(&["get", "/b", "--json"]).await.ok().json();
    assert_eq!(got, [json!({ "path": "/b", "data": { "base64": "AP8=" }, "version": 0 })]);
}

#[tokio::test]
async fn a_terminal_gets_escaped_text() {
    let ctl = Ctl::zookeeper().await;
    ctl.feed(&["create", "/a\u{202e}", "-"], b"\x1b[2J\xc2\x9b\xff\r\n\xc3\xa9").await.ok();
    let screen = async |arguments| ctl.on_terminal(BINARY, arguments).wait().await.ok().text();
    assert_eq!(screen(&["get", "/a\u{202e}"]).await, "\\u{1b}[2J\\u{9b}\\xff\\r\r\né\r\n");
    assert_eq!(screen(&["ls", "/"]).await, "a\\u{202e}\r\n");
    assert_eq!(ctl.ok(&["ls", "/"]).await, "a\u{202e}\n");
}

#[tokio::test]
async fn listings_are_sorted() {
    let ctl = Ctl::zookeeper().await;
    for path in ["/z", "/m/y/deep", "/m/b", "/m-2", "/a b"] {
        ctl.ok(&["create", "-p", path]).await;
    }
    assert_eq!(ctl.ok(&["ls", "/"]).await, "a b\nm\nm-2\nz\n");
    assert_eq!(ctl.ok(&["tree", "/"]).await, "/\n/a b\n/m\n/m/b\n/m/y\n/m/y/deep\n/m-2\n/z\n");
    assert_eq!(ctl.ok(&["tree", "/m", "--depth", "1"]).await, "/m\n/m/b\n/m/y\n");
    assert_eq!(ctl.ok(&["tree", "/m", "--depth", "0"]).await, "/m\n");
    let listed = ctl.run(&["--json", "ls", "/m/y"]).await.ok().json();
    assert_eq!(listed, [json!({ "name": "deep", "path": "/m/y/deep" })]);
    let removed = ctl.run(&["--json", "rm", "-r", "/m"]).await.ok().json();
    assert_eq!(removed, [json!({ "path": "/m", "deleted": 4 })]);
    assert_eq!(ctl.ok(&["ls", "/"]).await, "a b\nm-2\nz\n");
}

#[tokio::test]
async fn a_script_needs_yes_to_delete_a_large_tree() {
    let ctl = Ctl::zookeeper().await;
    plant(&ctl, 500).await;
    ctl.feed(&["rm", "-r", "/big"], "y\n").await.fails(8, "--yes");
    let listed = ctl.ok(&["tree", "/big"]).await;
    assert!(listed.lines().count() == 1001 && listed.lines().is_sorted());
    let removed = ctl.run(&["rm", "-r", "/big", "--yes", "--json"]).await.ok();
    assert_eq!((&removed.json()[0]["deleted"], removed.stderr.as_str()), (&json!(1001), ""));
    plant(&ctl, 100).await;
    ctl.ok(&["rm", "-r", "/big"]).await;
    assert_eq!(ctl.ok(&["ls", "/"]).await, "");
}

#[tokio::test]
async fn a_person_is_asked_and_sees_progress() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    plant(&ctl, 60).await;
    for (answer, code, left) in [("\n", 8, "big\n"), ("Y\n", 0, "")] {
        let mut rm = ctl.on_terminal(BINARY, &["rm", "-r", "/big"]);
        assert!(rm.until("[y/N]").await.contains("more than 100 nodes at /big"));
        // Another thread draws the count, and it may never be scheduled during such a short job.
        let deleting = proxy.on(Match::request(Op::Multi).path_contains("/big")).hold();
        rm.write(answer);
        if code == 0 {
            rm.until("nodes deleted").await;
        }
        deleting.release();
        let screen = rm.wait().await.fails(code, "").text();
        assert!(code == 0 || !screen.contains("nodes deleted"), "{screen}");
        assert_eq!(ctl.ok(&["ls", "/"]).await, left);
    }
}

#[tokio::test]
async fn a_closed_pipe_ends_quietly_and_a_full_disk_does_not() {
    let ctl = Ctl::zookeeper().await;
    ctl.feed(&["create", "/a", "-"], vec![b'x'; 900_000]).await.ok();
    ctl.ok(&["create", "/b", "x"]).await;
    for script in [r#""$0" get /a | head -c 1"#, r#""$0" watch /b | head -n 1"#] {
        assert_eq!(ctl.shell(script).finish().await.ok().stderr, "");
    }
    #[cfg(target_os = "linux")]
    ctl.shell(r#""$0" get /b > /dev/full"#).finish().await.fails(1, "cannot write to stdout");
}

#[tokio::test]
async fn watch_prints_the_current_nodes_and_then_a_line_for_each_change() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    ctl.ok(&["create", "-p", "/w/a", "one"]).await;
    let (mut all, mut one) =
        (ctl.spawn(&["watch", "-r", "/w"]), ctl.spawn(&["watch", "/w", "--json"]));
    assert_eq!([all.line().await, all.line().await], ["current\t/w\t", "current\t/w/a\tone"]);
    assert_eq!(one.line().await, r#"{"data":"","event":"current","path":"/w","version":0}"#);

    ctl.ok(&["set", "/w/a", "two\r\nlines \\n"]).await;
    assert_eq!(all.line().await, "changed\t/w/a\ttwo\\r\\nlines \\\\n");
    proxy.cut();
    ctl.ok(&["create", "/w/b", "new"]).await;
    assert_eq!(all.line().await, "created\t/w/b\tnew");
    ctl.ok(&["rm", "/w/a"]).await;
    assert_eq!(all.line().await, "deleted\t/w/a\t");
    ctl.ok(&["set", "/w", "top"]).await;
    assert_eq!(one.line().await, r#"{"data":"top","event":"changed","path":"/w","version":1}"#);
    one.signal(Signal::INT);
    assert_eq!(one.wait().await.fails(130, "").text(), "");
}

#[tokio::test]
async fn watch_waits_for_a_missing_node() {
    let ctl = Ctl::zookeeper().await;
    let mut watch = ctl.spawn(&["watch", "/later"]);
    watch.says("waiting for it").await;
    ctl.ok(&["create", "/later", "x"]).await;
    assert_eq!(watch.line().await, "created\t/later\tx");
}
