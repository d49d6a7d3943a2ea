//! The command line itself, and servers that cannot be reached.

use std::net::TcpListener;

use curator_test::{Match, Op, Port, ZooKeeper, eventually};
use futures::future::join_all;

use crate::support::Ctl;

const NODE_COMMANDS: [&str; 26] = [
    "find /a",
    "du /a",
    "export /a",
    "import /a",
    "cp -r /a /b",
    "diff /a /b",
    "ephemerals /a",
    "quota get /a",
    "quota list /a",
    "quota set /a --hard-nodes 1",
    "quota rm /a",
    "acl set -r /a world:anyone:r",
    "ls -l /a",
    "ls /a",
    "tree /a",
    "stat /a",
    "get /a",
    "set /a x",
    "create /a",
    "rm /a",
    "acl get /a",
    "acl set /a world:anyone:r",
    "watch /a",
    "lock /a -- echo ran",
    "elect /a -- echo ran",
    "who /a",
];

const LEDGER_COMMANDS: [&str; 12] = [
    "ledger write",
    "ledger read 1",
    "ledger list",
    "ledger metadata 1",
    "ledger recover 1",
    "ledger delete 1",
    "log append /a",
    "log read /a",
    "log info /a",
    "log truncate /a 1",
    "log recover /a",
    "log delete /a",
];

async fn check(ctl: &Ctl, line: &str, code: i32, cause: &str) {
    let arguments: Vec<_> = line.split_whitespace().collect();
    assert_eq!(ctl.run(&arguments).await.fails(code, cause).text(), "", "{line}");
}

#[tokio::test]
async fn completions_are_printed_for_each_shell() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(Ctl::bare().ok(&["completions", shell]).await.contains("session-timeout"));
    }
    let mut bash = Ctl::bare().spawn_program("bash", &["-n"]);
    bash.write(Ctl::bare().ok(&["completions", "bash"]).await);
    bash.finish().await.ok();
}

#[tokio::test]
async fn help_goes_to_stdout() {
    assert!(Ctl::bare().ok(&["--help"]).await.contains("Exit codes"));
    assert!(Ctl::bare().ok(&["log", "read", "--help"]).await.contains("--follow"));
    assert!(Ctl::bare().ok(&["--version"]).await.starts_with("curatorctl "));
}

#[tokio::test]
async fn bad_arguments_are_named() {
    for (line, cause) in [
        ("", "Usage"),
        ("frobnicate", "unrecognized subcommand"),
        ("completions tcsh", "possible values"),
        ("get", "<PATH>"),
        ("ls /a /b", "unexpected argument"),
        ("ls --session-timeout 10", "a number and a unit"),
        ("ls --connect host:port", "connect string"),
        ("ls --connect=", "connect string"),
        ("ls --namespace .. --connect=", "relative name"),
        ("tree --depth many", "--depth"),
        ("set /a", "give DATA"),
        ("set /a x --file y", "cannot be used with"),
        ("set /a --file /no/such/file", "/no/such/file"),
        ("create /a --parnets", "no option --parnets"),
        ("create --or-set --sequential /a", "cannot be used with"),
        ("rm -r /", "root cannot be deleted"),
        ("acl set /a world:anyone:rx", "cdrwa"),
        ("acl set /a world:anyone:r,", "entry 2"),
        ("lock /a", "<CMD>"),
        ("lock /a true", "unexpected argument"),
        ("lock --permits 0 /a -- true", "--permits"),
        ("lock --shared --permits 2 /a -- true", "cannot be used with"),
        ("elect --timeout soon /a -- true", "a number and a unit"),
        ("ledger list --ledger-uri host/ledgers", "no scheme"),
        ("ledger write --quorum 1,2,3", "impossible quorum"),
        ("ledger write --quorum 3", "3,2,2"),
        ("log read --from x /a", "not a position"),
        ("log truncate /a", "<POS>"),
        ("log truncate /a 5 --keep-age 1d", "cannot be used with"),
    ] {
        check(&Ctl::bare(), line, 2, cause).await;
    }
    for line in NODE_COMMANDS.iter().chain(&LEDGER_COMMANDS) {
        if line.contains("/a") {
            check(&Ctl::bare(), &line.replace("/a", "a"), 2, "does not start with a slash").await;
        } else {
            check(&Ctl::bare(), &format!("{} x", line.trim_end_matches('1')), 2, "'x'").await;
        }
    }
}

#[tokio::test]
async fn blank_variables_count_as_unset() {
    let names = "CONNECT LEDGER_URI SESSION_TIMEOUT USER PASSWORD PASSWORD_FILE AUTH TLS_CA QUORUM";
    let blank =
        names.split(' ').fold(Ctl::bare(), |ctl, name| ctl.env(&format!("CURATOR_{name}"), ""));
    for line in NODE_COMMANDS {
        check(&blank, line, 2, "set CURATOR_CONNECT").await;
    }
    for line in LEDGER_COMMANDS {
        check(&blank, line, 2, "set CURATOR_LEDGER_URI").await;
    }
    let hosts = ZooKeeper::shared().await.connect_string();
    blank.ok(&["ls", "/", "--connect", &hosts, "--session-timeout", "1m"]).await;
}

#[tokio::test]
async fn options_go_before_or_after_the_command_and_beat_variables() {
    let server = ZooKeeper::shared().await;
    let (hosts, namespace) = (server.connect_string(), server.unique_path());
    let ctl = Ctl::bare().env("CURATOR_CONNECT", "not:valid");
    let untidy = format!("{}//", &namespace[1..]);
    assert_eq!(
        ctl.ok(&["--connect", &hosts, "--namespace", &untidy, "create", "/a", "x"]).await,
        "/a\n"
    );
    let got =
        ctl.run(&["get", "/a", "--json", "--namespace", &namespace, "--connect", &hosts]).await;
    assert_eq!(got.ok().json()[0]["data"], "x");
    ctl.ok(&["acl", "--connect", &hosts, "get", &format!("{namespace}/a")]).await;
}

#[tokio::test]
async fn every_command_gives_up_on_servers_that_refuse_or_stay_silent() {
    let (closed, silent) = (Port::reserve().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    for address in [closed.address(), silent.local_addr().unwrap()] {
        let ctl = Ctl::bare()
            .env("CURATOR_CONNECT", address.to_string())
            .env("CURATOR_LEDGER_URI", format!("zk://{address}/ledgers"))
            .env("CURATOR_CONNECTION_TIMEOUT", "300ms");
        let lines = NODE_COMMANDS.iter().chain(&LEDGER_COMMANDS);
        join_all(lines.map(|line| check(&ctl, line, 5, "no ZooKeeper server could be reached")))
            .await;
    }
}

#[tokio::test]
async fn ledger_commands_name_an_unformatted_root() {
    let server = ZooKeeper::shared().await;
    let uri = format!("zk://{}{}", server.connect_string(), server.unique_path());
    for line in LEDGER_COMMANDS {
        check(&Ctl::bare().env("CURATOR_LEDGER_URI", &uri), line, 3, "not a formatted").await;
    }
}

#[tokio::test]
async fn sessions_are_closed_after_success_and_failure() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    ctl.ok(&["ls", "/"]).await;
    ctl.run(&["get", "/missing"]).await.fails(3, "no such node");
    eventually("both are closed", async || proxy.count(Match::request(Op::CloseSession)) == 2)
        .await;
}

#[tokio::test]
async fn each_write_happens_once_though_its_reply_is_lost() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    for (line, op, path, printed) in [
        ("create /a", Op::Multi, "/a", r#"{"path":"/a","version":0}"#),
        ("create -s /a/n-", Op::Multi, "/a/n-", r#"{"path":"/a/n-0000000000","version":0}"#),
        ("set /a x", Op::Multi, "/a", r#"{"path":"/a","version":1}"#),
        ("create --or-set /a y", Op::Multi, "/a", r#"{"path":"/a","version":2}"#),
        ("acl set /a world:anyone:cdra", Op::SetAcl, "/a", r#"{"aversion":1,"path":"/a"}"#),
        ("acl set -r /a world:anyone:cdrwa", Op::SetAcl, "/a", r#"{"changed":2,"path":"/a"}"#),
        (
            "cp -r /a /b",
            Op::Multi,
            "/b",
            r#"{"created":2,"overwritten":0,"path":"/b","unchanged":0}"#,
        ),
        ("rm /a/n-0000000000", Op::Multi, "/a/n-", r#"{"deleted":1,"path":"/a/n-0000000000"}"#),
        ("rm -r /b", Op::Multi, "/b", r#"{"deleted":2,"path":"/b"}"#),
    ] {
        let chroot = ctl.variable("CURATOR_CONNECT").split_once('/').unwrap().1;
        let write = Match::request(op).path_contains(format!("{chroot}{path}"));
        let lost = proxy.on(write).lose_reply();
        let arguments: Vec<_> = line.split(' ').chain(["--json"]).collect();
        assert_eq!(ctl.ok(&arguments).await.trim_end(), printed);
        assert!(lost.has_fired(), "{line}");
    }
    assert_eq!(ctl.ok(&["tree", "/a"]).await, "/a\n");
}

#[tokio::test]
async fn a_write_of_unknown_outcome_has_its_own_code() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    ctl.ok(&["create", "/a"]).await;
    // The new ACL keeps the client from seeing that it was set.
    let _rule = proxy.on(Match::request(Op::SetAcl)).lose_reply();
    ctl.run(&["acl", "set", "/a", "world:anyone:w"]).await.fails(7, "outcome unknown");
}

#[tokio::test]
async fn messages_escape_what_they_quote() {
    let ctl = Ctl::zookeeper().await;
    for (arguments, code) in [
        (["get", "/a\u{202e}"], 3),
        (["get", "/a\u{9b}2J"], 2),
        (["get", "--\x1b]0;x\x07\u{9b}"], 2),
        (["\u{202e}\r", "/"], 2),
    ] {
        let stderr = ctl.run(&arguments).await.fails(code, "").stderr;
        assert!(
            stderr.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()),
            "{stderr:?}"
        );
    }
}
