//! Uses the crates as a user would: from their packages and from a git URL, outside the checkout.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use curator_test::{BookKeeper, ScratchDir, ZooKeeper};
use serde_json::json;

use crate::{Result, cargo, setup};

/// Each library, and the example of its own that a project which depends on it alone must run.
const LIBRARIES: [(&str, &str); 5] = [
    ("curator-client", "session"),
    ("curator-framework", "nodes"),
    ("curator-recipes", "lock"),
    ("ledger-client", "ledger"),
    ("curator-test", "embedded"),
];

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Checks the last commit: `cargo package` refuses uncommitted changes, and git does not see them.
pub(crate) async fn run() -> Result<ExitCode> {
    setup::servers().await?;
    let scratch = ScratchDir::new()?;
    let (root, scratch) = (cargo::root().canonicalize()?, scratch.path());
    let in_scratch = |subcommand| {
        let mut cargo = cargo::command(subcommand);
        cargo.env("CARGO_TARGET_DIR", scratch.join("target"));
        cargo
    };

    let crates = LIBRARIES.iter().map(|&(name, _)| name).chain(["curator-cli"]);
    check(in_scratch("package").args(crates.flat_map(|name| ["--package", name])))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for (name, _) in LIBRARIES {
        let archive = scratch.join(format!("target/package/{name}-{VERSION}.crate"));
        check(Command::new("tar").arg("-xzf").arg(archive).current_dir(scratch))?;
        patches += &format!("{name} = {{ path = \"../{name}-{VERSION}\" }}\n");
    }

    let zookeeper = ZooKeeper::builder().try_start().await?;
    let bookies = BookKeeper::builder().bookies(3).try_start(&zookeeper).await?;
    let servers =
        [("CURATOR_CONNECT", zookeeper.connect_string()), ("CURATOR_LEDGER_URI", bookies.uri())];
    let url = format!("file://{}", root.display());
    let sources = [
        ("its package", format!("\"{VERSION}\"\n\n{patches}")),
        ("git", format!("{{ git = {} }}\n", json!(url))),
    ];
    for (source, dependency) in sources {
        for (name, example) in LIBRARIES {
            eprintln!("A new project runs {name}'s example, from {source}.");
            let project = scratch.join("project");
            let main = scratch.join(format!("{name}-{VERSION}/examples/{example}.rs"));
            write_project(&project, &format!("{name} = {dependency}"), &main)?;
            check(in_scratch("run").arg("--quiet").current_dir(project).envs(servers.clone()))?;
        }
    }

    eprintln!("A new project follows the tutorial.");
    follow_tutorial(&root, scratch, in_scratch)?;

    // Optimising would take most of the time, and show nothing more.
    let install = ["--locked", "--debug", "--git", &url, "curator-cli", "--root"];
    check(in_scratch("install").args(install).arg(scratch).current_dir(scratch))?;
    let curatorctl = |arguments: &[&str]| {
        let mut curatorctl = Command::new(scratch.join("bin/curatorctl"));
        curatorctl.args(arguments).envs(servers.clone()).stderr(Stdio::inherit()).output()
    };
    curatorctl(&["create", "/installed", "it works"])?;
    if curatorctl(&["get", "/installed"])?.stdout != b"it works" {
        return Err("the installed curatorctl does not read back what it wrote".into());
    }
    eprintln!("Every package works, and so does the installed curatorctl.");
    Ok(ExitCode::SUCCESS)
}

/// Builds the tutorial's project beside the checkout, and runs each of its programs. The doc tests
/// run the same code, but with the workspace's dependencies in place of the tutorial's manifest.
fn follow_tutorial(
    root: &Path,
    scratch: &Path,
    cargo: impl Fn(&'static str) -> Command,
) -> Result<()> {
    let project = scratch.join("billing");
    fs::create_dir_all(project.join("src"))?;
    let tutorial = fs::read_to_string(root.join("docs/tutorial.md"))?;
    for block in tutorial.split("```").skip(1).step_by(2) {
        let (language, code) = block.split_once('\n').ok_or("a code block has only one line")?;
        let (file, subcommand) = match language {
            "toml" => ("Cargo.toml", None),
            "rust,test_harness" => ("src/lib.rs", Some("test")),
            "rust" => ("src/main.rs", Some("run")),
            other => return Err(format!("the tutorial has a block of {other}").into()),
        };
        fs::write(project.join(file), code.replace("../curator", &root.display().to_string()))?;
        if let Some(subcommand) = subcommand {
            check(cargo(subcommand).arg("--quiet").current_dir(&project))?;
        }
    }
    Ok(())
}

/// Makes `folder` a new project whose manifest ends in `dependency`.
fn write_project(folder: &Path, dependency: &str, main: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("src/main.rs"), fs::read(main)?)?;
    let start = "[package]\nname = \"user\"\nedition = \"2024\"\n\n[profile.dev]\ndebug = false\n\n\
                 [dependencies]\ntokio = { version = \"1\", features = [\"macros\", \"rt\"] }\n";
    Ok(fs::write(folder.join("Cargo.toml"), [start, dependency].concat())?)
}

fn check(command: &mut Command) -> Result<()> {
    match command.status()? {
        status if status.success() => Ok(()),
        status => Err(format!("{} ended with {status}", command.get_program().display()).into()),
    }
}
