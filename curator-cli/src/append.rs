//! Appends the lines of stdin to a ledger, a log or a DistributedLog stream.

use std::io::{self, BufRead, BufReader, Read, Stdin};
use std::pin::pin;

use futures::stream::{self, Stream, StreamExt};

use crate::context::Context;
use crate::failure::{Exit, Failure, Result, fail_on_closed_pipe};

/// How many appends may be under way. The writers also limit their bytes.
const APPENDS_AT_ONCE: usize = 8192;

/// The writer of a ledger or of a log.
pub(crate) trait Appender {
    type Receipt;

    fn max_size(&self) -> usize;

    async fn ready(&self) -> ledger_client::Result<()>;

    /// Queues `line` as soon as this is called, so lines are written in the order of the calls.
    fn append(&self, line: Vec<u8>) -> impl Future<Output = ledger_client::Result<Self::Receipt>>;

    /// Resolves if the writer stops with no append failing, as when another writer takes over its
    /// log.
    async fn stopped(&self);

    async fn close(&self) -> ledger_client::Result<()>;
}

/// Appends each line of stdin, and calls `durable` for each line, in order, once it is durable. It
/// always closes the writer. It succeeds only if all the input is durable.
pub(crate) async fn append_lines<W: Appender>(
    context: &Context,
    writer: &W,
    mut durable: impl FnMut(W::Receipt) -> Result,
) -> Result {
    let mut interrupted = context.signals.claim_next()?;
    let mut signal = None;
    let appended = async {
        let stop = async {
            tokio::select! {
                received = &mut interrupted => signal = received.ok(),
                () = writer.stopped() => {}
            }
        };
        let sent = lines(writer.max_size()).take_until(stop).then(|line| async {
            writer.ready().await?;
            line.map(|line| writer.append(line))
        });
        let receipts = sent.map(|sent| async { Ok::<_, Failure>(sent?.await?) });
        let mut receipts = pin!(receipts.buffered(APPENDS_AT_ONCE));
        while let Some(receipt) = receipts.next().await {
            durable(receipt?).map_err(fail_on_closed_pipe)?;
        }
        Ok(())
    }
    .await;
    // The signal stays claimed while the writer closes. Ctrl-C also ends the program that feeds our
    // stdin, so the input may end just before the signal arrives.
    let closed = writer.close().await;
    appended.and(closed.map_err(Failure::from))?;
    signal.or(interrupted.try_recv().ok()).map_or(Ok(()), |signal| Err(Failure::signalled(signal)))
}

/// The lines of stdin. Only the final `\n` is removed, so a `\r` stays. The stream ends after an
/// error.
fn lines(limit: usize) -> impl Stream<Item = Result<Vec<u8>>> {
    let reader = Lines { stdin: BufReader::with_capacity(64 << 10, io::stdin()), limit, count: 0 };
    stream::unfold(Some(reader), |reader| async {
        let reader = reader?;
        let batch = tokio::task::spawn_blocking(|| reader.batch()).await;
        Some(batch.unwrap_or_else(|error| (vec![Err(Failure::new(Exit::Failed, error))], None)))
    })
    .flat_map(stream::iter)
}

struct Lines {
    stdin: BufReader<Stdin>,
    limit: usize,
    count: u64,
}

impl Lines {
    /// Waits for one line, and also takes every further line that is already buffered. Returns the
    /// reader too, unless the input has ended or failed.
    fn batch(mut self) -> (Vec<Result<Vec<u8>>>, Option<Self>) {
        let mut batch = Vec::new();
        while let Some(line) = self.line().transpose() {
            batch.push(line);
            if batch.last().is_some_and(Result::is_err) {
                break;
            }
            if !self.stdin.buffer().contains(&b'\n') {
                return (batch, Some(self));
            }
        }
        (batch, None)
    }

    fn line(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let read = (&mut self.stdin).take(self.limit as u64 + 1).read_until(b'\n', &mut line);
        if read.map_err(|error| Failure::from(error).about("cannot read stdin"))? == 0 {
            return Ok(None);
        }
        self.count += 1;
        line.pop_if(|last| *last == b'\n');
        if line.len() > self.limit {
            let Self { count, limit, .. } = self;
            let message = format!(
                "line {count} is over the limit of {limit} bytes; only the lines before it were \
                 written. Bookies with larger frames need --max-frame-size"
            );
            return Err(Failure::new(Exit::Failed, message));
        }
        Ok(Some(line))
    }
}
