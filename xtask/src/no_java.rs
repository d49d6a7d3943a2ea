//! Keeps tests from starting a JVM, and notices when one tries.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use curator_test::ScratchDir;

use crate::Result;

/// Every program through which a test could start a JVM.
const PROGRAMS: [&str; 4] = ["java", "javac", "keytool", "mvn"];

/// Stands in for each of [`PROGRAMS`]. It leaves a file behind, so that an attempt is noticed even
/// if the test ignores the failure.
const STAND_IN: &str = r#"#!/bin/sh
: > "${0%/*}/../attempted"
echo "the quick tests may not start ${0##*/}" >&2
exit 1
"#;

/// A fake JDK whose programs only fail. It hides the real one, whether or not that is installed.
pub(crate) struct NoJava(ScratchDir);

impl NoJava {
    pub(crate) fn new() -> Result<Self> {
        let home = ScratchDir::new()?;
        let bin = home.path().join("bin");
        fs::create_dir(&bin)?;
        for program in PROGRAMS.map(|name| bin.join(name)) {
            fs::write(&program, STAND_IN)?;
            fs::set_permissions(&program, Permissions::from_mode(0o755))?;
        }
        Ok(Self(home))
    }

    /// Makes `command`, and every process that it starts, find the fake JDK first.
    pub(crate) fn apply(&self, command: &mut Command) -> Result<()> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = [self.0.path().join("bin")].into_iter().chain(env::split_paths(&inherited));
        command.env("PATH", env::join_paths(folders)?).env("JAVA_HOME", self.0.path());
        Ok(())
    }

    /// Whether anything has tried to run one of the programs.
    pub(crate) fn was_attempted(&self) -> bool {
        self.0.path().join("attempted").exists()
    }
}
