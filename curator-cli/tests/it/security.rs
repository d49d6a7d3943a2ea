//! ACLs, credentials and TLS.

use std::fs;

use curator_test::{Authority, BookKeeper, BookieSettings, Login, ScratchDir, ZooKeeper};
use serde_json::json;

use crate::support::Ctl;

const PASSWORD: &str = Ctl::PASSWORD;

fn as_alice(ctl: &Ctl) -> Ctl {
    ctl.user("alice")
}

#[tokio::test]
async fn an_acl_is_set_shown_and_enforced() {
    let ctl = Ctl::zookeeper().await;
    let alice = as_alice(&ctl);
    alice.ok(&["create", "-p", "/a/private", "x", "--acl", "auth::cdrwa"]).await;
    ctl.ok(&["create", "/a/public"]).await;
    ctl.run(&["get", "/a/private"]).await.fails(6, "permission denied");
    let tree = ctl.run(&["tree", "/a"]).await.fails(6, "/a/private: permission denied");
    assert_eq!(tree.text(), "/a\n/a/private\n/a/public\n");

    let own = alice.ok(&["acl", "get", "/a/private"]).await;
    assert!(own.starts_with("digest:alice:") && own.ends_with(":cdrwa\n"), "{own}");
    alice.ok(&["acl", "set", "/a/private", "world:anyone:R, ip:10.0.0.0/8:wr", &own]).await;
    let listed = alice.ok(&["acl", "get", "/a/private"]).await;
    assert_eq!(listed, format!("world:anyone:r\nip:10.0.0.0/8:rw\n{own}"));
    let first = ctl.run(&["acl", "get", "/a/private", "--json"]).await.ok().json().remove(0);
    assert_eq!(first, json!({ "scheme": "world", "id": "anyone", "permissions": "r" }));
    ctl.run(&["set", "/a/private", "y"]).await.fails(6, "permission denied");
    alice.run(&["acl", "set", "/a/private", &own, "--if-version", "0"]).await.fails(4, "version");
    ctl.run(&["acl", "set", "/a", "nonsense:x:r"]).await.fails(2, "invalid ACL");
}

#[tokio::test]
async fn a_password_in_the_wrong_place_is_not_printed() {
    let ctl = Ctl::bare().env("CURATOR_CONNECT", ZooKeeper::shared().await.connect_string());
    for (arguments, cause) in [
        (&["acl", "set", "/a", "digest:alice:hunter2:r"][..], "hash of a password"),
        (&["acl", "set", "/a", "digest:alice:hunter2"], "SCHEME:ID:PERMISSIONS"),
        (&["ls", "--user", "alice:hunter2"], "a name alone"),
        (&["ls", "--user", "alice"], "CURATOR_PASSWORD"),
        (&["ls", "--password", "hunter2"], "unexpected argument"),
        (&["ledger", "list", "--ledger-uri", "zk://alice:hunter2@host/ledgers"], "credentials"),
    ] {
        assert!(!ctl.run(arguments).await.fails(2, cause).stderr.contains("hunter2"));
    }
    assert!(!as_alice(&ctl).ok(&["--help"]).await.contains(PASSWORD));
}

#[tokio::test]
async fn a_password_file_is_read_as_editors_save_it_and_is_not_passed_on() {
    let (ctl, folder) = (Ctl::zookeeper().await, ScratchDir::new().unwrap());
    as_alice(&ctl).ok(&["create", "/a", "x", "--acl", "auth::r"]).await;
    let file = folder.path().join("password");
    let ctl = ctl.env("CURATOR_USER", "alice").env("CURATOR_PASSWORD_FILE", &file);
    ctl.run(&["get", "/a"]).await.fails(2, "the password file");
    for (saved, code, cause) in [
        (&b"\n"[..], 2, "empty"),
        (b"correct horse \n", 2, "white space"),
        (b"correct horse\nmore\n", 2, "more than one line"),
        (b"\xff\xfec\0o\0", 2, "UTF-8"),
        (b"wrong horse", 6, "permission denied"),
        (b"correct horse", 0, ""),
        (b"\xef\xbb\xbfcorrect horse\r\n  \r\n", 0, ""),
    ] {
        fs::write(&file, saved).unwrap();
        assert!(!ctl.run(&["get", "/a"]).await.fails(code, cause).stderr.contains("horse"));
    }
    assert!(!ctl.ok(&["lock", "/l", "--", "env"]).await.contains(PASSWORD));
}

#[tokio::test]
async fn a_line_break_in_a_variable_does_not_make_another_identity() {
    let alice = as_alice(&Ctl::zookeeper().await);
    for (name, value) in [
        ("CURATOR_USER", "alice\r"),
        ("CURATOR_PASSWORD", "correct horse\r"),
        ("CURATOR_PASSWORD", "correct horse\n"),
    ] {
        let refused = alice.env(name, value).run(&["create", "/a", "--acl", "auth::r"]).await;
        assert!(!refused.fails(2, "line break").stderr.contains("horse"));
    }
}

#[tokio::test]
async fn zookeeper_takes_tls_and_sasl() {
    let (authority, login) = (Authority::new("trusted"), Login::digest_md5(&[("alice", PASSWORD)]));
    let server = ZooKeeper::builder().tls(&authority).sasl(&login).start().await;
    let ctl = Ctl::bare()
        .env("CURATOR_CONNECT", server.server(0).secure_address().to_string())
        .env("CURATOR_TLS_CERT", authority.issue("alice", &[]));
    ctl.run(&["ls"]).await.fails(2, "--tls-ca");
    let ctl = ctl.env("CURATOR_TLS_CA", authority.file());
    ctl.run(&["ls"]).await.fails(6, "not valid for name");
    let ctl = as_alice(&ctl).env("CURATOR_TLS_SERVER_NAME", "localhost");
    assert!(ctl.ok(&["status"]).await.contains("\tstandalone\t"));
    assert!(ctl.ok(&["whoami", "--auth", "sasl"]).await.contains("sasl:alice\n"));
    ctl.ok(&["--auth", "sasl", "create", "/a", "--acl", "auth::ra"]).await;
    let acl = ctl.ok(&["acl", "get", "/a"]).await;
    assert!(acl.contains("sasl:alice:ra") && acl.contains("x509:CN=alice:ra"), "{acl}");
    ctl.ok(&["create", "/b", "--acl", "x509:CN=bob,O=x:w,world:anyone:r"]).await;
    assert_eq!(ctl.ok(&["acl", "get", "/b"]).await, "x509:CN=bob,O=x:w\nworld:anyone:r\n");
    let wrong = ctl.env("CURATOR_PASSWORD", "hunter2").run(&["--auth", "sasl", "ls"]).await;
    assert!(!wrong.fails(6, "authentication failed").stderr.contains("hunter2"));

    let folder = ScratchDir::new().unwrap();
    let both = fs::read_to_string(authority.issue("carol", &[])).unwrap();
    let [chain, key] = ["CERTIFICATE", "PRIVATE KEY"].map(|kind| {
        let mut blocks = both.split("-----BEGIN ");
        let block = blocks.find(|block| block.starts_with(kind)).unwrap().replace('\n', "\r\n");
        let file = folder.path().join(kind);
        fs::write(&file, format!("\u{feff}-----BEGIN {block}")).unwrap();
        file.display().to_string()
    });
    ctl.run(&["ls", "--tls-cert", &chain]).await.fails(2, "holds no private key");
    ctl.run(&["ls", "--tls-key", &key]).await.fails(2, "no certificate for the key");
    ctl.ok(&[
        "create",
        "/c",
        "--acl",
        "auth::ra,world:anyone:a",
        "--tls-cert",
        &chain,
        "--tls-key",
        &key,
    ])
    .await;
    assert!(ctl.ok(&["acl", "get", "/c"]).await.contains("x509:CN=carol:ra"));
}

#[tokio::test]
async fn bookies_take_tls_and_sasl() {
    let (authority, login) = (Authority::new("trusted"), Login::digest_md5(&[("alice", PASSWORD)]));
    let cluster = BookKeeper::builder().bookies(0).start(ZooKeeper::shared().await).await;
    cluster.add_bookie(BookieSettings::default().tls(&authority).sasl(&login, "alice")).await;
    let ctl = as_alice(&Ctl::bare())
        .env("CURATOR_LEDGER_URI", cluster.uri())
        .env("CURATOR_QUORUM", "1,1,1")
        .env("CURATOR_AUTH", "sasl")
        .env("CURATOR_SASL_FOR", "bookies")
        .env("CURATOR_TLS_FOR", "bookies")
        .env("CURATOR_TLS_CA", authority.file())
        .env("CURATOR_TLS_CERT", authority.issue("alice", &[]));
    let id = ctl.feed(&["ledger", "write"], "x\n").await.ok().text();
    assert_eq!(ctl.ok(&["ledger", "read", &id]).await, "x\n");
    let piped = format!(
        r#""$0" ledger read {} --password-file <(echo "$CURATOR_PASSWORD") \
            --tls-key <(cat "$CURATOR_TLS_CERT")"#,
        id.trim()
    );
    assert_eq!(ctl.shell(&piped).finish().await.ok().text(), "x\n");
    ctl.env("CURATOR_PASSWORD", "wrong").run(&["ledger", "read", &id]).await.fails(6, "");
    ctl.env("CURATOR_PASSWORD", "wrong").feed(&["ledger", "write"], "x\n").await.fails(6, "");
    let stranger = Authority::new("stranger");
    ctl.env("CURATOR_TLS_CA", stranger.file())
        .run(&["ledger", "read", &id])
        .await
        .fails(6, "certificate");
}
