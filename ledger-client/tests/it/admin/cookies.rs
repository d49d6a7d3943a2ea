//! The doctor's judgement of a bookie's directories. The runbooks' tests compare it with real bookies.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use std::fs;
use std::path::Path;

use curator_test::ScratchDir;
use ledger_client::admin::{Cookie, Doctor, Safety};

use super::{codes, doctor_of};
use crate::support::Wreck;

fn stamp(directory: &Path, cookie: &Cookie) {
    fs::create_dir_all(directory.join("current")).unwrap();
    fs::write(directory.join("current/VERSION"), cookie.encode().unwrap()).unwrap();
    fs::write(directory.join("current/lastMark"), "").unwrap();
}

#[tokio::test]
async fn each_directory_is_judged_as_its_bookie_would() {
    let (site, scratch) = (Wreck::new(0).await, ScratchDir::new().unwrap());
    let admin = site.client().await.admin();
    let [journal, ledgers, moved] = ["j", "l", "moved"].map(|name| scratch.path().join(name));
    let cookie = Cookie {
        bookie: "b:1".parse().unwrap(),
        journal_dirs: vec![journal.display().to_string()],
        ledger_dirs: vec![ledgers.display().to_string()],
        index_dirs: Vec::new(),
        instance_id: admin.root().instance_id().await.unwrap(),
    };
    let of = |path: &Path| doctor_of(&site).ensemble_size(0).cookie_file(path);
    let check = async |doctor: Doctor, expected: &[&str]| {
        let mut found = codes(&doctor).await;
        found.retain(|code| *code != "bookie-stopped");
        assert_eq!(found, expected);
    };
    [&journal, &ledgers, &moved].into_iter().for_each(|path| stamp(path, &cookie));
    check(of(&ledgers), &["cookie-unregistered"]).await;
    fs::remove_file(journal.join("current/lastMark")).unwrap();
    check(of(&ledgers), &["cookie-alone"]).await;
    stamp(&journal, &cookie);
    admin.create_cookie(&cookie, Safety::Checked).await.unwrap();
    for path in ["", "current", "current/VERSION", "../l/"] {
        check(of(&ledgers.join(path)), &[]).await;
    }
    check(of(&moved), &["directory-unknown"]).await;
    check(of(&scratch.path().join("typo")), &["cookie-unreadable"]).await;

    // Naming one directory is enough to find a fault in another.
    stamp(&journal, &Cookie { ledger_dirs: vec!["/other".into()], ..cookie.clone() });
    check(of(&ledgers), &["cookie-differs"]).await;
    fs::write(journal.join("current/VERSION"), "").unwrap();
    check(of(&ledgers), &["cookie-damaged"]).await;
    fs::remove_file(journal.join("current/VERSION")).unwrap();
    check(of(&ledgers), &["cookie-damaged"]).await;
    fs::remove_dir_all(&journal).unwrap();
    check(of(&ledgers), &["disk-emptied"]).await;
    check(of(&journal), &["disk-emptied"]).await;

    // All disks of a bookie that has the same paths on another host.
    let other = Cookie { bookie: "c:1".parse().unwrap(), ..cookie.clone() };
    admin.create_cookie(&other, Safety::Checked).await.unwrap();
    [&journal, &ledgers].into_iter().for_each(|path| stamp(path, &other));
    check(of(&ledgers).bookie(cookie.bookie.clone()), &["cookie-differs"; 2]).await;
    let node = format!("{}/cookies/b:1", site.root());
    site.client().await.zookeeper().set(node, other.encode().unwrap()).await.unwrap();
    check(doctor_of(&site).ensemble_size(0), &["cookie-differs"]).await;
}
