//! `shell`, with a script and on a terminal.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use curator_test::{Match, Op, ScratchDir, ZooKeeper};
use rustix::process::Signal;

use crate::support::{BINARY, Ctl, Running};

#[tokio::test]
async fn a_script_runs_in_one_session_with_a_current_path() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    let script = "\u{feff}# saved on Windows\r\n\r\ncreate -p /app/config\r\ncd app/config\r\n\
                  create 'a b' \"$HOME; *\"  # no expansion\r\n\
                  create --ephemeral ../me -- --data\r\nget 'a b' --json\r\nget ./../me\r\n\
                  cd ..\r\npwd\r\nls\r\nstatus --help\r\nexit\r\nrm -r /app";
    let printed = ctl.feed(&["shell"], script).await.ok().text();
    let expected = "/app/config\n/app/config/a b\n/app/me\n\
                    {\"data\":\"$HOME; *\",\"path\":\"/app/config/a b\",\"version\":0}\n\
                    --data/app\nconfig\nme\nShow each server's role";
    assert!(printed.starts_with(expected), "{printed}");
    assert_eq!(proxy.count(Match::request(Op::Connect)), 1);
    assert_eq!(ctl.ok(&["ls", "/app"]).await, "config\n");
    ctl.run(&["create", "--ephemeral", "/me"]).await.fails(2, "curatorctl shell");
}

#[tokio::test]
async fn a_script_syncs_once_for_the_lines_that_arrive_together() {
    let proxy = ZooKeeper::shared().await.proxy();
    let ctl = Ctl::chrooted(&proxy.connect_string()).await;
    ctl.ok(&["create", "/a", "value\n"]).await;
    let mut shell = ctl.spawn(&["shell"]);
    shell.write("get /a\n");
    shell.line().await;
    for lines in [20, 1] {
        proxy.clear_frames();
        shell.write("get /a\n".repeat(lines));
        for _ in 0..lines {
            assert_eq!(shell.line().await, "value");
        }
        assert_eq!(proxy.count(Match::request(Op::Multi)), 1);
    }
    shell.finish().await.ok();
}

#[tokio::test]
async fn a_script_stops_at_its_first_failure() {
    let ctl = Ctl::zookeeper().await;
    for (line, code, cause) in [
        ("cd missing", 3, "/missing: no such node"),
        ("get 'open", 2, "quote is not closed"),
        ("frobnicate", 2, "unrecognized subcommand"),
        ("rm -r .", 2, "root cannot be deleted"),
        ("rm -r ''", 2, "does not start with a slash"),
        ("create /a -", 2, "stdin holds the script"),
        ("import /a", 2, "stdin holds the script"),
        ("lock /a -- true", 2, "outside the shell"),
        ("log append /a", 2, "outside the shell"),
        ("log import /a", 2, "outside the shell"),
        ("cron --every 1s /a -- true", 2, "outside the shell"),
        ("addauth digest alice:hunter2", 2, "--user"),
    ] {
        let ended = ctl.feed(&["shell"], format!("pwd\n\n{line}\npwd\n")).await.fails(code, cause);
        assert!(ended.stderr.contains("stopped at line 3") && !ended.stderr.contains("hunter2"));
        assert_eq!(ended.text(), "/\n");
    }
}

#[tokio::test]
async fn every_command_of_zkcli_works_or_points_to_ours() {
    let ctl = Ctl::zookeeper().await;
    let script = "create /a\ncreate -c /a/box\ncreate -e /a/me -e\nget /a/me\nset -v 0 /a x\nls -R /a\n\
                  setAcl -R /a world:anyone:cdra\ngetAcl /a/box\ndelete -v 0 /a/box\ndeleteall /a\nquit";
    let expected = "/a\n/a/box\n/a/me\n-e/a\n/a/box\n/a/me\nworld:anyone:cdra\n";
    assert_eq!(ctl.feed(&["shell"], script).await.ok().text(), expected);
    ctl.run(&["stat", "/a"]).await.fails(3, "");
    let names = "addWatch addauth close connect delete deleteall delquota getAcl getAllChildrenNumber \
                 getEphemerals history listquota printwatches redo removewatches setAcl setquota sync version";
    for name in names.split(' ') {
        ctl.run(&[name, "/a"]).await.fails(2, "is a command of zkCli; ");
    }
}

/// Types a line at the next prompt.
async fn enter(shell: &mut Running, keys: &str) {
    // The editor turns bracketed paste on once it has put the terminal in raw mode.
    shell.until("\x1b[?2004h").await;
    shell.write(keys);
}

#[tokio::test]
async fn tab_completes_commands_options_and_paths() {
    let ctl = Ctl::zookeeper().await.env("CURATOR_HISTORY", "/dev/null");
    ctl.ok(&["create", "-p", "/config/it's here", "found it"]).await;
    let mut shell = ctl.on_terminal(BINARY, &["shell"]);
    enter(&mut shell, "get /con\ti\t\r").await;
    shell.until("found it").await;
    enter(&mut shell, "cd con\t\r").await;
    enter(&mut shell, "ac\tg\t--js\t\t\r").await;
    shell.until("/config> ").await;
    shell.until(r#""permissions":"cdrwa""#).await;
    enter(&mut shell, "\x04").await;
    shell.wait().await.ok();
}

#[tokio::test]
async fn the_prompt_outlives_failures_and_ctrl_c_and_sigterm_restores_the_terminal() {
    let ctl = Ctl::zookeeper().await.env("CURATOR_HISTORY", "/dev/null");
    let script =
        r#"trap : INT; sh -c 'echo "pid $$."; exec "$0" shell' "$0"; echo "status $?."; stty -a"#;
    let mut shell = ctl.on_terminal("sh", &["-c", script, BINARY]);
    shell.until("pid ").await;
    let pid = rustix::process::Pid::from_raw(shell.until(".").await.parse().unwrap()).unwrap();
    enter(&mut shell, "create --ephemeral /me\r").await;
    enter(&mut shell, "get /missing\r").await;
    enter(&mut shell, "rm /me\x03").await;
    enter(&mut shell, "watch /me\r").await;
    shell.until("current\t/me").await;
    shell.write("\x03");
    enter(&mut shell, "get /me --json\r").await;
    shell.until(r#""version":0"#).await;
    enter(&mut shell, "").await;
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    shell.until("status 143.").await;
    assert!(shell.wait().await.ok().text().split_whitespace().any(|mode| mode == "icanon"));
    ctl.run(&["stat", "/me"]).await.fails(3, "");
}

#[tokio::test]
async fn the_history_comes_back_and_holds_no_secret() {
    let home = ScratchDir::new().unwrap();
    let ctl = Ctl::zookeeper().await.env("HOME", home.path());
    let hashed = format!("acl set /a digest:{}:r", curator_recipes::Identity::digest("a", "b").id);
    let mut shell = ctl.on_terminal(BINARY, &["shell"]);
    for line in [
        "create /a hunter2",
        "set /a hunter2",
        "addauth digest alice:hunter2",
        "hunter2",
        "ls --password hunter2",
        "diff /a --to alice:hunter2@127.0.0.1",
        "acl set /a digest:alice:hunter2:r",
        &hashed,
        "pwd --json",
    ] {
        enter(&mut shell, &format!("{line}\r")).await;
    }
    enter(&mut shell, "exit\r").await;
    shell.wait().await.ok();
    let file = home.path().join(".curatorctl_history");
    let saved = fs::read_to_string(&file).unwrap();
    assert!(saved.lines().filter(|line| !line.starts_with('#')).eq(["pwd --json"]), "{saved}");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let mut shell = ctl.on_terminal(BINARY, &["shell"]);
    enter(&mut shell, "\x1b[A\r").await;
    shell.until(r#"{"path":"/"}"#).await;
}
