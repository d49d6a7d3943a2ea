//! Follows the runbooks for locks, trees and logs.

use curator_test::BookKeeper;
use serde_json::Value;

use crate::runbook::Runbook;
use crate::support::Ctl;

#[tokio::test]
async fn a_stuck_lock() {
    let ctl = Ctl::zookeeper().await;
    let queue = async |script, waiters: usize| {
        let mut running = ctl.spawn(&["lock", "/locks/backup", "--", "sh", "-c", script]);
        let is_queued = async || ctl.ok(&["who", "/locks/backup"]).await.lines().count() > waiters;
        curator_test::eventually("it is in the queue", is_queued).await;
        running.close_stdin();
        running
    };
    let mut stuck = queue("echo up; exec sleep 300", 0).await;
    let mut unreachable = queue("echo up; exec sleep 300", 1).await;
    let waiter = queue("echo at last", 2).await;
    stuck.line().await;
    let mut book = Runbook::open("A stuck lock", &ctl);
    book.set("LOCK", "/locks/backup");

    assert!(book.step().await.ok().text().contains("\tstandalone\t"));
    let listed = book.step().await.ok().text();
    let rows: Vec<Vec<_>> = listed.lines().map(|line| line.split('\t').collect()).collect();
    let holder: Value = serde_json::from_str(rows[3][0]).unwrap();
    let session = holder["session"].as_str().unwrap();
    let held = book.set("SESSION", session).step().await.ok().text();
    assert_eq!(held, format!("{session}\t{}\n", rows[0][2]));

    book.set("PID", rows[0][3].split('@').next().unwrap()).step().await.ok();
    stuck.wait().await.fails(143, "");
    unreachable.line().await;
    book.set("NODE", rows[1][2]).step().await.ok();
    assert_eq!(waiter.wait().await.ok().text(), "at last\n");
    unreachable.wait().await.fails(125, "node was deleted");
    book.finish();
}

#[tokio::test]
async fn moving_a_tree() {
    let (old, new) =
        (Ctl::zookeeper().await.user("alice"), Ctl::other_ensemble().await.user("alice"));
    old.ok(&["create", "-p", "/app/config/rate", "5"]).await;
    old.ok(&["create", "/app/secrets", "--acl", "auth::cdrwa"]).await;
    old.ok(&["create", "/app/secrets/key", "hunter2", "--acl", "auth::rwa"]).await;
    let mut book = Runbook::open("Moving a tree", &old);
    book.set("FROM", "/app").set("TO", "/billing").set("NEW", new.variable("CURATOR_CONNECT"));

    assert_eq!(book.step().await.ok().text(), "");
    book.step().await.ok();
    assert!(book.folder().join("tree.jsonl").is_file());
    assert_eq!(book.step().await.ok().text().matches("create\t/billing").count(), 5);
    new.run(&["stat", "/billing"]).await.fails(3, "");
    book.step().await.ok();

    // A write that came after the export keeps the old tree from being deleted.
    old.ok(&["set", "/app/config/rate", "6"]).await;
    assert_eq!(book.attempt().await.fails(4, "").text(), "data\t/app/config/rate\n");
    old.ok(&["set", "/app/config/rate", "5"]).await;
    book.step().await.ok();
    book.finish();
    old.run(&["stat", "/app"]).await.fails(3, "");
    assert_eq!(new.ok(&["get", "/billing/secrets/key"]).await, "hunter2");
    new.user("bob").run(&["get", "/billing/secrets/key"]).await.fails(6, "");
}

#[tokio::test]
async fn backing_up_a_log() {
    let ctl = Ctl::bookkeeper().await;
    let root = BookKeeper::shared().await.root();
    let [log, trial, restored] =
        ["live", "trial", "restored"].map(|name| format!("{root}-backup/{name}"));
    let mut writer = ctl.spawn(&["log", "append", &log]);
    writer.write("one\ntwo\n");
    writer.until("1\n").await;
    let mut book = Runbook::open("Backing up a log", &ctl);
    book.set("LOG", &log).set("TRIAL", &trial).set("RESTORED", &restored).attempt().await.ok();
    let records = ctl.ok(&["log", "read", &log, "--json"]).await;
    writer.write("three\n");
    assert_eq!(writer.finish().await.ok().text(), "2\n");

    // An export that fails leaves the earlier backup.
    book.set("LOG", format!("{log}-mistyped")).step().await.fails(3, "");
    // A trial at a path that is in use deletes nothing.
    book.set("TRIAL", &log).attempt().await.fails(4, "");
    assert_eq!(ctl.ok(&["log", "read", &log]).await, "one\ntwo\nthree\n");
    assert!(book.set("TRIAL", &trial).step().await.ok().text().contains("\nend: 2\n"));
    ctl.run(&["log", "info", &trial]).await.fails(3, "");

    ctl.ok(&["log", "delete", &log]).await;
    book.step().await.ok();
    book.finish();
    assert_eq!(ctl.ok(&["log", "read", &restored, "--json"]).await, records);
    assert_eq!(ctl.feed(&["log", "append", &restored], "next\n").await.ok().text(), "2\n");
}
