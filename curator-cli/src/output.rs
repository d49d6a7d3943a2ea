//! Prints results on stdout, and notes and progress on stderr.
//!
//! Results have three forms: exact bytes for a pipe or a file, escaped text for a terminal, and one
//! object on each line with `--json`.

use std::fmt::Display;
use std::future::poll_fn;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::pin::pin;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::retry_on_intr;
use serde_json::{Value, json};

use crate::escape;
use crate::failure::{Exit, Failure, Result, print_to_stderr};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Exact,
    Terminal,
    Json,
}

/// Where a command prints. Printing to a closed pipe fails with a silent [`Exit::Success`].
pub(crate) struct Output {
    form: Form,
    is_terminal: bool,
    stdout: Mutex<Result<BufWriter<Stdout>>>,
    bar: Mutex<WeakProgressBar>,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        let is_terminal = io::stdout().is_terminal();
        let form = match (json, is_terminal) {
            (true, _) => Form::Json,
            (false, true) => Form::Terminal,
            (false, false) => Form::Exact,
        };
        let stdout = Mutex::new(Ok(BufWriter::with_capacity(64 << 10, io::stdout())));
        Self { form, is_terminal, stdout, bar: Mutex::default() }
    }

    /// Whether bytes are printed as they are: not as JSON, and not for a terminal.
    pub(crate) fn is_exact(&self) -> bool {
        self.form == Form::Exact
    }

    /// Prints one result: the line `text`, or the object `json`.
    pub(crate) fn print(&self, text: impl Display, json: Value) -> Result {
        self.line(text.to_string().as_bytes(), || json)
    }

    /// As [`print`](Self::print), for a line of any bytes.
    pub(crate) fn line(&self, bytes: &[u8], json: impl FnOnce() -> Value) -> Result {
        match self.form {
            Form::Exact => self.write(&[bytes, b"\n"]),
            Form::Terminal => self.write(&[escape::line(bytes).as_bytes(), b"\n"]),
            Form::Json => self.write(&[escape::json(&json()).as_bytes(), b"\n"]),
        }
    }

    /// Prints `bytes` with nothing added, except a missing last line break on a terminal.
    pub(crate) fn document(&self, bytes: &[u8], json: impl FnOnce() -> Value) -> Result {
        match self.form {
            Form::Exact => self.write(&[bytes]),
            Form::Terminal if bytes.is_empty() => Ok(()),
            Form::Terminal => {
                let text = escape::text(bytes.strip_suffix(b"\n").unwrap_or(bytes));
                self.write(&[text.as_bytes(), b"\n"])
            }
            Form::Json => self.line(bytes, json),
        }
    }

    /// Prints a `name: value` line for each field, or one object with them all.
    pub(crate) fn fields<'a>(&self, fields: impl IntoIterator<Item = (&'a str, Value)>) -> Result {
        if self.form == Form::Json {
            return self.line(b"", || fields.into_iter().collect());
        }
        let mut fields = fields.into_iter();
        fields.try_for_each(|(name, value)| {
            self.print(format_args!("{name}: {}", plain(&value)), Value::Null)
        })
    }

    /// Prints the `columns` of the object `json` with tabs between, or the whole object.
    pub(crate) fn row(&self, columns: &[&str], json: Value) -> Result {
        let cells: Vec<_> = columns.iter().map(|name| plain(&json[name])).collect();
        self.print(cells.join("\t"), json)
    }

    /// Prints `line` unchanged in every form. The caller must have escaped it.
    pub(crate) fn verbatim(&self, line: &str) -> Result {
        self.write(&[line.as_bytes(), b"\n"])
    }

    /// Prints the result of a command that has nothing to say without `--json`.
    pub(crate) fn json_only(&self, json: Value) -> Result {
        if self.form == Form::Json { self.line(b"", || json) } else { Ok(()) }
    }

    /// Prints a message on stderr.
    pub(crate) fn note(&self, message: impl Display) {
        self.without_bar(|| print_to_stderr(message));
    }

    /// Shows a progress bar if stderr is a terminal, and clears it when the result is dropped.
    /// Without a total it shows only a count. `what` names the things counted, such as "nodes
    /// deleted".
    pub(crate) fn progress(&self, what: &'static str, total: Option<u64>) -> ProgressBar {
        let (bar, template) = match total {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {human_pos}/{human_len} {prefix}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {human_pos} {prefix} in {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are well-formed");
        let bar = bar.with_style(style).with_prefix(what).with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
            *self.bar.lock() = bar.downgrade();
        }
        bar
    }

    /// Shows a count of the results printed so far, but only if stdout is a file. On a terminal or
    /// in a pager, the count would get mixed up with the results.
    pub(crate) fn tally(&self, what: &'static str) -> ProgressBar {
        let kind = fstat(io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        if kind == Ok(FileType::RegularFile) {
            self.progress(what, None)
        } else {
            ProgressBar::hidden()
        }
    }

    pub(crate) fn clear_progress(&self) {
        self.bar.lock().upgrade().inspect(|bar| bar.finish_and_clear());
    }

    /// Runs `command`, and flushes stdout whenever the command waits. So every line appears
    /// promptly, and many lines in a row still share one system call.
    pub(crate) async fn flushing(&self, command: impl Future<Output = Result>) -> Result {
        let mut command = pin!(command);
        poll_fn(|cx| {
            let (poll, flushed) = (command.as_mut().poll(cx), self.flush());
            poll.map(|result| result.and(flushed))
        })
        .await
    }

    /// Runs `printing`, and stops it when the reader of stdout closes the pipe. Otherwise we would
    /// notice that only at the next write, which may never come.
    pub(crate) async fn until_stdout_closes(
        &self,
        printing: impl Future<Output = Result>,
    ) -> Result {
        let hung_up = tokio::task::spawn_blocking(|| {
            let stdout = io::stdout();
            let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
            let polled = retry_on_intr(|| poll(&mut watched, None));
            polled.is_ok() && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
        });
        tokio::select! {
            result = printing => result,
            Ok(true) = hung_up => Ok(()),
        }
    }

    pub(crate) fn flush(&self) -> Result {
        self.attempt(Write::flush)
    }

    fn write(&self, parts: &[&[u8]]) -> Result {
        let write =
            || self.attempt(|stdout| parts.iter().try_for_each(|part| stdout.write_all(part)));
        if self.is_terminal { self.without_bar(|| write().and(self.flush())) } else { write() }
    }

    /// Runs `act` on stdout. After one failure every later call fails too, so the command learns of
    /// a failure that happened in a flush.
    fn attempt(&self, act: impl FnOnce(&mut BufWriter<Stdout>) -> io::Result<()>) -> Result {
        let mut stdout = self.stdout.lock();
        let result = act(stdout.as_mut().map_err(|failure| failure.clone())?).map_err(unwritable);
        result.inspect_err(|failure| *stdout = Err(failure.clone()))
    }

    fn without_bar<T>(&self, act: impl FnOnce() -> T) -> T {
        let bar = self.bar.lock().upgrade();
        match bar {
            Some(bar) => bar.suspend(act),
            None => act(),
        }
    }
}

/// Formats a value for a line of text: strings without quotes, and null as `-`.
pub(crate) fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => escape::line(text.as_bytes()),
        other => other.to_string(),
    }
}

fn unwritable(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::silent(Exit::Success),
        _ => Failure::from(error).about("cannot write to stdout"),
    }
}

/// Bytes in JSON: a string if they are UTF-8, and otherwise `{"base64": "…"}`.
pub(crate) fn bytes_json(bytes: &[u8]) -> Value {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => json!({ "base64": BASE64_STANDARD.encode(bytes) }),
    }
}

/// A time in RFC 3339, or null if it lies outside the years 1970 to 9999.
pub(crate) fn time_json(time: SystemTime) -> Value {
    let years = UNIX_EPOCH..UNIX_EPOCH + Duration::from_secs(253_402_300_800);
    years.contains(&time).then(|| humantime::format_rfc3339_millis(time).to_string()).into()
}
