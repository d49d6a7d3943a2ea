//! The admin REST API.

use std::path::Path;

use curator_test::eventually;
use serde_json::{Value, json};

use super::{Rig, text};

impl Rig {
    async fn rest(&self, call: &[&str]) -> Vec<Value> {
        self.objects(&[&["rest", self.bookie.id()], call].concat()).await
    }
}

pub(super) async fn state_and_configuration(rig: &Rig) {
    let id = rig.bookie.id();
    eventually("it is ready", async || rig.ctl.run(&["rest", id, "ready"]).await.code == 0).await;
    rig.ctl.run(&["rest", rig.db_bookie.id(), "state"]).await.fails(1, "httpServerEnabled");
    rig.ctl.run(&["rest", "nobody:1", "state"]).await.fails(5, "not running");

    for (call, is_read_only) in [("read-only", true), ("writable", false)] {
        rig.rest(&[call]).await;
        let state = &rig.rest(&["state"]).await[0];
        assert_eq!((&state["running"], &state["read_only"]), (&json!(true), &json!(is_read_only)));
        assert_eq!(rig.objects(&["bookie", "info", id]).await[0]["read_only"], is_read_only);
    }

    rig.rest(&["set-config", "isForceGCAllowWhenNoSpace", "true"]).await;
    let config = rig.ctl.ok(&["rest", &format!("http://{}", rig.http.address()), "config"]).await;
    for line in ["isForceGCAllowWhenNoSpace\ttrue", "httpServerKeyStorePassword\t(hidden)"] {
        assert!(config.lines().any(|found| found == line), "{config}");
    }
    assert!(rig.ctl.ok(&["rest", id, "metrics"]).await.contains("bookie_WRITE_BYTES"));
}

pub(super) async fn garbage_collection(rig: &Rig) {
    let status = async || rig.rest(&["gc-status"]).await.remove(0);
    for (kind, other) in [("major", "minor"), ("minor", "major")] {
        rig.rest(&["suspend", kind]).await;
        let status = status().await;
        assert_eq!((&status[kind], &status[other]), (&json!("suspended"), &json!("idle")));
        rig.rest(&["resume", kind]).await;
    }

    let writer = rig.bk.create_ledger().quorum(2, 2, 2).await.unwrap();
    // This storage writes its index files when it starts a new entry log.
    for _ in 0..3 {
        writer.append(vec![b'x'; 2500]).await.unwrap();
    }
    let ledger = writer.close().await.unwrap().id();
    let (directory, id) = (rig.bookie.ledger_dir(), ledger.to_string());
    let index = async || rig.ctl.run(&["disk", "index", text(&directory), "--ledger", &id]).await;
    eventually("it is flushed", async || index().await.code == 0).await;
    rig.bk.delete_ledger(ledger).await.unwrap();

    rig.rest(&["gc", "--compact", "minor"]).await;
    let is_done = async |counter: &str| {
        let status = status().await;
        status[counter] == 1 && status["forced"] == false
    };
    eventually("a minor compaction has run", async || is_done("minor_compactions").await).await;
    assert_eq!(status().await["major_compactions"], 0);
    index().await.fails(3, ".idx");
    rig.rest(&["gc"]).await;
    eventually("a major compaction has run", async || is_done("major_compactions").await).await;
}

pub(super) async fn files_and_mark(rig: &Rig) {
    let (journals, ledgers) = (rig.bookie.journal_dir(), rig.bookie.ledger_dir());
    let agree = async || {
        let mut local = rig.objects(&["disk", "files", text(&journals), text(&ledgers)]).await;
        local.retain(|file| file["kind"] != "cookie" && file["kind"] != "mark");
        let named = |file: &Value| {
            let name = Path::new(file["path"].as_str().unwrap()).file_name().unwrap().to_str();
            json!({ "kind": file["kind"], "name": name })
        };
        let (files, marks) = (rig.rest(&["files"]).await, rig.rest(&["last-mark"]).await);
        let mark = &rig.objects(&["disk", "last-mark", text(&ledgers)]).await[0];
        local.len() == files.len()
            && local.iter().all(|file| files.contains(&named(file)))
            && marks == [json!({ "journal": mark["journal"], "offset": mark["offset"] })]
    };
    eventually("the API shows the files and the mark that are on disk", agree).await;
}

pub(super) async fn stopped_bookie(rig: &Rig) {
    let address = format!("http://{}", rig.http.address());
    rig.ctl.run(&["rest", &address, "ready"]).await.fails(5, "no reply");
}
