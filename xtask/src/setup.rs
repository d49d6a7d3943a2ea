//! Gets a machine that has only Rust ready to run the servers.

use std::env;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};
use std::time::Duration;

use curator_test::java;

use crate::Result;

/// Something that the system's package manager provides.
struct Requirement {
    name: &'static str,
    is_met: fn() -> bool,
    /// Its package for each of [`MANAGERS`], in that order.
    packages: [&'static str; MANAGERS.len()],
}

const REQUIREMENTS: [Requirement; 2] = [
    Requirement {
        name: "a JDK (17 or later)",
        is_met: has_jdk,
        packages: [
            "openjdk-21-jdk-headless | openjdk-17-jdk-headless",
            "java-21-openjdk-devel",
            "java-21-openjdk-devel",
            "jdk21-openjdk",
            "openjdk21-jdk",
            "temurin@21",
        ],
    },
    Requirement { name: "Maven", is_met: || on_path("mvn"), packages: ["maven"; MANAGERS.len()] },
];

/// What building and testing with all features needs. Default builds need none of it.
const ALL_FEATURES: [Requirement; 4] = [
    Requirement {
        name: "pkg-config",
        is_met: || on_path("pkg-config"),
        packages: [
            "pkg-config",
            "pkgconf-pkg-config",
            "pkg-config",
            "pkgconf",
            "pkgconf",
            "pkgconf",
        ],
    },
    Requirement {
        name: "the Kerberos headers",
        is_met: || cfg!(target_os = "macos") || on_path("krb5-config"),
        packages: ["libkrb5-dev", "krb5-devel", "krb5-devel", "krb5", "krb5-dev", "krb5"],
    },
    // The bindings to GSSAPI are generated with libclang, which comes with the compiler.
    Requirement {
        name: "clang",
        is_met: || on_path("clang"),
        packages: ["clang, libclang-dev", "clang", "clang", "clang", "clang-dev", "llvm"],
    },
    Requirement {
        name: "OpenSSL",
        is_met: || on_path("openssl"),
        packages: ["openssl"; MANAGERS.len()],
    },
];

struct Manager {
    program: &'static str,
    refresh: Option<&'static str>,
    install: &'static [&'static str],
    needs_root: bool,
}

const MANAGERS: [Manager; 6] = [
    // `satisfy` takes alternatives, unlike `install`. We need that because Debian's releases have
    // different JDKs.
    Manager {
        program: "apt-get",
        refresh: Some("update"),
        install: &["satisfy", "-y"],
        needs_root: true,
    },
    Manager { program: "dnf", refresh: None, install: &["install", "-y"], needs_root: true },
    Manager { program: "zypper", refresh: None, install: &["install", "-y"], needs_root: true },
    Manager {
        program: "pacman",
        refresh: None,
        install: &["-S", "--needed", "--noconfirm"],
        needs_root: true,
    },
    Manager { program: "apk", refresh: Some("update"), install: &["add"], needs_root: true },
    Manager { program: "brew", refresh: None, install: &["install"], needs_root: false },
];

/// Gets ready for the whole test suite.
pub(crate) async fn everything() -> Result<()> {
    servers().await?;
    all_features()
}

/// Installs what is missing for a build with all features.
pub(crate) fn all_features() -> Result<()> {
    install(&ALL_FEATURES)
}

/// Installs what is missing, fetches the servers' jars and returns their class path.
pub(crate) async fn servers() -> Result<String> {
    if let Some(home) = env::var_os("JAVA_HOME").filter(|home| !home.is_empty())
        && !has_jdk()
    {
        return Err(format!(
            "JAVA_HOME is {home:?}, which is not a JDK 17 or later; change or unset it"
        )
        .into());
    }
    install(&REQUIREMENTS)?;

    let fetch = async {
        java::zookeeper_class_path().await?;
        java::class_path(&[]).await
    };
    tokio::pin!(fetch);
    if let Ok(cached) = tokio::time::timeout(Duration::from_secs(1), &mut fetch).await {
        return Ok(cached?);
    }
    eprintln!("Fetching ZooKeeper and BookKeeper with Maven; this happens once");
    Ok(fetch.await?)
}

fn install(requirements: &[Requirement]) -> Result<()> {
    let missing: Vec<_> = requirements.iter().filter(|needed| !(needed.is_met)()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.iter().map(|needed| needed.name).collect::<Vec<_>>().join(" and ");
    let Some(index) = MANAGERS.iter().position(|manager| on_path(manager.program)) else {
        return Err(format!("install {names}: no known package manager is on PATH").into());
    };
    let steps = MANAGERS[index].steps(missing.iter().map(|needed| needed.packages[index]));
    let lines =
        steps.iter().map(|step| step.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" "));
    let script = lines.collect::<Vec<_>>().join(" && ");

    eprintln!("This machine lacks {names}.");
    if !in_ci() && !agrees(&script)? {
        return Err(format!("install {names} with:\n  {script}").into());
    }
    for step in &steps {
        // Standard input and output belong to the command that `cluster` is about to run.
        let status = Command::new(step[0])
            .args(&step[1..])
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .status();
        if !status.is_ok_and(|status| status.success()) {
            return Err(format!("could not install {names} with:\n  {script}").into());
        }
    }
    match missing.iter().find(|needed| !(needed.is_met)()) {
        Some(needed) => {
            Err(format!("{} is installed now, but is not first on PATH", needed.name).into())
        }
        None => Ok(()),
    }
}

impl Manager {
    fn steps(&self, packages: impl Iterator<Item = &'static str>) -> Vec<Vec<&'static str>> {
        let sudo = (self.needs_root && !rustix::process::geteuid().is_root()).then_some("sudo");
        let program = || sudo.into_iter().chain([self.program]);
        let refresh = self.refresh.map(|refresh| program().chain([refresh]).collect());
        let install = program().chain(self.install.iter().copied()).chain(packages).collect();
        refresh.into_iter().chain([install]).collect()
    }
}

fn in_ci() -> bool {
    env::var("CI").is_ok_and(|ci| !["", "0", "false"].contains(&ci.trim().to_lowercase().as_str()))
}

fn agrees(script: &str) -> io::Result<bool> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        eprint!("Run `{script}`? [y/N] ");
        io::stdin().read_line(&mut answer)?;
    }
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(program).is_file())
}

/// Checks both `java` and `javac`: a Java runtime has no compiler, and the two on `PATH` may be of
/// different versions.
fn has_jdk() -> bool {
    ["java", "javac"].into_iter().all(|tool| {
        // Java 8 and older do not know this flag; newer ones answer like "javac 17.0.15".
        let Ok(output) = java::tool(tool).arg("--version").output() else { return false };
        let text = String::from_utf8_lossy(&output.stdout);
        let major =
            text.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse::<u32>().ok());
        output.status.success() && major >= Some(17)
    })
}

/// Quotes `word` for a POSIX shell, if it needs that.
pub(crate) fn quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:/+@".contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
