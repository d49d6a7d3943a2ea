//! `export`, `import`, `cp` and `diff`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use curator_recipes::{CreateMode, Identity};
use curator_test::{Match, Op, ScratchDir, ZooKeeper};
use serde_json::{Value, json};

use crate::support::Ctl;

const OPEN: &str = "world:anyone:cdrwa";

/// An export of nodes that are given as path, data and ACL.
fn export_of(nodes: &[(&str, &str, &str)]) -> String {
    let line = |(path, data, acl): &(&str, &str, &str)| {
        let acl: Vec<_> = acl.split(',').collect();
        format!("{}\n", json!({ "path": path, "data": data, "acl": acl }))
    };
    let lines: String = nodes.iter().map(line).collect();
    format!("{{\"curator_tree\":1}}\n{lines}{{\"nodes\":{}}}\n", nodes.len())
}

/// An export with `count` children, each of which has the ACL `acl` and one child.
fn wide_export(count: usize, acl: &str) -> String {
    let paths: Vec<_> = (0..count).map(|n| [format!("/{n:04}"), format!("/{n:04}/leaf")]).collect();
    let nodes = paths.iter().flatten().map(|path| (&**path, "x", acl));
    export_of(&[("/", "", OPEN)].into_iter().chain(nodes).collect::<Vec<_>>())
}

/// The ACL entry of a user of [`Ctl::user`].
fn entry(user: &str, letters: &str) -> String {
    format!("digest:{}:{letters}", Identity::digest(user, Ctl::PASSWORD).id)
}

#[tokio::test]
async fn a_tree_keeps_its_bytes_and_acls_and_loses_its_ephemeral_nodes() {
    let (old, new) =
        (Ctl::zookeeper().await.user("alice"), Ctl::other_ensemble().await.user("alice"));
    let binary: Vec<u8> = (0..=255).cycle().take(900_000).collect();
    let text = "é\u{1f600}\u{202e}\x1b[2J\r\n\"\\ \x7f";
    old.ok(&["create", "-p", "/t/a b/\"ü", text]).await;
    old.feed(&["create", "/t/a-b", "-", "--acl", "auth::ra,ip:10.0.0.0/8:w"], binary.clone())
        .await
        .ok();
    old.ok(&["create", "-p", "/t/_receipts/slot"]).await;
    old.ok(&["create", "/t/_receipts-2"]).await;
    let zk = old.client().await;
    zk.create("/t/member").mode(CreateMode::Ephemeral).await.unwrap();

    let exported = old.run(&["export", "/t"]).await.ok();
    assert!(exported.stdout.iter().all(|byte| matches!(byte, b' '..=b'~' | b'\n')));
    let paths: Vec<_> = exported.json().iter().map(|line| line["path"].clone()).collect();
    assert_eq!(Value::from(paths), json!([null, "/", "/a b", "/a b/\"ü", "/a-b", null]));
    let imported = new.feed(&["import", "/u", "--json"], exported.stdout.clone()).await.ok().json();
    assert_eq!(imported, [json!({ "path": "/u", "created": 4, "overwritten": 0, "unchanged": 0 })]);
    assert_eq!(new.ok(&["get", "/u/a b/\"ü"]).await, text);
    assert!(new.run(&["get", "/u/a-b"]).await.ok().stdout == binary);
    let acl = format!("{}\nip:10.0.0.0/8:w\n", entry("alice", "ra"));
    assert_eq!(new.ok(&["acl", "get", "/u/a-b"]).await, acl);
    assert!(new.run(&["export", "/u"]).await.ok().stdout == exported.stdout);

    let again = new.feed(&["import", "/u"], exported.stdout).await.ok().text();
    assert_eq!(again, "0 created, 0 overwritten, 4 unchanged\n");
    old.run(&["export", "/t/member"]).await.fails(3, "ephemeral");
    old.run(&["export", "/missing"]).await.fails(3, "no such node");
}

#[tokio::test]
async fn the_servers_own_nodes_stay_out_of_an_export_of_the_root() {
    let server = ZooKeeper::embedded();
    let ctl = Ctl::bare().env("CURATOR_CONNECT", server.connect_string());
    ctl.ok(&["create", "-p", "/a/zookeeper"]).await;
    let exported = ctl.run(&["export", "/"]).await.ok();
    assert_eq!(exported.json().last().unwrap()["nodes"], 3);
    let chroot = Ctl::zookeeper().await;
    chroot.feed(&["import", "/"], exported.stdout).await.ok();
    assert_eq!(chroot.ok(&["tree", "/a"]).await, "/a\n/a/zookeeper\n");
    ctl.run(&["rm", "-r", "/zookeeper"]).await.fails(2, "servers' own");
    ctl.ok(&["rm", "-r", "/a/zookeeper"]).await;
}

#[tokio::test]
async fn a_file_that_is_cut_anywhere_changes_nothing() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    let whole = wide_export(600, OPEN);
    let last_line = whole.trim_end().rfind('\n').unwrap();
    for end in [0, 7, 19, whole.len() / 2, last_line - 1, last_line + 1, whole.len() - 3] {
        let cause = ["empty", "no export"].get(end.div_ceil(7)).unwrap_or(&"cut short");
        ctl.feed(&["import", "/t"], &whole[..end]).await.fails(1, cause);
    }
    let without_a_leaf: Vec<_> = whole.lines().filter(|line| !line.contains("0007/leaf")).collect();
    ctl.feed(&["import", "/t"], without_a_leaf.join("\n")).await.fails(1, "counts 1201 nodes");
    ctl.feed(&["import", "/t"], whole.repeat(2)).await.fails(1, "line 1204");
    assert_eq!(proxy.count(Match::requests().path_contains("/t/")), 0);
    ctl.run(&["stat", "/t"]).await.fails(3, "");
}

#[tokio::test]
async fn a_file_that_an_editor_has_saved_imports_the_same() {
    let ctl = Ctl::zookeeper().await;
    let tidy = export_of(&[("/", " a\r\n\n", OPEN), ("/é", "\u{feff}ü ", "world:anyone:r")]);
    ctl.feed(&["import", "/tidy"], tidy.clone()).await.ok();
    let saved = [
        tidy.replace('\n', "\r\n"),
        format!("\u{feff}{tidy}"),
        format!("\u{feff}\r\n{}", tidy.replace('\n', " \t\r\n\r\n  ")),
        tidy.trim_end().into(),
    ];
    for (index, text) in saved.into_iter().enumerate() {
        ctl.feed(&["import", &format!("/{index}")], text).await.ok();
        ctl.ok(&["diff", "/tidy", &format!("/{index}")]).await;
    }
    let utf16: Vec<_> = tidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    ctl.feed(&["import", "/t"], utf16).await.fails(1, "save the file as UTF-8");
    ctl.feed(&["import", "/t"], tidy.replace('\n', "\r")).await.fails(1, "LF or CRLF");
}

#[tokio::test]
async fn a_malformed_file_is_refused_by_line_and_not_quoted() {
    let ctl = Ctl::zookeeper().await;
    let top = ("/", "hunter2", OPEN);
    for (text, cause) in [
        (export_of(&[top, ("/a/b", "", OPEN)]), "line 3 of the export: /a/b is out of place"),
        (export_of(&[top, ("/a", "", OPEN), ("/a", "", OPEN)]), "line 4"),
        (export_of(&[top, top]), "line 3"),
        (export_of(&[("/a", "", OPEN)]), "line 2"),
        (export_of(&[top, ("/../a", "", OPEN)]), "relative name"),
        (export_of(&[("/", "", "digest:alice:hunter2")]), "SCHEME:ID:PERMISSIONS"),
        (export_of(&[("/", "", "digest:alice:x:r")]), "with its hash"),
        (export_of(&[top]).replace("\"data\"", "\"hunter2\""), "line 2"),
        (export_of(&[top]).replace("tree\":1", "tree\":2"), "newer release"),
        (export_of(&[top, ("/big", &"x".repeat(1 << 20), OPEN)]), "/t/big: 1048"),
    ] {
        assert!(
            !ctl.feed(&["import", "/t"], text).await.fails(1, cause).stderr.contains("hunter2")
        );
    }
    ctl.feed(&["import", "/t/u"], export_of(&[top])).await.fails(3, "/t: no such node: create it");
    ctl.run(&["stat", "/t"]).await.fails(3, "");
}

#[tokio::test]
async fn a_node_at_the_size_limit_is_imported() {
    let ctl = Ctl::zookeeper().await;
    let chroot = ctl.variable("CURATOR_CONNECT").split_once('/').unwrap().1;
    let data = "x".repeat(0xf_ffff - 52 - chroot.len());
    ctl.feed(&["import", "/t"], export_of(&[("/", &data, OPEN)])).await.ok();
    assert!(ctl.ok(&["get", "/t"]).await == data);
}

#[tokio::test]
async fn nothing_is_overwritten_unless_told() {
    let ctl = Ctl::zookeeper().await;
    ctl.ok(&["create", "-p", "/t/b", "old"]).await;
    ctl.ok(&["create", "/t/extra"]).await;
    let file = export_of(&[("/", "", OPEN), ("/a", "", OPEN), ("/b", "new", "world:anyone:r")]);
    let before = ctl.ok(&["export", "/t"]).await;

    ctl.feed(&["import", "/t"], file.clone()).await.fails(4, "--overwrite");
    let dry = ctl.feed(&["import", "/t", "--dry-run"], file.clone()).await.fails(4, "/t/b");
    assert_eq!(dry.text(), "create\t/t/a\nconflict\t/t/b\n");
    let dry = ctl.user("alice").feed(&["import", "/t", "-n", "--overwrite"], file.clone()).await;
    assert_eq!(dry.ok().text(), "create\t/t/a\noverwrite\t/t/b\n");
    assert_eq!(ctl.ok(&["export", "/t"]).await, before);

    let done = ctl.user("alice").feed(&["import", "/t", "--overwrite"], file.clone()).await.ok();
    assert_eq!(done.text(), "1 created, 1 overwritten, 1 unchanged\n");
    let left = ctl.feed(&["diff", "/t", "--file", "-"], file.clone()).await.fails(4, "");
    assert_eq!(left.text(), "only-first\t/t/extra\n");

    let zk = ctl.client().await;
    zk.delete("/t/a").await.unwrap();
    zk.create("/t/a").mode(CreateMode::Ephemeral).await.unwrap();
    ctl.feed(&["import", "/t", "--overwrite"], file).await.fails(4, "ephemeral");
}

#[tokio::test]
async fn a_node_that_changes_after_the_plan_is_not_overwritten() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    ctl.ok(&["create", "/t", "old"]).await;
    let zk = ctl.client().await;
    // The first read looks for nodes that ledgers depend on, and the second is the plan's.
    let held = proxy.on(Match::reply(Op::MultiRead)).skip(1).hold();
    let mut import = ctl.spawn(&["import", "/t", "--overwrite"]);
    import.write(export_of(&[("/", "imported", OPEN)]));
    import.close_stdin();
    held.fired().await;
    zk.set("/t", "newer").await.unwrap();
    held.release();
    import.wait().await.fails(4, "another version");
    assert_eq!(ctl.ok(&["get", "/t"]).await, "newer");
}

#[tokio::test]
async fn a_protected_node_is_never_opened_up() {
    let ctl = Ctl::zookeeper().await;
    let (alice, bob) = (ctl.user("alice"), ctl.user("bob"));
    alice.ok(&["create", "-p", "/t/key", "hunter2", "--acl", "auth::cdrwa"]).await;

    // What cannot be read whole is not copied in part.
    let partial = bob.run(&["export", "/t"]).await.fails(6, "/t/key: permission denied");
    ctl.feed(&["import", "/u"], partial.stdout).await.fails(1, "export");
    bob.run(&["cp", "-r", "/t", "/u"]).await.fails(6, "/t/key");
    alice.ok(&["acl", "set", "/t/key", "auth::cdrwa", &entry("bob", "r")]).await;
    bob.run(&["cp", "-r", "/t", "/u"]).await.fails(6, "hides the password hashes");
    ctl.run(&["stat", "/u"]).await.fails(3, "");

    alice.ok(&["cp", "-r", "/t", "/u"]).await;
    assert_eq!(bob.ok(&["get", "/u/key"]).await, "hunter2");
    assert_eq!(bob.run(&["diff", "/t", "/u"]).await.fails(4, "").text(), "acl-hidden\t/t/key\n");
    for acl in [OPEN.into(), entry("carol", "r"), entry("bob", "rw")] {
        let file = export_of(&[("/", "hunter2", &acl)]);
        alice.feed(&["import", "/u/key", "--overwrite"], file).await.fails(4, "open it up");
    }
    alice.ok(&["diff", "/t", "/u"]).await;
}

#[tokio::test]
async fn a_secret_that_is_protected_during_an_export_leaves_with_its_new_acl() {
    let proxy = ZooKeeper::shared().await.proxy();
    let alice = Ctl::chrooted(&proxy.connect_string()).await.user("alice");
    alice.ok(&["create", "/t", "public"]).await;
    let held = proxy.on(Match::reply(Op::GetAcl)).hold();
    let export = alice.spawn(&["export", "/t"]);
    held.fired().await;
    alice.ok(&["acl", "set", "/t", "auth::cdrwa"]).await;
    alice.ok(&["set", "/t", "secret"]).await;
    held.release();
    let expected = json!({ "path": "/", "data": "secret", "acl": [entry("alice", "cdrwa")] });
    assert_eq!(export.finish().await.ok().json()[1], expected);
}

#[tokio::test]
async fn acls_that_shut_the_importer_out_are_set_last_and_admit_nobody_else_meanwhile() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    let (alice, importer) = (ctl.user("alice"), ctl.user("importer"));
    let acl = entry("alice", "ra");
    let file = export_of(&[("/", "", &acl), ("/a", "", &acl), ("/a/key", "hunter2", &acl)]);
    ctl.feed(&["import", "/t"], file.clone()).await.fails(6, "log in as any user");
    ctl.run(&["stat", "/t"]).await.fails(3, "");

    // The import is killed before it can set the final ACLs.
    let last = proxy.on(Match::request(Op::SetAcl)).always().discard();
    let mut import = importer.spawn(&["import", "/t"]);
    import.write(&file);
    import.close_stdin();
    last.fired().await;
    drop(import);
    let meanwhile = format!("{acl}\n{}\n", entry("importer", "cdrwa"));
    assert_eq!(alice.ok(&["acl", "get", "/t/a"]).await, meanwhile);
    assert_eq!(alice.ok(&["acl", "get", "/t/a/key"]).await, format!("{acl}\n"));
    drop(last);

    importer
        .feed(&["import", "/t", "--overwrite"], file.clone())
        .await
        .fails(6, "the rest is done");
    alice.feed(&["diff", "/t", "--file", "-"], file.clone()).await.ok();
    importer.feed(&["import", "/u"], file.clone()).await.ok();
    alice.ok(&["diff", "/t", "/u"]).await;
}

#[tokio::test]
async fn a_large_tree_goes_in_batches_and_survives_lost_replies() {
    let proxy = ZooKeeper::shared().await.proxy();
    let alice = Ctl::chrooted(&proxy.connect_string()).await.user("alice");
    let file = wide_export(1000, &entry("alice", "ra"));
    let batch = proxy.on(Match::request(Op::Multi).path_contains("/t/0300")).lose_reply();
    let acl = proxy.on(Match::request(Op::SetAcl)).skip(700).lose_reply();
    alice.feed(&["import", "/t"], file.clone()).await.ok();
    assert!(batch.has_fired() && acl.has_fired());
    assert!(proxy.count(Match::request(Op::Multi).path_contains("/t/")) <= 5);
    alice.feed(&["diff", "/t", "--file", "-"], file).await.ok();
}

#[tokio::test]
async fn new_sequential_nodes_sort_after_imported_ones() {
    let ctl = Ctl::zookeeper().await;
    let file = export_of(&[
        ("/", "", OPEN),
        ("/near", "", OPEN),
        ("/near/item-0000001200", "", OPEN),
        ("/old", "", OPEN),
        ("/old/item-0099999999", "", OPEN),
        ("/times", "", OPEN),
        ("/times/1700000000", "", OPEN),
    ]);
    let stderr = ctl.feed(&["import", "/t"], file.clone()).await.ok().stderr;
    assert!(stderr.lines().count() == 1 && stderr.contains("/t/old: its children's sequence"));
    ctl.feed(&["diff", "/t", "--file", "-"], file.clone()).await.ok();
    ctl.feed(&["import", "/t"], file).await.ok();
    assert_eq!(ctl.ok(&["create", "-s", "/t/near/item-"]).await, "/t/near/item-0000001201\n");
}

#[tokio::test]
async fn trees_are_copied_and_compared_between_ensembles() {
    let (old, new) = (Ctl::zookeeper().await, Ctl::other_ensemble().await);
    let to = new.variable("CURATOR_CONNECT");
    for path in ["/t/a/deep", "/t/a-2", "/t/b"] {
        old.ok(&["create", "-p", path, "x"]).await;
    }
    old.run(&["cp", "/t", "/t", "--to", to]).await.fails(2, "-r");
    old.ok(&["cp", "-r", "/t", "/t", "--to", to]).await;
    assert_eq!(old.ok(&["diff", "/t", "--to", to]).await, "");

    new.ok(&["rm", "/t/a/deep"]).await;
    new.ok(&["create", "/t/a/new"]).await;
    new.ok(&["set", "/t/b", "y"]).await;
    new.ok(&["acl", "set", "/t/b", "world:anyone:r"]).await;
    let expected = "only-first\t/t/a/deep\nonly-second\t/t/a/new\ndata\t/t/b\nacl\t/t/b\n";
    assert_eq!(old.run(&["diff", "/t", "--to", to]).await.fails(4, "").text(), expected);
    let first = old.run(&["diff", "/t", "--to", to, "--json"]).await.json().remove(0);
    assert_eq!(first, json!({ "difference": "only-first", "path": "/t/a/deep" }));
    old.run(&["diff", "/t", "/missing"]).await.fails(3, "/missing");

    old.ok(&["cp", "-r", "/t/a", "/t/a/inside"]).await;
    assert_eq!(old.ok(&["tree", "/t/a"]).await, "/t/a\n/t/a/deep\n/t/a/inside\n/t/a/inside/deep\n");
    old.ok(&["cp", "/t/b", "/single"]).await;
    assert_eq!(old.ok(&["get", "/single"]).await, "x");
}

#[tokio::test]
async fn a_failed_export_leaves_the_earlier_file_and_a_new_one_is_private() {
    let (ctl, folder) = (Ctl::zookeeper().await, ScratchDir::new().unwrap());
    let file = folder.path().join("backup");
    fs::write(&file, "earlier").unwrap();
    let export = ["export", "/t", "--file", file.to_str().unwrap()];
    ctl.run(&export).await.fails(3, "");
    assert_eq!(fs::read_to_string(&file).unwrap(), "earlier");
    ctl.ok(&["create", "/t"]).await;
    ctl.ok(&export).await;
    assert_eq!(fs::read_to_string(&file).unwrap(), ctl.ok(&["export", "/t"]).await);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
