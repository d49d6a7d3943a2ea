//! `cargo xtask test`.
//!
//! The whole suite runs every test on real servers, and then many again on the embedded ones.
//! `--quick` runs the unit tests and a selection on the embedded servers, and needs only Rust.
//! The whole suite includes that selection, so CI fails if a new test in it needs Java.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use serde_json::Value;

use crate::no_java::NoJava;
use crate::{Result, cargo, cluster, setup};

/// Tests mostly wait for servers, so more of them than cores can run at once.
const THREADS: &str = "6";

const SERVER: &str = "CURATOR_TEST_SERVER";

/// What `--quick` builds. It leaves out the features that need Kerberos or serve the benchmark.
const QUICK_BUILD: &str = "--workspace --exclude fuzz --lib --bin curatorctl --test it \
    --features curator-recipes/blocking,curator-recipes/tower";

/// Parts of the names of the unit tests that `--quick` leaves out because they take seconds.
const SLOW_UNIT_TESTS: &str = "simulator::random::";

/// For each package, parts of the names of the tests in `tests/it` that `--quick` leaves out,
/// because they need Java or are slow. Any other test is in, including one that is added later.
const NOT_QUICK: [(&str, &str); 7] = [
    (
        "curator-client",
        "ensemble:: java:: lease:: limits:: moves:: older:: security:: a_wiped_server \
         a_hundred_thousand a_server_that_mixes characters_that_the_server_accepts",
    ),
    (
        "curator-framework",
        "cancellation:: ensemble:: late_writes:: model:: slots:: 100_000 zookeeper_async",
    ),
    (
        "curator-recipes",
        "convergence:: costs:: crowds:: ensemble:: keyed:: kills:: limits:: old_servers:: \
         property:: queues::faults:: queues::order:: scale:: read_only_server",
    ),
    (
        "ledger-client",
        "acl:: admin:: cluster:: connections:: copies:: crashes:: dlog:: faults:: log::appends:: \
         outages:: scale:: security:: 256_mib disks_and_cookies real_bookie rocksdb",
    ),
    (
        "curator-cli",
        "admin:: cron:: damage:: deployments:: descendants:: disks:: logs:: runbooks_ security:: \
         servers:: terminal:: trees::",
    ),
    (
        "curator-test",
        "bookies:: ensemble:: fidelity:: orphans:: a_failed_start a_server_keeps_its_data",
    ),
    ("xtask", "cluster::"),
];

/// The test binaries that the whole suite runs again in full on the embedded servers. Each has its
/// package, its name, and the tests to leave out because they need real servers or are very large.
const ON_EMBEDDED: [(&str, &str, &str); 3] = [
    ("curator-recipes", "it", "ensemble:: ::scale:: on_a_read_only_server"),
    (
        "ledger-client",
        "it",
        "real_bookie security:: admin::lifecycle:: admin::retirement:: admin::shell:: \
         disks_and_cookies rocksdb ::scale::",
    ),
    ("tests", "interop", "stock_ensemble chaos real_bookie flat_layout long_hierarchical sim::"),
];

pub(crate) async fn run(mut arguments: Vec<OsString>) -> Result<ExitCode> {
    if let Some(flag) = arguments.iter().position(|word| word == "--quick") {
        arguments.remove(flag);
        return quick(&arguments).map(first_failure);
    }
    setup::everything().await?;
    let mut test = cargo_test(&arguments);
    if !arguments.is_empty() {
        return Ok(cluster::exit_code(execute(&mut test)?));
    }
    let mut statuses = vec![execute(test.env(SERVER, "real"))?];
    statuses.extend(again_on_embedded()?);
    Ok(first_failure(statuses))
}

fn quick(filters: &[OsString]) -> Result<Vec<ExitStatus>> {
    if let Some(flag) = filters.iter().find(|word| word.as_encoded_bytes().starts_with(b"-")) {
        return Err(format!("--quick takes only parts of test names, not {flag:?}").into());
    }
    let mut build = cargo::command("test");
    build.args(QUICK_BUILD.split_whitespace());
    run_without_java(&TestBinary::build(build)?, filters)
}

/// The second pass of the whole suite. It runs the binaries of the first pass directly, because
/// naming their packages to cargo would change their dependencies' features and build them again.
fn again_on_embedded() -> Result<Vec<ExitStatus>> {
    let mut binaries = TestBinary::build(cargo_test(&["--quiet".into()]))?;
    let mut statuses = Vec::new();
    for (package, name, left_out) in ON_EMBEDDED {
        let found = binaries.iter().find(|it| it.folder.ends_with(package) && it.name == name);
        let binary = found.ok_or(format!("the tests of {package} are not built"))?;
        // Here only what the quick selection leaves out, as the selection itself runs below.
        let filters = binary.not_quick().unwrap_or_default().split_whitespace();
        statuses.push(execute(binary.on_embedded(left_out).args(filters))?);
    }
    binaries.retain(|binary| binary.not_quick().is_some());
    statuses.extend(run_without_java(&binaries, &[])?);
    Ok(statuses)
}

/// Runs the quick selection of each binary.
fn run_without_java(binaries: &[TestBinary], filters: &[OsString]) -> Result<Vec<ExitStatus>> {
    let run = |binary: &TestBinary| {
        let no_java = NoJava::new()?;
        let mut tests = binary.on_embedded(binary.not_quick().unwrap_or(SLOW_UNIT_TESTS));
        no_java.apply(tests.args(filters))?;
        let status = execute(&mut tests)?;
        if no_java.was_attempted() {
            let advice = "use the embedded servers, or add it to NOT_QUICK in xtask/src/test.rs";
            return Err(format!("a quick test of {binary} tried to start Java; {advice}").into());
        }
        Ok(status)
    };
    binaries.iter().map(run).collect()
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

fn first_failure(statuses: Vec<ExitStatus>) -> ExitCode {
    statuses.into_iter().find(|it| !it.success()).map_or(ExitCode::SUCCESS, cluster::exit_code)
}

/// A test binary that cargo has built.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TestBinary {
    /// The folder of its package.
    folder: PathBuf,
    name: String,
    executable: PathBuf,
}

impl TestBinary {
    /// Builds what the `cargo test` command `build` would run.
    fn build(mut build: Command) -> Result<Vec<Self>> {
        build.args(["--no-run", "--message-format=json-render-diagnostics"]);
        let output = build.stderr(Stdio::inherit()).output()?;
        if !output.status.success() {
            return Err("the tests do not build".into());
        }
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let messages: Vec<Value> = messages.collect::<serde_json::Result<_>>()?;
        let tests = messages.iter().filter(|message| message["profile"]["test"] == true);
        let binaries = tests.filter_map(|message| {
            Some(Self {
                folder: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
                name: message["target"]["name"].as_str()?.into(),
                executable: message["executable"].as_str()?.into(),
            })
        });
        let mut binaries: Vec<_> = binaries.collect();
        binaries.sort();
        Ok(binaries)
    }

    /// Its entry in [`NOT_QUICK`], if it has one.
    fn not_quick(&self) -> Option<&'static str> {
        let entry = NOT_QUICK.iter().find(|(package, _)| self.folder.ends_with(package));
        entry.filter(|_| self.name == "it").map(|&(_, left_out)| left_out)
    }

    /// Announces a run on the embedded servers and returns its command. It skips the tests whose
    /// names contain a word of `left_out`.
    fn on_embedded(&self, left_out: &str) -> Command {
        eprintln!("Running {self} on the embedded servers");
        let mut tests = Command::new(&self.executable);
        tests.current_dir(&self.folder).env("CARGO_MANIFEST_DIR", &self.folder);
        tests.env(SERVER, "embedded");
        tests.args(left_out.split_whitespace().flat_map(|part| ["--skip", part]));
        tests
    }
}

impl std::fmt::Display for TestBinary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.folder.file_name().unwrap_or_default().display(), self.name)
    }
}
