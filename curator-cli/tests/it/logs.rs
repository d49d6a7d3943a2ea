//! `log`.

use curator_test::{ZooKeeper, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::ledgers::UNTIDY;
use crate::support::Ctl;

async fn new_log() -> (Ctl, String) {
    (Ctl::bookkeeper().await, ZooKeeper::shared().await.unique_path())
}

async fn info(ctl: &Ctl, log: &str) -> Value {
    ctl.run(&["log", "info", log, "--json"]).await.ok().json().remove(0)
}

#[tokio::test]
async fn records_come_back_byte_for_byte_from_any_position() {
    let (ctl, log) = new_log().await;
    assert_eq!(ctl.feed(&["log", "append", &log], UNTIDY).await.ok().text(), "0\n1\n2\n3\n");
    let second = ctl.feed(&["log", "append", &format!("{log}/"), "--json"], "more\n").await;
    assert_eq!(second.ok().json(), [json!({ "position": 4 })]);
    assert_eq!(ctl.run(&["log", "read", &log]).await.ok().stdout, [UNTIDY, b"\nmore\n"].concat());
    assert_eq!(ctl.ok(&["log", "read", "--from", "3", &log]).await, "last\nmore\n");
    assert_eq!(ctl.ok(&["log", "read", "--from", "5", &log]).await, "");
    let record =
        ctl.run(&["--json", "log", "read", "--from", "4", &log]).await.ok().json().remove(0);
    assert_eq!([&record["position"], &record["data"]], [&json!(4), &json!("more")]);
    assert!(ctl.ok(&["log", "info", &log]).await.contains("\nfirst: 0\nend: 5\nrecords: 5\n"));
}

#[tokio::test]
async fn the_namespace_applies_to_the_log_and_not_to_the_cluster() {
    let (ctl, namespace) = new_log().await;
    ctl.feed(&["--namespace", &namespace, "log", "append", "/events"], "x\n").await.ok();
    assert_eq!(ctl.ok(&["log", "read", &format!("{namespace}/events")]).await, "x\n");
}

#[tokio::test]
async fn a_follower_sees_each_record_at_once_across_writers() {
    let (ctl, log) = new_log().await;
    let mut follower = ctl.spawn(&["log", "read", "--follow", &log]);
    follower.says("waiting for it").await;
    let mut first = ctl.spawn(&["log", "append", &log]);
    first.write("a\nhalf a li");
    assert_eq!([first.line().await, follower.line().await], ["0", "a"]);
    let mut second = ctl.spawn(&["log", "append", &log]);
    second.write("b\n");
    assert_eq!([second.line().await, follower.line().await], ["1", "b"]);
    assert_eq!(first.wait().await.fails(125, &log).text(), "");

    assert_eq!(ctl.ok(&["log", "recover", &log]).await, "2\n");
    second.wait().await.fails(125, &log);
    let head =
        ctl.shell(&format!(r#""$0" log read --follow {log} | head -n 2"#)).finish().await.ok();
    assert_eq!((head.text().as_str(), head.stderr.as_str()), ("a\nb\n", ""));
}

#[tokio::test]
async fn a_writer_that_was_paused_and_replaced_fails_and_adds_nothing() {
    for waiting in ["stale\nstaler\n", ""] {
        let (ctl, log) = new_log().await;
        let mut old = ctl.spawn(&["log", "append", &log]);
        old.write("before\n");
        assert_eq!(old.line().await, "0");
        old.pause();
        old.write(waiting);
        assert_eq!(ctl.feed(&["log", "append", &log], "after\n").await.ok().text(), "1\n");
        old.signal(Signal::CONT);
        assert_eq!(old.finish().await.fails(125, &log).text(), "");
        assert_eq!(ctl.ok(&["log", "recover", &log]).await, "2\n");
        assert_eq!(ctl.ok(&["log", "read", &log]).await, "before\nafter\n");
    }
}

#[tokio::test]
async fn a_writer_that_stops_early_says_so_and_closes_the_log() {
    let (ctl, log) = new_log().await;
    let input = [b"fits\n", &vec![b'x'; (256 << 20) + 1][..], b"\nnever\n"].concat();
    let refused = ctl.feed(&["log", "append", &log], input).await;
    assert_eq!(refused.fails(1, "line 2 is over the limit").text(), "0\n");
    assert_eq!(ctl.ok(&["log", "read", &log]).await, "fits\n");

    let endless = ctl.shell(&format!(r#"(yes; true) | "$0" log append {log} | head -n 1"#));
    let ended = endless.finish().await.fails(141, "");
    assert_eq!((ended.text().as_str(), ended.stderr.as_str()), ("1\n", ""));
    assert_eq!(info(&ctl, &log).await["open_ledger"], Value::Null);
}

#[tokio::test]
async fn truncating_or_deleting_many_records_needs_yes() {
    let (ctl, log) = new_log().await;
    for input in ["old\n".into(), "many\n".repeat(1500), "new\n".repeat(1500)] {
        ctl.feed(&["log", "append", &log], input).await.ok();
    }
    assert_eq!(ctl.ok(&["log", "truncate", &log, "5"]).await, "1\n");
    ctl.run(&["log", "truncate", &log, "3002", "--yes"]).await.fails(3, "past the end");
    ctl.run(&["log", "read", "--from", "0", &log]).await.fails(3, &log);
    ctl.run(&["log", "truncate", &log, "1501"]).await.fails(8, "1500 records");
    assert_eq!(ctl.ok(&["log", "truncate", &log, "--keep-age", "7d", "--yes"]).await, "1\n");
    assert_eq!(ctl.ok(&["log", "truncate", &log, "--keep-bytes", "100", "--yes"]).await, "1501\n");
    assert!(ctl.ok(&["log", "read", &log]).await == "new\n".repeat(1500));

    ctl.run(&["log", "delete", &log]).await.fails(8, "--yes");
    ctl.ok(&["log", "delete", &log, "--yes"]).await;
    for command in ["read", "info", "recover", "delete"] {
        ctl.run(&["log", command, &log]).await.fails(3, &log);
    }
}

#[tokio::test]
async fn an_export_restores_a_truncated_log_and_a_damaged_one_makes_none() {
    let ((ctl, log), (_, copy)) = (new_log().await, new_log().await);
    for input in [b"old\n", UNTIDY, &vec![b'x'; 6 << 20]] {
        ctl.feed(&["log", "append", &log], input).await.ok();
    }
    ctl.ok(&["log", "truncate", &log, "1"]).await;
    let file = ctl.run(&["log", "export", &log]).await.ok().stdout;
    ctl.feed(&["log", "import", &copy], &file[..file.len() - 1]).await.fails(1, "cut short");
    ctl.feed(&["log", "import", &copy], "a line\n").await.fails(1, "not the export of a log");
    ctl.run(&["log", "info", &copy]).await.fails(3, &copy);

    let imported = ctl.feed(&["log", "import", &copy, "--json"], file.clone()).await.ok();
    assert_eq!(imported.json(), [json!({ "path": copy, "first": 1, "end": 6 })]);
    let read = async |log: &str| ctl.ok(&["log", "read", "--json", log]).await;
    assert!(read(&copy).await == read(&log).await);
    ctl.feed(&["log", "import", &copy], file).await.fails(4, "already");
    ctl.run(&["log", "export", &log, "--json"]).await.fails(2, "binary");
}

#[tokio::test]
async fn an_import_that_is_stopped_leaves_no_log_that_can_be_read() {
    let ((ctl, log), (_, copy)) = (new_log().await, new_log().await);
    ctl.feed(&["log", "append", &log], "record\n".repeat(10_000)).await.ok();
    let file = ctl.run(&["log", "export", &log]).await.ok().stdout;
    for signal in [Signal::TERM, Signal::KILL] {
        let mut import = ctl.spawn(&["log", "import", &copy]);
        import.write(&file[..file.len() - 1]);
        let has_begun =
            async || ctl.run(&["log", "read", &copy]).await.stderr.contains("not finished");
        eventually("the import has begun", has_begun).await;
        import.signal(signal);
        import.wait().await;
        if signal == Signal::KILL {
            ctl.run(&["log", "read", &copy]).await.fails(4, "import the log again or delete it");
            ctl.ok(&["log", "delete", &copy]).await;
        }
        ctl.run(&["log", "read", &copy]).await.fails(3, &copy);
    }
}

#[tokio::test]
async fn a_read_says_when_the_log_may_hold_more_and_can_print_that_too() {
    let (ctl, log) = new_log().await;
    let silent = ledger_client::LedgerClient::builder().publish_delay(None);
    let bk = silent.connect(ctl.variable("CURATOR_LEDGER_URI")).await.unwrap();
    let writer = bk.log(&log).unwrap().writer().await.unwrap();
    for record in ["confirmed", "acknowledged"] {
        writer.append(record).await.unwrap();
    }
    let told = ctl.run(&["log", "read", &log]).await.fails(5, "may hold more records");
    assert_eq!(told.text(), "confirmed\n");
    let all = ctl.run(&["log", "read", "--provisional", "--json", &log]).await.ok();
    assert!(all.json().iter().map(|record| &record["provisional"]).eq([false, true].iter()));
    assert!(all.stderr.contains("from 1 on are provisional"), "{}", all.stderr);

    assert!(ctl.ok(&["log", "recover", "--help"]).await.contains("even if it is alive"));
    assert_eq!(ctl.ok(&["log", "recover", &log]).await, "2\n");
    assert_eq!(ctl.ok(&["log", "read", &log]).await, "confirmed\nacknowledged\n");
    assert!(writer.append("late").await.unwrap_err().is_fenced());
}

#[tokio::test]
async fn a_writer_rolls_its_ledgers_as_told() {
    for option in ["--roll-bytes=1", "--roll-age=1ms"] {
        let (ctl, log) = new_log().await;
        let mut writer = ctl.spawn(&["log", "append", &log, option]);
        eventually("the writer rolls", async || {
            writer.write("x\n");
            writer.line().await;
            info(&ctl, &log).await["ledgers"].as_u64() > Some(1)
        })
        .await;
        writer.finish().await.ok();
    }
}
