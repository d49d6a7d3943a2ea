//! `disk format`, `init` and `update-cookie`.

use std::fs;
use std::path::Path;

use curator_test::{Bookie, BookieSettings, ScratchDir};

use super::{ENTRIES, Rig, payload, text};
use crate::support::{Ctl, Finished};

/// Runs a command on the bookie's configuration with some settings changed. Only that file names
/// the cluster.
async fn disk(bookie: &Bookie, command: &str, changes: &[(&str, &str)]) -> Finished {
    let original = fs::read_to_string(bookie.config_file()).unwrap();
    let is_kept =
        |line: &&str| !changes.iter().any(|(key, _)| line.starts_with(&format!("{key}=")));
    let changed = changes.iter().map(|(key, value)| format!("{key} = {value}"));
    let lines: Vec<_> = original.lines().filter(is_kept).map(String::from).chain(changed).collect();
    let file = bookie.dir().join("changed.conf");
    fs::write(&file, lines.join("\r\n")).unwrap();
    let arguments = ["disk"].into_iter().chain(command.split(' ')).chain(["--conf", text(&file)]);
    Ctl::bare().run(&Vec::from_iter(arguments)).await
}

fn and(first: &Path, second: &Path) -> String {
    format!("{},{}", text(first), text(second))
}

pub(super) async fn running_bookies_are_refused(rig: &Rig) {
    const COMMANDS: [&str; 3] = ["format --force -y", "init", "update-cookie --force -y"];
    for command in COMMANDS {
        disk(&rig.bookie, command, &[]).await.fails(4, "still registered");
        // The cookies in the directories show which bookie they belong to.
        disk(&rig.bookie, command, &[("bookieId", "other")]).await.fails(4, "still registered");
    }
    rig.db_bookie.unregister().await;
    for command in COMMANDS {
        disk(&rig.db_bookie, command, &[]).await.fails(4, "may still be running");
    }
}

pub(super) async fn needed_data_is_refused(rig: &Rig) {
    let (bookie, scratch) = (&rig.bookie, ScratchDir::new().unwrap());
    let (ledgers, new) = (bookie.ledger_dir(), scratch.path().join("new"));
    disk(bookie, "format", &[]).await.fails(8, text(&ledgers));
    disk(bookie, "format -y", &[]).await.fails(4, "still names bookie");
    disk(bookie, "format -y", &[("bookieId", "typo")]).await.fails(4, "another id");
    let elsewhere = format!("{}-other", rig.cluster.uri());
    rig.ctl.ok(&["--ledger-uri", &elsewhere, "cluster", "init"]).await;
    disk(bookie, "format -y", &[("metadataServiceUri", &elsewhere)])
        .await
        .fails(4, "another cluster");

    let blank = [("journalDirectories", text(&new)), ("ledgerDirectories", text(&new))];
    disk(bookie, "init", &blank).await.fails(4, "still names bookie");
    disk(bookie, "init", &[("bookieId", "new")]).await.fails(4, "is not empty");

    assert!(disk(bookie, "update-cookie", &[]).await.ok().text().contains("changed: false"));
    disk(bookie, "update-cookie", &[("bookieId", "new")]).await.fails(4, "bookie rename");
    let stranger = and(&ledgers, &rig.db_bookie.ledger_dir());
    let more_for_db = and(&rig.db_bookie.ledger_dir(), &new);
    for (bookie, change, cause) in [
        (bookie, ("ledgerDirectories", text(&new)), "must still have"),
        (bookie, ("journalDirectories", text(&new)), "cannot change"),
        (bookie, ("ledgerDirectories", &stranger), "not empty"),
        (bookie, ("bookieId", rig.db_bookie.id()), "already has a cookie"),
        (&rig.db_bookie, ("ledgerDirectories", &more_for_db), "DbLedgerStorage"),
    ] {
        disk(bookie, "update-cookie --force -y", &[change]).await.fails(4, cause);
    }

    // A disk that is lost, or not mounted, gets no cookie.
    let aside = bookie.dir().join("aside");
    fs::rename(&ledgers, &aside).unwrap();
    disk(bookie, "update-cookie --force -y", &[]).await.fails(4, "no directory has an older");
    disk(bookie, "update-cookie --force -y", &[("bookieId", "new")]).await.fails(4, "is empty");
    fs::rename(&aside, &ledgers).unwrap();
    assert!(!new.exists());
}

pub(super) async fn rename_and_expand_then_format(rig: &Rig) {
    let (old, ctl) = (&rig.bookie, &rig.ctl);
    // From here on the other bookie has the only copies.
    disk(&rig.db_bookie, "format --force -y", &[]).await.fails(0, "decommission");
    assert!(fs::read_dir(rig.db_bookie.ledger_dir().join("current")).unwrap().next().is_none());
    ctl.ok(&["bookie", "cookie", "get", rig.db_bookie.id()]).await;
    disk(&rig.db_bookie, "init", &[]).await.fails(4, "still names bookie");

    let (journals, added) = (old.journal_dir(), old.dir().join("added"));
    let ledgers = and(&old.ledger_dir(), &added);
    let expanded = [("ledgerDirectories", &ledgers[..])];
    let cookie = journals.join("current/VERSION");
    let before = fs::read(&cookie).unwrap();
    for _ in 0..2 {
        // The second run finds the state that an interrupted first run would leave.
        fs::write(&cookie, &before).unwrap();
        assert!(disk(old, "update-cookie", &expanded).await.ok().text().contains("changed: true"));
    }
    let changes = [expanded[0], ("bookieId", "renamed"), ("journalDirectories", text(&journals))];
    disk(old, "update-cookie --force -y", &changes).await.fails(0, "bookie rename");
    ctl.run(&["bookie", "cookie", "get", old.id()]).await.fails(3, "no cookie");
    let add = |settings: BookieSettings, (key, value): (&str, &str)| settings.property(key, value);
    let renamed = rig.cluster.add_bookie(changes.into_iter().fold(Default::default(), add)).await;
    ctl.ok(&["-y", "bookie", "rename", old.id(), "renamed"]).await;
    let all: String = (0..ENTRIES).map(|entry| payload(entry) + "\n").collect();
    assert_eq!(ctl.ok(&["ledger", "read", &rig.ledgers[0].0.to_string()]).await, all);

    renamed.stop().await;
    for (ledger, _) in &rig.ledgers {
        rig.bk.delete_ledger(*ledger).await.unwrap();
    }
    disk(&rig.db_bookie, "init", &[]).await.fails(4, "already has a cookie");
    fs::write(added.join("notes.txt"), "not the bookie's").unwrap();
    disk(&renamed, "format -y", &[]).await.ok();
    disk(&renamed, "init", &[]).await.ok();
    assert_eq!(
        ctl.ok(&["disk", "files", text(&journals), text(&old.ledger_dir()), text(&added)]).await,
        ""
    );
    assert!(added.join("notes.txt").exists());
    renamed.start().await;
    ctl.ok(&["bookie", "test", "renamed"]).await;
}
