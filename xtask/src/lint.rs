use std::process::{Command, ExitCode, Stdio};

use serde_json::Value;

use crate::{Result, cargo};

/// Runs every check, so that one run reports all that is wrong.
pub(crate) fn run() -> Result<ExitCode> {
    let mut format = cargo::command("fmt");
    format.args(["--all", "--check"]);
    let mut checks = vec![format, clippy(&["--workspace", "--all-targets", "--all-features"])];
    for (package, features) in packages()? {
        // Each crate is also checked alone. In a workspace build it could rely on features that
        // other crates turn on in its dependencies.
        let alone = ["--package", &package, "--no-default-features"];
        checks.push(clippy(&alone));
        checks.extend(
            features.iter().map(|name| clippy(&[&alone[..], &["--features", name]].concat())),
        );
    }
    let mut doc = cargo::command("doc");
    doc.args(["--workspace", "--no-deps", "--all-features", "--keep-going"]);
    doc.env("RUSTDOCFLAGS", "-D warnings");
    checks.push(doc);

    let mut failed = Vec::new();
    for mut check in checks {
        let words: Vec<_> = check.get_args().map(|word| word.to_string_lossy()).collect();
        let line = format!("cargo {}", words.join(" "));
        eprintln!("{line}");
        if !check.status()?.success() {
            failed.push(line);
        }
    }
    if failed.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    Err(format!("these checks failed:\n  {}", failed.join("\n  ")).into())
}

/// Clippy is `cargo check` with more lints, and it can deny warnings without `RUSTFLAGS`, which
/// would rebuild every dependency.
fn clippy(selection: &[&str]) -> Command {
    let mut clippy = cargo::command("clippy");
    clippy.args(selection).args(["--keep-going", "--", "-D", "warnings"]);
    clippy
}

/// The workspace's packages, each with its features.
fn packages() -> Result<Vec<(String, Vec<String>)>> {
    let mut metadata = cargo::command("metadata");
    metadata.args(["--format-version", "1", "--no-deps"]).stderr(Stdio::inherit());
    let metadata: Value = serde_json::from_slice(&metadata.output()?.stdout)?;
    let describe = |package: &Value| {
        let features = package["features"].as_object()?.keys().cloned().collect();
        Some((package["name"].as_str()?.to_owned(), features))
    };
    let packages =
        metadata["packages"].as_array().and_then(|all| all.iter().map(describe).collect());
    packages.ok_or_else(|| "`cargo metadata` lists no packages".into())
}
