//! `cargo xtask test`.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use serde_json::Value;

use crate::{Result, cargo, cluster, setup};

/// Tests mostly wait for servers, so more of them than cores can run at once.
const THREADS: &str = "6";

const SERVER: &str = "CURATOR_TEST_SERVER";

/// The test binaries that run again on the embedded servers: a package's folder, its binary, and
/// the tests to leave out because they need real servers or exist for their size.
const ON_EMBEDDED: [(&str, &str, &[&str]); 3] = [
    ("curator-recipes", "it", &["ensemble::", "::scale::", "on_a_read_only_server"]),
    ("ledger-client", "it", &NEED_REAL_BOOKIES),
    (
        "tests",
        "interop",
        &["stock_ensemble", "chaos", "real_bookie", "flat_layout", "long_hierarchical", "sim::"],
    ),
];

const NEED_REAL_BOOKIES: [&str; 8] = [
    "real_bookie",
    "security::",
    "admin::lifecycle::",
    "admin::retirement::",
    "admin::shell::",
    "disks_and_cookies",
    "rocksdb",
    "::scale::",
];

pub(crate) async fn run(arguments: Vec<OsString>) -> Result<ExitCode> {
    setup::everything().await?;
    let mut test = cargo_test(&arguments);
    if !arguments.is_empty() {
        return Ok(cluster::exit_code(execute(&mut test)?));
    }
    let mut statuses = vec![execute(test.env(SERVER, "real"))?];
    statuses.extend(on_embedded()?);
    Ok(statuses.into_iter().find(|it| !it.success()).map_or(ExitCode::SUCCESS, cluster::exit_code))
}

fn cargo_test(arguments: &[OsString]) -> Command {
    let mut test = cargo::command("test");
    let mut for_cargo =
        arguments.iter().filter_map(|word| word.to_str()).take_while(|&word| word != "--");
    if !for_cargo
        .any(|word| ["-p", "--package", "--workspace"].iter().any(|flag| word.starts_with(flag)))
    {
        test.arg("--workspace");
    }
    test.args(["--all-features", "--no-fail-fast"]).args(arguments);
    test
}

fn execute(tests: &mut Command) -> Result<ExitStatus> {
    let threads = env::var_os("RUST_TEST_THREADS").unwrap_or(THREADS.into());
    Ok(tests.env("RUST_TEST_THREADS", threads).status()?)
}

/// Runs the binaries of the first pass. Naming their packages to cargo would change the features
/// of their dependencies, and build them all again.
fn on_embedded() -> Result<Vec<ExitStatus>> {
    let mut build = cargo_test(&["--no-run", "--quiet", "--message-format=json"].map(Into::into));
    let messages = build.stderr(Stdio::inherit()).output()?.stdout;
    let messages = serde_json::Deserializer::from_slice(&messages).into_iter();
    let messages: Vec<Value> = messages.collect::<serde_json::Result<_>>()?;
    let run = |(package, binary, left_out): (&str, &str, &[&str])| {
        let built = messages.iter().find_map(|message| {
            let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
            let is_it = folder.ends_with(package) && message["target"]["name"] == binary;
            is_it.then_some((folder, message["executable"].as_str()?))
        });
        let (folder, executable) = built.ok_or(format!("the tests of {package} are not built"))?;
        eprintln!("Running {package}/tests/{binary} on the embedded servers");
        let mut tests = Command::new(executable);
        tests.current_dir(folder).env("CARGO_MANIFEST_DIR", folder).env(SERVER, "embedded");
        execute(tests.args(left_out.iter().flat_map(|name| ["--skip", name])))
    };
    ON_EMBEDDED.into_iter().map(run).collect()
}
