//! `ledger`.

use std::fs;

use curator_test::{BookKeeper, Match, Op, ScratchDir, ZooKeeper, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Ctl, Running};

/// A byte order mark, CRLF, an empty line, bytes that are no text, and no last line break.
pub(crate) const UNTIDY: &[u8] = b"\xef\xbb\xbfone\r\n\n\xff\0\x1b\nlast";

const NO_SIGNAL_PENDING: &str = "ShdPnd:\t0000000000000000";

async fn write(ctl: &Ctl, input: impl Into<Vec<u8>>) -> String {
    ctl.feed(&["ledger", "write"], input).await.ok().text().trim_end().into()
}

async fn metadata(ctl: &Ctl, id: &str) -> Value {
    ctl.run(&["ledger", "metadata", id, "--json"]).await.ok().json().remove(0)
}

/// A writer whose stdin stays open, its ledger, and a follower that has seen its entry `first`.
async fn open_ledger(ctl: &Ctl) -> (Running, String, Running) {
    let mut writer = ctl.spawn(&["ledger", "write"]);
    let id = writer.line().await;
    let mut follower = ctl.spawn(&["ledger", "read", "--follow", &id]);
    writer.write("first\n");
    assert_eq!(follower.line().await, "first");
    (writer, id, follower)
}

#[tokio::test]
async fn lines_come_back_byte_for_byte() {
    let ctl = Ctl::bookkeeper().await;
    let id = write(&ctl, UNTIDY).await;
    assert_eq!(ctl.run(&["ledger", "read", &id]).await.ok().stdout, [UNTIDY, b"\n"].concat());
    let entries = ctl.run(&["--json", "ledger", "read", "--from", "2", &id]).await.ok().json();
    assert_eq!(
        entries,
        [
            json!({ "entry": 2, "data": { "base64": "/wAb" } }),
            json!({ "entry": 3, "data": "last" })
        ]
    );
    let metadata = metadata(&ctl, &id).await;
    assert_eq!([&metadata["state"], &metadata["last_entry"]], [&json!("closed"), &json!(3)]);
    assert_eq!(metadata["fragments"][0]["bookies"].as_array().unwrap().len(), 3);

    let empty = write(&ctl, "").await;
    assert_eq!(ctl.ok(&["ledger", "read", &empty]).await, "");
}

#[tokio::test]
async fn a_long_input_keeps_its_order() {
    let ctl = Ctl::bookkeeper().await;
    let input: String = (0..2000).map(|n| format!("{n:<200}\n")).collect();
    let id = write(&ctl, input.clone()).await;
    assert!(ctl.ok(&["ledger", "read", &id]).await == input);
    let head = ctl.shell(&format!(r#""$0" ledger read {id} | head -n 1"#)).finish().await.ok();
    assert_eq!((head.text().trim_end(), head.stderr.as_str()), ("0", ""));
}

#[tokio::test]
async fn an_endless_line_ends_the_ledger_after_the_lines_before_it() {
    let ctl = Ctl::bookkeeper().await;
    let writer = ctl.shell(r#"(echo fits; cat /dev/zero; true) | "$0" ledger write"#);
    let id = writer.finish().await.fails(1, "line 2 is over the limit").text();
    assert_eq!(ctl.ok(&["ledger", "read", &id]).await, "fits\n");
    assert_eq!(metadata(&ctl, &id).await["state"], "closed");
}

#[tokio::test]
async fn readers_leave_an_open_ledger_alone() {
    let ctl = Ctl::bookkeeper().await;
    let (mut writer, id, mut follower) = open_ledger(&ctl).await;
    // The follower hears of the entry from a single bookie. A later query may be answered by the
    // other bookies, which may not know of it yet.
    let read = async || ctl.run(&["ledger", "read", &id]).await.fails(0, "still open").text();
    eventually("the entry is read", async || read().await == "first\n").await;
    assert!(ctl.ok(&["ledger", "metadata", &id]).await.contains("\nstate: open\n"));
    writer.write("second\n");
    assert_eq!(follower.line().await, "second");
    assert_eq!(writer.finish().await.ok().text(), "");
    assert_eq!(follower.wait().await.ok().text(), "");
}

#[tokio::test]
async fn an_interrupted_writer_closes_its_ledger() {
    let (writer, _, follower) = open_ledger(&Ctl::bookkeeper().await).await;
    writer.signal(Signal::TERM);
    writer.wait().await.fails(143, "");
    follower.wait().await.ok();
}

#[tokio::test]
async fn only_a_second_signal_ends_a_writer_that_is_closing() {
    let (ctl, server) = (Ctl::bookkeeper().await, ZooKeeper::shared().await);
    let proxy = server.proxy();
    let uri = ctl.variable("CURATOR_LEDGER_URI");
    let uri = uri.replace(&server.connect_string(), &proxy.connect_string());
    let mut writer = ctl.spawn(&["ledger", "write", "--ledger-uri", &uri]);
    writer.line().await;
    let closing = proxy.on(Match::request(Op::SetData)).hold();
    writer.close_stdin();
    closing.fired().await;
    writer.signal(Signal::INT);
    // Of two signals that are pending at once, either may be handled first.
    let status = format!("/proc/{}/status", writer.pid().as_raw_nonzero());
    let is_taken = async || fs::read_to_string(&status).unwrap().contains(NO_SIGNAL_PENDING);
    eventually("the first signal is taken", is_taken).await;
    writer.signal(Signal::TERM);
    writer.wait().await.fails(143, "");
}

#[tokio::test]
async fn recovering_or_deleting_fences_the_writer() {
    let ctl = Ctl::bookkeeper().await;
    let (mut writer, id, follower) = open_ledger(&ctl).await;
    assert!(ctl.ok(&["ledger", "recover", &id]).await.contains("state: closed\nlast_entry: 0\n"));
    writer.write("too late\n");
    writer.wait().await.fails(125, "fenced");
    assert_eq!(follower.wait().await.ok().text(), "");

    let (mut writer, id, _) = open_ledger(&ctl).await;
    ctl.ok(&["ledger", "delete", &id]).await;
    writer.write("too late\n");
    writer.wait().await.fails(125, "fenced");
}

#[tokio::test]
async fn ledgers_are_listed_in_rising_order_until_deleted() {
    let ctl = Ctl::bookkeeper().await;
    let mut ids = Vec::new();
    for _ in 0..11 {
        ids.push(write(&ctl, "").await);
    }
    let gone = ids.remove(3);
    assert_eq!(ctl.ok(&["ledger", "delete", &gone]).await, "");
    let listed = ctl.ok(&["ledger", "list"]).await;
    assert!(listed.lines().map(|id| id.parse::<u64>().unwrap()).is_sorted());
    assert!(ids.iter().all(|id| listed.lines().any(|line| line == id)));
    assert!(listed.lines().all(|line| line != gone));
    for command in ["read", "metadata", "recover", "delete"] {
        ctl.run(&["ledger", command, &gone]).await.fails(3, "does not exist");
    }
    ctl.ok(&["ledger", "delete", "--force", &gone]).await;
}

#[tokio::test]
async fn a_cluster_that_does_not_fit_is_named() {
    let ctl = Ctl::bookkeeper().await;
    let refused = ctl.feed(&["ledger", "write", "--quorum", "9,2,2"], "x\n").await;
    assert_eq!(refused.fails(5, "not enough bookies").text(), "");
    let flat =
        format!("zk+flat://{}", BookKeeper::shared().await.uri().split_once("://").unwrap().1);
    ctl.run(&["ledger", "list", "--ledger-uri", &flat]).await.fails(2, "layout");
}

#[tokio::test]
async fn a_ledger_password_is_needed_and_never_shown() {
    let ctl = Ctl::bookkeeper().await;
    let knowing = ctl.env("CURATOR_LEDGER_PASSWORD", "hunter2");
    let id = write(&knowing, "x\n").await;
    ctl.run(&["ledger", "read", &id]).await.fails(6, "wrong password");
    assert_eq!(knowing.ok(&["ledger", "read", &id]).await, "x\n");
    assert!(!knowing.ok(&["ledger", "metadata", &id]).await.contains("hunter2"));

    let folder = ScratchDir::new().unwrap();
    let file = folder.path().join("password");
    let read = ["ledger", "read", &id, "--ledger-password-file", file.to_str().unwrap()];
    knowing.run(&read).await.fails(2, "the password file");
    fs::write(&file, "\u{feff}hunter2\r\n").unwrap();
    assert_eq!(ctl.env("CURATOR_LEDGER_PASSWORD", "the file wins").ok(&read).await, "x\n");
}
