//! Set-up on a pretend machine, whose `PATH` holds only small scripts.

use std::fs;
use std::process::{Command, Output};

use curator_test::ScratchDir;

use crate::{text, xtask};

struct Machine(ScratchDir);

impl Machine {
    /// It has Java 11 and no Maven. Its package manager upgrades Java and adds Maven.
    fn new() -> Self {
        let machine = Self(ScratchDir::new().unwrap());
        let java = r#"version=11; [ -e "$PATH/mvn" ] && version=21; echo "openjdk $version.0.2""#;
        machine.program("java", java);
        machine.program("javac", java);
        for present in ["pkg-config", "krb5-config", "clang", "openssl"] {
            machine.program(present, "");
        }
        machine.program("sudo", r#""$@""#);
        machine.program("maven", r#"printf %s "$PATH/java" > classpath.new"#);
        machine
            .program("apt-get", r#"echo "$*"; [ "$1" = update ] || /bin/ln -s maven "$PATH/mvn""#);
        machine
    }

    fn program(&self, name: &str, script: &str) {
        // A child process writes the file. If this process did, another test's fork could keep it
        // open for writing, and running it would fail with "text file busy".
        let write = r#"printf '#!/bin/sh\n%s\n' "$2" > "$1" && chmod +x "$1""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", write, "sh"]).arg(self.0.path().join(name)).arg(script);
        assert!(shell.status().unwrap().success());
    }

    fn run(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Output {
        let mut command = xtask(arguments);
        command.env_clear().env("PATH", self.0.path()).env("HOME", self.0.path());
        command.envs(variables.iter().copied()).output().unwrap()
    }

    fn has_maven(&self) -> bool {
        self.0.path().join("mvn").exists()
    }
}

#[test]
fn without_consent_the_exact_command_is_named() {
    let machine = Machine::new();
    let output = machine.run(&["test"], &[("CI", "false")]);
    let command = "apt-get satisfy -y 'openjdk-21-jdk-headless | openjdk-17-jdk-headless' maven";
    assert!(text(&output.stderr).contains(command), "{output:?}");
    assert!(!output.status.success() && !machine.has_maven());
}

#[test]
fn ci_installs_without_asking_and_keeps_stdout_clean() {
    let machine = Machine::new();
    let output = machine.run(&["setup"], &[("CI", "true")]);
    assert!(output.status.success() && machine.has_maven(), "{output:?}");
    assert_eq!(text(&output.stdout), "");
}

#[test]
fn jars_are_fetched_once_and_again_when_they_vanish() {
    let machine = Machine::new();
    machine.program("mvn", r#": > "$PATH/a.jar"; printf %s "$PATH/a.jar" > classpath.new"#);
    assert!(machine.run(&["setup"], &[]).status.success());
    machine.program("mvn", "echo the network is down; exit 1");
    assert!(machine.run(&["setup"], &[]).status.success());

    let other_version = machine.run(&["setup"], &[("CURATOR_TEST_ZOOKEEPER_VERSION", "3.8.6")]);
    assert!(text(&other_version.stderr).contains("zookeeper:3.8.6"), "{other_version:?}");
    fs::remove_file(machine.0.path().join("a.jar")).unwrap();
    assert!(text(&machine.run(&["setup"], &[]).stderr).contains("the network is down"));
}

#[test]
fn a_wrong_java_home_is_named_and_nothing_is_installed() {
    let machine = Machine::new();
    let home = machine.0.path().to_str().unwrap();
    let output = machine.run(&["setup"], &[("CI", "true"), ("JAVA_HOME", home)]);
    assert!(text(&output.stderr).contains("JAVA_HOME is"), "{output:?}");
    assert!(!output.status.success() && !machine.has_maven());
}

#[test]
fn test_passes_arguments_and_status_through() {
    let machine = Machine::new();
    machine.program("cargo", r#"echo "$RUST_TEST_THREADS $*"; exit 101"#);
    for (arguments, expected) in [
        (
            &["test", "--", "--nocapture"][..],
            "6 test --workspace --all-features --no-fail-fast -- --nocapture\n",
        ),
        (&["test", "-p", "xtask", "name"], "6 test --all-features --no-fail-fast -p xtask name\n"),
    ] {
        let output = machine.run(arguments, &[("CI", "1")]);
        assert_eq!((text(&output.stdout), output.status.code()), (expected, Some(101)));
    }
}

#[test]
fn quick_installs_nothing_and_fails_if_a_test_tries_to_start_java() {
    let machine = Machine::new();
    let built = r#"{"manifest_path": "%s/Cargo.toml", "executable": "%s/suite",
        "target": {"name": "unit"}, "profile": {"test": true}}"#;
    machine.program("cargo", &format!(r#"printf '{built}' "$PATH" "$PATH""#));
    machine.program("java", r#": > "$HOME/started""#);
    let quick = |suite: &str| {
        machine.program("suite", suite);
        machine.run(&["test", "--quick", "a_name"], &[("CI", "true")])
    };
    let output = quick(r#"echo "$CURATOR_TEST_SERVER $*""#);
    let printed = text(&output.stdout);
    assert!(printed.starts_with("embedded ") && printed.ends_with(" a_name\n"), "{output:?}");
    assert!(output.status.success(), "{output:?}");
    assert_eq!(quick("exit 101").status.code(), Some(101));
    for attempt in ["java", "mvn", r#""$JAVA_HOME/bin/javac""#] {
        let output = quick(&format!("{attempt}; exit 0"));
        assert!(text(&output.stderr).contains("tried to start Java"), "{output:?}");
        assert!(!output.status.success());
    }
    assert!(!machine.has_maven() && !machine.0.path().join("started").exists());
}

#[test]
fn lint_checks_each_feature_and_reports_every_failure() {
    let machine = Machine::new();
    let cargo = r#"case "$*" in
        metadata*) echo '{"packages": [{"name": "a", "features": {"sasl": [], "tls": []}}]}' ;;
        fmt* | *tls*) exit 1 ;;
    esac"#;
    machine.program("cargo", cargo);
    let output = machine.run(&["lint"], &[]);
    let (ran, failed) = text(&output.stderr).split_once("these checks failed:").unwrap();
    assert!(ran.contains("--features sasl") && ran.contains("cargo doc"), "{ran}");
    assert!(failed.contains("cargo fmt") && failed.contains("tls") && !failed.contains("sasl"));
    assert!(!output.status.success());
}

#[test]
#[cfg(target_os = "linux")]
fn what_kerberos_needs_is_installed_before_all_features_are_built() {
    for task in [&["lint"][..], &["test", "a_name"]] {
        let machine = Machine::new();
        machine.program("mvn", r#"printf %s "$PATH/java" > classpath.new"#);
        machine.program("cargo", r#"echo '{"packages": []}'"#);
        machine.program("apt-get", r#"echo "$*"; /bin/ln -sf clang "$PATH/krb5-config""#);
        fs::remove_file(machine.0.path().join("krb5-config")).unwrap();
        let output = machine.run(task, &[("CI", "true")]);
        assert!(text(&output.stderr).contains("satisfy -y libkrb5-dev"), "{output:?}");
        assert!(output.status.success(), "{output:?}");
    }
}
