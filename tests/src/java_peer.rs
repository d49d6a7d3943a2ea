use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use curator_test::java::{self, CacheEntry};
use curator_test::{Process, ScratchDir};
use tokio::sync::{OnceCell, mpsc};

/// The Java libraries that peers use, beside the ZooKeeper and BookKeeper clients.
const LIBRARIES: [&str; 4] = [
    "org.apache.curator:curator-recipes:5.9.0",
    "org.apache.curator:curator-x-discovery:5.9.0",
    // BookKeeper brings older ones, which do not work with the `jackson-databind` of discovery.
    "com.fasterxml.jackson.core:jackson-annotations:2.18.1",
    "com.fasterxml.jackson.core:jackson-core:2.18.1",
];

/// Long enough for a JVM to start on an overloaded machine.
const LIMIT: Duration = Duration::from_secs(180);

/// A Java program from `tests/java` that a test drives, one command at a time.
///
/// The program extends `Peer`, which runs the commands in order on one thread. It is killed when
/// this is dropped or the test process dies.
///
/// ```no_run
/// # async fn test(connect_string: &str) {
/// let mut java = tests::JavaPeer::start("CuratorSmoke", &[connect_string]).await;
/// java.call(&["create", "/greeting", "hello"]).await;
/// assert_eq!(java.call(&["get", "/greeting"]).await, "hello");
/// # }
/// ```
#[derive(Debug)]
pub struct JavaPeer {
    class: String,
    process: Process,
    input: ChildStdin,
    answers: mpsc::Receiver<String>,
    dir: ScratchDir,
}

impl JavaPeer {
    /// Runs the `main` of `class` with `arguments`, and waits until it serves commands.
    pub async fn start(class: &str, arguments: &[&str]) -> Self {
        Self::start_with_flags(class, arguments, &[]).await
    }

    /// Like [`start`](Self::start), with more flags for the JVM.
    pub async fn start_with_flags(class: &str, arguments: &[&str], flags: &[&str]) -> Self {
        static CLASS_PATH: OnceCell<String> = OnceCell::const_new();
        let class_path = CLASS_PATH.get_or_init(|| compile("", &LIBRARIES)).await;
        Self::start_on(class_path, class, arguments, flags).await
    }

    /// Like [`start`](Self::start), for a class in a `folder` of `tests/java` whose programs need
    /// `libraries` that no other peer should get.
    pub async fn start_in(
        folder: &str,
        libraries: &[&str],
        class: &str,
        arguments: &[&str],
    ) -> Self {
        Self::start_in_with_flags(folder, libraries, class, arguments, &[]).await
    }

    /// Like [`start_in`](Self::start_in), with more flags for the JVM.
    pub async fn start_in_with_flags(
        folder: &str,
        libraries: &[&str],
        class: &str,
        arguments: &[&str],
        flags: &[&str],
    ) -> Self {
        Self::start_on(&compile(folder, libraries).await, class, arguments, flags).await
    }

    async fn start_on(class_path: &str, class: &str, arguments: &[&str], flags: &[&str]) -> Self {
        let mut command = java::command(class_path);
        let dir = ScratchDir::new().expect("a folder for the peer");
        command.arg(format!("-Djava.io.tmpdir={}", dir.path().display()));
        command.args(flags).arg(class).args(arguments);
        Self::spawn(class, command, dir).await
    }

    /// Like [`start`](Self::start), for a program in any language that talks as `Peer` does.
    pub async fn start_program(name: &str, command: Command) -> Self {
        Self::spawn(name, command, ScratchDir::new().expect("a folder for the peer")).await
    }

    async fn spawn(class: &str, mut command: Command, dir: ScratchDir) -> Self {
        let log = File::create(dir.path().join("peer.log")).expect("a log for the peer");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
        let mut process = Process::spawn(command).expect("the peer starts");
        let (input, output) = process.take_pipes().expect("both pipes were asked for");

        // A thread, unlike a task, lets the peer move between runtimes. It ends with the process.
        let (sender, answers) = mpsc::channel(64);
        std::thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            // The JVM writes its own warnings to this pipe too.
            let mut answers =
                lines.filter(|line| line.starts_with("ok\t") || line.starts_with("err\t"));
            answers.try_for_each(|line| sender.blocking_send(line))
        });
        let mut peer = Self { class: class.into(), process, input, answers, dir };
        peer.answer().await;
        peer
    }

    /// Runs a command, given as its name and its arguments, and returns its answer.
    ///
    /// # Panics
    ///
    /// If the command throws, or the peer dies or stays silent. The message has the peer's log.
    pub async fn call(&mut self, command: &[&str]) -> String {
        self.send(command);
        self.answer().await
    }

    /// Like [`call`](Self::call), but an exception comes back as its class and message.
    pub async fn try_call(&mut self, command: &[&str]) -> Result<String, String> {
        self.send(command);
        self.try_answer().await
    }

    /// Starts a command that may block, such as taking a lock. [`answer`](Self::answer) ends it.
    pub fn send(&mut self, command: &[&str]) {
        let line = command.iter().map(|word| escape(word)).collect::<Vec<_>>().join("\t") + "\n";
        if let Err(error) = self.input.write_all(line.as_bytes()) {
            self.fail(&format!("takes no commands ({error})"));
        }
    }

    /// Waits for the answer to the oldest command that was sent. Cancelling this loses nothing.
    pub async fn answer(&mut self) -> String {
        self.try_answer().await.unwrap_or_else(|exception| self.fail(&format!("threw {exception}")))
    }

    /// Like [`answer`](Self::answer), but an exception comes back as its class and message.
    pub async fn try_answer(&mut self) -> Result<String, String> {
        let line = match tokio::time::timeout(LIMIT, self.answers.recv()).await {
            Ok(Some(line)) => line,
            Ok(None) => self.fail("has ended"),
            Err(_) => self.fail(&format!("gave no answer in {LIMIT:?}")),
        };
        let (verdict, text) = line.split_once('\t').expect("other lines are filtered out");
        if verdict == "ok" { Ok(unescape(text)) } else { Err(unescape(text)) }
    }

    /// The JVM, to pause or kill it.
    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    /// All that the peer has logged.
    pub fn log(&self) -> String {
        let log = fs::read(self.dir.path().join("peer.log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    fn fail(&self, problem: &str) -> ! {
        panic!("{}", curator_test::Error::process(format!("{} {problem}", self.class), self.log()))
    }
}

// `Peer.java` escapes and unescapes in the same way.
fn escape(word: &str) -> String {
    word.replace('%', "%25").replace('\t', "%09").replace('\n', "%0A").replace('\r', "%0D")
}

fn unescape(word: &str) -> String {
    word.replace("%0D", "\r").replace("%0A", "\n").replace("%09", "\t").replace("%25", "%")
}

/// Compiles the peers in `folder`, unless the cache has these very sources, and returns their class
/// path.
async fn compile(folder: &str, libraries: &[&str]) -> String {
    let jars = java::class_path(libraries).await.unwrap_or_else(|error| panic!("{error}"));
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("java");
    let files = fs::read_dir(top.join(folder)).expect("the folder exists");
    let base_classes = ["Peer.java", "BenchPeer.java"].map(|name| top.join(name));
    let files = files.map(|file| file.expect("a listing").path()).chain(base_classes);
    let sources: BTreeSet<PathBuf> =
        files.filter(|path| path.extension().is_some_and(|ending| ending == "java")).collect();
    let texts: Vec<_> = sources.iter().map(|path| fs::read(path).expect("a source")).collect();

    let entry = CacheEntry::lock("peers", (&jars, texts)).await.expect("a cache folder");
    let (classes, unfinished) = (entry.path().join("classes"), entry.path().join("unfinished"));
    if !classes.exists() {
        let mut javac = java::tool("javac");
        javac.args(["-J-XX:+UseSerialGC", "-J-XX:TieredStopAtLevel=1", "-J-XX:-UsePerfData"]);
        // The two lints that are off are about the libraries' jars, not about our sources.
        javac.args(["-Xlint:all,-path,-classfile", "-Werror", "-proc:none", "-encoding", "UTF-8"]);
        javac.args(["--release", "17", "-cp", &jars, "-d"]).arg(&unfinished).args(sources);
        let output = Process::run(javac, LIMIT).await.unwrap_or_else(|error| panic!("{error}"));
        assert!(output.status.success(), "javac failed:\n{}", output.text);
        fs::rename(unfinished, &classes).expect("the cache is writable");
    }
    format!("{jars}:{}", classes.display())
}
