//! Job control: who has the terminal, and whom its keys reach.

use curator_test::ScratchDir;

use crate::support::{BINARY, Ctl};

/// In a command, the process id of `curatorctl`, which is the parent of the command's parent.
const CURATORCTL: &str = r#"$(cut -d" " -f4 /proc/$PPID/stat)"#;

#[tokio::test]
async fn a_command_can_use_the_terminal_and_hands_it_back() {
    let ctl = Ctl::zookeeper().await;
    // With its output piped, the command gets the terminal only once it reads.
    for pipe in ["", "| cat"] {
        let script = format!(
            r#""$0" lock /l -- sh -c 'echo ready; read a; echo "got $a."; read a; echo "got $a."' {pipe}
            read b; echo "then $b.""#
        );
        let mut terminal = ctl.on_terminal("sh", &["-c", &script, BINARY]);
        terminal.until("ready").await;
        terminal.write("one\n");
        terminal.until("got one.").await;
        terminal.write("\x1a");
        terminal.until("cannot be suspended").await;
        terminal.write("two\nthree\n");
        terminal.until("got two.").await;
        terminal.until("then three.").await;
        terminal.wait().await.ok();
    }
}

#[tokio::test]
async fn ctrl_c_ends_the_calling_script_too() {
    let ctl = Ctl::zookeeper().await;
    for (command, marker) in [
        ("lock /l -- sh -c 'echo ready; exec cat'", "ready"),
        ("lock /l -- sh -c 'echo ready; exec sleep 300' < /dev/null", "ready"),
        ("watch /missing", "waiting for it"),
    ] {
        let script = format!(r#""$0" {command}; echo went on"#);
        let mut terminal = ctl.on_terminal("bash", &["-c", &script, BINARY]);
        terminal.until(marker).await;
        terminal.write("\x03");
        terminal.wait().await.fails(-2, "");
        assert_eq!(ctl.ok(&["who", "/l"]).await, "");
    }
}

#[tokio::test]
async fn a_signal_for_curatorctl_alone_spares_the_calling_script() {
    let script =
        format!(r#""$0" lock /l -- sh -c 'kill -INT {CURATORCTL}; exec cat'; echo "status $?.""#);
    let terminal = Ctl::zookeeper().await.on_terminal("bash", &["-c", &script, BINARY]);
    assert!(terminal.wait().await.ok().text().contains("status 130."));
}

#[tokio::test]
async fn modes_are_restored_only_after_a_command_that_was_killed() {
    let ctl = Ctl::zookeeper().await;
    for (end, mode) in [("kill -KILL $$", "echo"), ("exit", "-echo")] {
        let script = format!(r#""$0" lock /l -- sh -c 'stty -echo; {end}'; stty -a"#);
        let screen = ctl.on_terminal("sh", &["-c", &script, BINARY]).wait().await.ok().text();
        assert!(screen.split_whitespace().any(|word| word == mode), "{screen}");
    }
}

#[tokio::test]
async fn a_command_that_stops_itself_does_not_freeze_the_terminal() {
    let arguments = ["lock", "/l", "--", "sh", "-c", "kill -STOP $$"];
    let terminal = Ctl::zookeeper().await.on_terminal(BINARY, &arguments);
    assert!(terminal.wait().await.ok().text().contains("cannot be suspended"));
}

#[tokio::test]
async fn a_pager_gets_the_terminal_back_while_the_command_runs() {
    let folder = ScratchDir::new().unwrap();
    let script = r#"cd "$DIR"; mkfifo paged
        "$0" lock /l -- sh -c 'read a; echo $a; cat paged' |
            { read a; read b < /dev/tty; echo three > paged; echo "$a, $b, $(cat)."; }"#;
    let ctl = Ctl::zookeeper().await.env("DIR", folder.path());
    // Dash does not notice that a process was continued, and may call the job stopped.
    let mut terminal = ctl.on_terminal("bash", &["-mc", script, BINARY]);
    terminal.write("one\ntwo\n");
    assert!(terminal.wait().await.ok().text().contains("one, two, three."));
}

#[tokio::test]
async fn a_holder_that_was_sent_to_the_background_leaves_the_shell_its_terminal() {
    let script = format!(
        r#""$0" lock /l -- sh -c 'kill -STOP {CURATORCTL}'; bg; wait; read a; echo "got $a.""#
    );
    let mut terminal = Ctl::zookeeper().await.on_terminal("sh", &["-mc", &script, BINARY]);
    terminal.write("one\n");
    assert!(terminal.wait().await.ok().text().contains("got one."));
}
