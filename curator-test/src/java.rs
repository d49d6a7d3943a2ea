//! The JVM and the jars that the servers run on, for tests that start Java programs of their own.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `JAVA_HOME` | The JDK | The one on `PATH` |
//! | `CURATOR_TEST_ZOOKEEPER_VERSION` | ZooKeeper's version | 3.9.6 |
//! | `CURATOR_TEST_BOOKKEEPER_VERSION` | BookKeeper's version | 4.18.2 |
//! | `XDG_CACHE_HOME` | Holds the cache, `curator-test` | `~/.cache` |

use std::env;
use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::error::{Context, Error, Result};
use crate::process::Process;
use crate::wait::Backoff;

const MAVEN_GOAL: &str = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath";
const DOWNLOAD_LIMIT: Duration = Duration::from_secs(30 * 60);

/// What a ZooKeeper server needs but does not declare, and a logger that starts quickly.
const SUPPORT: [&str; 4] = [
    "io.dropwizard.metrics:metrics-core:4.1.12.1",
    "org.xerial.snappy:snappy-java:1.1.10.5",
    "org.slf4j:slf4j-api:2.0.17",
    "org.slf4j:slf4j-simple:2.0.17",
];
const OTHER_LOGGERS: [&str; 2] = ["ch.qos.logback", "org.apache.logging.log4j"];
/// What Pulsar's metadata driver needs only for stores other than ZooKeeper.
const PULSAR_UNUSED: [(&str, &str); 2] =
    [("org.apache.pulsar", "jetcd-core-shaded"), ("io.grpc", "*")];

const FLAGS: [&str; 14] = [
    // A test's JVM lives for seconds, so start-up is most of its cost.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Xms32m",
    "-Xmx256m",
    // A killed JVM would leave this file behind.
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dfile.encoding=UTF-8",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
    // BookKeeper's buffers and checksums reach into the JDK.
    "-Dio.netty.tryReflectionSetAccessible=true",
    "--add-opens=java.base/java.io=ALL-UNNAMED",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/java.util.zip=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED",
];

/// The version of the ZooKeeper servers that this crate starts.
pub fn zookeeper_version() -> String {
    setting("CURATOR_TEST_ZOOKEEPER_VERSION").unwrap_or_else(|| "3.9.6".into())
}

/// The version of the bookies that this crate starts.
pub fn bookkeeper_version() -> String {
    setting("CURATOR_TEST_BOOKKEEPER_VERSION").unwrap_or_else(|| "4.18.2".into())
}

fn setting(variable: &str) -> Option<String> {
    env::var(variable).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A program of the JDK, such as `java` or `javac`.
pub fn tool(name: impl AsRef<str>) -> Command {
    let name = name.as_ref();
    match setting("JAVA_HOME") {
        Some(home) => Command::new(Path::new(&home).join("bin").join(name)),
        None => Command::new(name),
    }
}

/// `java` on `class_path`, set for a quick start and a small heap. Later flags override these.
pub fn command(class_path: impl AsRef<str>) -> Command {
    let class_path = class_path.as_ref();
    let mut java = tool("java");
    java.args(FLAGS).env("CLASSPATH", class_path);
    java
}

/// The class path of a ZooKeeper server.
///
/// # Errors
///
/// If Maven is missing or cannot fetch the jars.
pub async fn zookeeper_class_path() -> Result<String> {
    zookeeper_class_path_of(&zookeeper_version()).await
}

pub(crate) async fn zookeeper_class_path_of(version: &str) -> Result<String> {
    resolve(&[&zookeeper_artifact(version)]).await
}

/// A class path with the servers, shells and clients of both BookKeeper and ZooKeeper, and the
/// `extra` artifacts, each written `group:artifact:version`.
///
/// # Errors
///
/// If Maven is missing or cannot fetch the jars.
pub async fn class_path(extra: &[&str]) -> Result<String> {
    class_path_of(&bookkeeper_version(), extra).await
}

pub(crate) async fn class_path_of(version: &str, extra: &[&str]) -> Result<String> {
    // Maven takes a library's version from the first artifact that names it. BookKeeper needs a
    // newer Netty than ZooKeeper, so it comes first.
    let bookkeeper = format!("org.apache.bookkeeper:bookkeeper-server:{version}");
    let zookeeper = zookeeper_artifact(&zookeeper_version());
    resolve(&[&[bookkeeper.as_str(), &zookeeper], extra].concat()).await
}

fn zookeeper_artifact(version: &str) -> String {
    format!("org.apache.zookeeper:zookeeper:{version}")
}

async fn resolve(artifacts: &[&str]) -> Result<String> {
    let pom = pom(artifacts)?;
    let entry = CacheEntry::lock("jars", &pom).await?;
    let cached = entry.path().join("classpath");
    if let Ok(class_path) = fs::read_to_string(&cached)
        && env::split_paths(&class_path).all(|jar| jar.is_file())
    {
        return Ok(class_path);
    }

    fs::write(entry.path().join("pom.xml"), pom).context("write a POM")?;
    let mut maven = Command::new("mvn");
    maven.current_dir(entry.path()).args(["--batch-mode", "--quiet", "--update-snapshots"]);
    maven.args([MAVEN_GOAL, "-DincludeScope=runtime", "-Dmdep.outputFile=classpath.new"]);
    let output = Process::run(maven, DOWNLOAD_LIMIT).await.map_err(|error| match error {
        Error::Io { action, source } => Error::Io {
            action: format!("{action} (test servers need Maven and a JDK, 17 or later)"),
            source,
        },
        other => other,
    })?;
    if !output.status.success() {
        let problem = format!("Maven could not fetch {}", artifacts.join(", "));
        return Err(Error::process(problem, &output.text));
    }
    fs::rename(entry.path().join("classpath.new"), &cached).context("keep the class path")?;
    fs::read_to_string(&cached).context("read the class path")
}

fn pom(artifacts: &[&str]) -> Result<String> {
    let exclude = |(group, name): (&str, &str)| {
        format!("<exclusion><groupId>{group}</groupId><artifactId>{name}</artifactId></exclusion>")
    };
    let mut dependencies = String::new();
    for artifact in artifacts.iter().chain(&SUPPORT) {
        let plain = artifact.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c));
        let (true, &[group, name, version]) = (plain, &artifact.split(':').collect::<Vec<_>>()[..])
        else {
            return Err(Error::Settings(format!("{artifact:?} is not group:artifact:version")));
        };
        let mut exclusions = OTHER_LOGGERS.map(|group| exclude((group, "*"))).concat();
        if group == "org.apache.pulsar" {
            exclusions.extend(PULSAR_UNUSED.map(exclude));
        }
        dependencies += &format!(
            "<dependency><groupId>{group}</groupId><artifactId>{name}</artifactId>\
             <version>{version}</version><exclusions>{exclusions}</exclusions></dependency>\n"
        );
    }
    Ok(format!(
        "<project><modelVersion>4.0.0</modelVersion><groupId>curator-test</groupId>\
         <artifactId>jars</artifactId><version>1</version><packaging>pom</packaging>\n\
         <dependencies>\n{dependencies}</dependencies></project>\n"
    ))
}

/// A folder in the user's cache, locked against every other thread and process while this lives.
#[derive(Debug)]
pub struct CacheEntry {
    path: PathBuf,
    _lock: File,
}

impl CacheEntry {
    /// Waits for the folder that belongs to `name` and `key`, making it if it is new.
    ///
    /// # Errors
    ///
    /// If the cache cannot be written.
    pub async fn lock(name: impl AsRef<str>, key: impl Hash) -> Result<Self> {
        let name = name.as_ref();
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let cache = setting("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .ok_or_else(|| Error::Settings("set HOME or XDG_CACHE_HOME for the cache".into()))?;
        let path = cache.join(format!("curator-test/{name}-{:016x}", hasher.finish()));
        let action = format!("lock {}", path.display());
        fs::create_dir_all(&path).context(&action)?;
        let lock = File::create(path.join("lock")).context(&action)?;
        let mut backoff = Backoff::default();
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock: lock }),
                Err(TryLockError::WouldBlock) => backoff.pause().await,
                Err(TryLockError::Error(error)) => return Err(error).context(action),
            }
        }
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_coordinates_are_refused() {
        for artifact in ["a:b", "a:b:c:d", "a:b:<1>"] {
            assert!(pom(&[artifact]).unwrap_err().to_string().contains(artifact));
        }
    }
}
