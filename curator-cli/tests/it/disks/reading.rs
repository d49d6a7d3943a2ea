//! The readers of a bookie's files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use curator_test::ScratchDir;
use ledger_client::admin::disk::Files;
use serde_json::{Value, json};

use super::{ENTRIES, Rig, payload, text};

impl Rig {
    /// The lines of Java's shell that have `marker`.
    async fn java(&self, arguments: &[&str], marker: &str) -> Vec<String> {
        let output = self.cluster.shell_on(&self.bookie, arguments).await;
        let lines: Vec<_> = output.text.lines().filter(|line| line.contains(marker)).collect();
        assert!(output.status.success() && !lines.is_empty(), "{}", output.text);
        lines.into_iter().map(String::from).collect()
    }

    async fn logs(&self, directory: &Path) -> Vec<String> {
        let files = self.objects(&["disk", "files", "--kind", "log", text(directory)]).await;
        files.iter().map(|file| file["path"].as_str().unwrap().into()).collect()
    }
}

/// The number that follows `label`.
fn number(line: &str, label: &str) -> i64 {
    let (_, rest) = line.split_once(label).unwrap();
    rest.split(|c: char| !c.is_ascii_digit() && c != '-').next().unwrap().parse().unwrap()
}

pub(super) fn contents(rig: &Rig) -> Vec<(PathBuf, Vec<u8>)> {
    let directories = [&rig.bookie, &rig.db_bookie].map(|b| [b.journal_dir(), b.ledger_dir()]);
    let files = directories.iter().flatten().flat_map(|directory| Files::of(directory).unwrap());
    files
        .map(|file| file.unwrap().path)
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

pub(super) async fn compare_with_java(rig: &Rig) {
    let (journals, ledgers) = (rig.bookie.journal_dir(), rig.bookie.ledger_dir());
    let ours = rig.objects(&["disk", "files", text(&journals), text(&ledgers)]).await;
    let ours = ours.iter().filter(|file| file["kind"] != "cookie" && file["kind"] != "mark");
    let ours = ours.map(|file| fs::canonicalize(file["path"].as_str().unwrap()).unwrap());
    let theirs = rig.java(&["listfilesondisc", "-txn", "-log", "-idx"], "canonicalPath=").await;
    let theirs = theirs.iter().map(|line| PathBuf::from(line.split_once('=').unwrap().1));
    assert_eq!(BTreeSet::from_iter(ours), BTreeSet::from_iter(theirs));

    let mark = &rig.objects(&["disk", "last-mark", text(&ledgers)]).await[0];
    let expected = format!("({}), Pos - {}", mark["journal"].as_str().unwrap(), mark["offset"]);
    assert!(rig.java(&["lastmark"], "LastLogMark").await[0].ends_with(&expected));

    let kinds = compare_records(rig, "journal", &rig.journal()).await;
    assert_eq!(Vec::from_iter(kinds), ["confirmed", "entry", "fence", "key"]);
    let logs = rig.logs(&ledgers).await;
    compare_records(rig, "log", &logs[1]).await;

    // The first is full, and the last has no map yet.
    for (log, from_map) in [(&logs[0], true), (logs.last().unwrap(), false)] {
        let theirs = rig.java(&["readlogmetadata", log], "Size of ledger's").await;
        let usage = |line: &String| (number(line, "ledgerId="), number(line, "size="));
        let theirs = BTreeSet::from_iter(theirs.iter().map(usage)).into_iter();
        let row = |(ledger, size)| json!({ "ledger": ledger, "size": size, "from_map": from_map });
        assert_eq!(
            rig.objects(&["disk", "log-metadata", log]).await,
            Vec::from_iter(theirs.map(row))
        );
    }

    let fenced = rig.ledgers[0].0.to_string();
    let index = ["disk", "index", text(&ledgers), "--ledger", &fenced];
    let ours = rig.objects(&index).await;
    let header = rig.objects(&[&index[..], &["--header"]].concat()).await;
    assert_eq!(header, [json!({ "fenced": true, "confirmed": ENTRIES - 1 })]);
    let theirs = rig.java(&["ledger", "-m", &fenced], ":").await;
    assert!(theirs.iter().any(|line| line.starts_with("isFenced") && line.ends_with("true")));
    let location = |line: &String| {
        let log = format!("{:x}.log", number(line, "(log:"));
        json!({ "entry": number(line, "entry "), "log": log, "position": number(line, "pos: ") })
    };
    let theirs: Vec<_> =
        theirs.iter().filter(|line| line.contains("(log:")).map(location).collect();
    assert_eq!((ours.len() as u64, ours), (ENTRIES, theirs));
}

/// Gives the kinds of record that were compared.
async fn compare_records(rig: &Rig, command: &str, file: &str) -> BTreeSet<String> {
    let ours = rig.objects(&["disk", command, file]).await;
    // Java has two lines for each record.
    let theirs = rig.java(&[&format!("read{command}"), file], "FormatUtil").await;
    assert_eq!(ours.len() * 2, theirs.len());
    for (record, lines) in ours.iter().zip(theirs.chunks(2)) {
        for (name, label) in
            [("offset", "position="), ("size", "entrySize="), ("ledger", "ledgerId=")]
        {
            assert_eq!(record[name], number(&lines[0], label), "{record} {lines:?}");
        }
        let entry = number(&lines[0], "entryId=");
        match record["kind"].as_str().unwrap() {
            "key" => assert!(lines[1].contains("MasterKey")),
            "fence" => assert!(lines[1].contains("Fenced")),
            // Java's shell takes these for entries.
            "confirmed" => assert_eq!(entry, -0x8000),
            _ => {
                assert_eq!(record["entry"], entry);
                let confirmed = record["confirmed"].as_i64().unwrap_or(-1);
                assert_eq!(confirmed, number(&lines[1], "lastAddConfirmed="));
            }
        }
    }
    ours.iter().map(|record| record["kind"].as_str().unwrap().into()).collect()
}

pub(super) async fn payloads_and_filters(rig: &Rig) {
    for bookie in [&rig.bookie, &rig.db_bookie] {
        let mut records = Vec::new();
        for log in rig.logs(&bookie.ledger_dir()).await {
            records.extend(rig.objects(&["disk", "log", &log, "--data"]).await);
        }
        for (ledger, digest) in &rig.ledgers {
            for entry in 0..ENTRIES {
                let is_it = |found: &&Value| found["ledger"] == ledger.0 && found["entry"] == entry;
                let record = records.iter().find(is_it).unwrap();
                assert_eq!(record["digest"], *digest);
                assert_eq!(record["data"] == payload(entry), *digest != "unknown");
            }
        }
    }

    let (journal, ledger) = (rig.journal(), rig.ledgers[1].0.to_string());
    let one = ["disk", "journal", &journal, "--ledger", &ledger, "--entry", "3", "--data"];
    let line = rig.ctl.ok(&one).await;
    let (offset, rest) = line.split_once('\t').unwrap();
    assert_eq!(rest, format!("242\t{ledger}\tentry\t3\t2\tcrc32c\t{}\n", payload(3)));
    let inside = (offset.parse::<u64>().unwrap() + 100).to_string();
    let at = ["disk", "journal", &journal, "--from", &inside, "--to", &inside, "--data"];
    assert_eq!(rig.ctl.ok(&at).await, line);

    let rocksdb = rig.db_bookie.ledger_dir();
    rig.ctl.run(&["disk", "index", text(&rocksdb), "--ledger", &ledger]).await.fails(2, "RocksDB");
    rig.ctl.run(&["disk", "log", &journal]).await.fails(2, "not an entry log");
    rig.ctl.run(&["disk", "journal", text(&rocksdb)]).await.fails(2, "not a regular file");
    rig.ctl.run(&["disk", "files", text(&rocksdb.join("typo"))]).await.fails(3, "typo");
    rig.ctl
        .run(&["disk", "last-mark", text(&rig.bookie.journal_dir())])
        .await
        .fails(3, "no lastMark");
}

pub(super) async fn torn_and_damaged_files(rig: &Rig) {
    let scratch = ScratchDir::new().unwrap();
    let copy = scratch.path().join("copy");
    let log = rig.logs(&rig.bookie.ledger_dir()).await.remove(0);
    for (command, file) in [("journal", rig.journal()), ("log", log)] {
        let (whole, all) = (fs::read(&file).unwrap(), rig.objects(&["disk", command, &file]).await);
        let last = all.iter().rposition(|record| record["digest"] == "crc32").unwrap();
        let offset = all[last]["offset"].as_u64().unwrap() as usize;
        let read = async |bytes: &[u8], flaw: &str| {
            fs::write(&copy, bytes).unwrap();
            let finished = rig.ctl.run(&["--json", "disk", command, text(&copy)]).await;
            let mut records = finished.fails(1, &format!("{flaw} at byte {offset}")).json();
            records.retain(|record| record.get("offset").is_some());
            records
        };
        let cut = &whole[..offset + 100];
        assert_eq!(read(cut, "torn tail").await, all[..last]);
        assert_eq!(read(&[cut, &[0; 4096]].concat(), "torn tail").await, all[..last]);
        let mut flipped = whole.clone();
        flipped[offset + 100] ^= 1;
        let records = read(&flipped, "damaged").await;
        assert_eq!((records.len(), &records[last]["digest"]), (all.len(), &json!("mismatch")));
    }
}
