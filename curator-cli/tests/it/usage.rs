//! The command line itself.

use crate::support::Ctl;

#[tokio::test]
async fn completions_are_printed_for_each_shell() {
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(Ctl::bare().ok(&["completions", shell]).await.contains("session-timeout"));
    }
    let script = Ctl::bare().ok(&["completions", "bash"]).await;
    Ctl::bare().run(&["completions", "tcsh"]).await.fails(2, "possible values");
    let mut bash = Ctl::bare().spawn_program("bash", &["-n"]);
    bash.write(script);
    bash.finish().await.ok();
}
