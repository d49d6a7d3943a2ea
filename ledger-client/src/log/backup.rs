//! Copying a log to a file, and making a log from one.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;

use super::engine::Reach;
use super::format::{Frame, Frames, Head};
use super::index::Index;
use super::open::Wanted;
use super::{Log, OpenLogWriter, Position, Records};
use crate::error::log::LogError;
use crate::{Error, Result};

/// About how much of a file is handed out, or read, at a time.
const CHUNK_BYTES: usize = 64 << 10;

impl Log {
    /// The log as a file, piece by piece, for [`import`](OpenLogWriter::import). The writer is not
    /// disturbed.
    ///
    /// The file has the position, time and bytes of each record that [`read(..)`](Self::read) gives.
    /// Cursors and producers are not in it.
    ///
    /// # Errors
    ///
    /// Those of `read`. The file then lacks its end marker, so an import refuses it.
    #[doc(alias = "backup")]
    pub fn export(&self) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        let log = self.clone();
        let start = async move {
            let index = Index::open(&log).await?;
            let first = index.head.start.position;
            let records = Records::of(index, Position(first).., Reach::Acknowledged);
            let frames = stream::iter([Ok(Frame::Start(first))])
                .chain(records.map_ok(|record| Frame::Record(record.time, record.payload)))
                .chain(stream::iter([Ok(Frame::End)]));
            let chunks =
                stream::try_unfold((frames, Frames::default()), |(mut frames, mut file)| async {
                    let mut chunk = BytesMut::new();
                    while chunk.len() < CHUNK_BYTES
                        && let Some(frame) = frames.try_next().await?
                    {
                        file.encode(&frame, &mut chunk);
                    }
                    Ok((!chunk.is_empty()).then(|| (chunk.freeze(), (frames, file))))
                });
            Ok::<_, Error>(chunks)
        };
        stream::once(start).try_flatten().boxed()
    }
}

impl OpenLogWriter {
    /// Makes a new log from what [`Log::export`] gave, in pieces of any size, and returns the
    /// positions of its records. They keep their positions, times and bytes. The ledgers are written
    /// with this writer's settings.
    ///
    /// The log can be used only once the whole file has been checked and written. It has its own
    /// identity, so it rejects bookmarks of the original log.
    ///
    /// # Errors
    ///
    /// [`LogError::Exists`], or [`LogError::BadExport`] if the file is cut short, is damaged or cannot
    /// be read. After an error, what was written is deleted again if the servers can be reached.
    ///
    /// # Cancel safety
    ///
    /// A dropped import leaves an unfinished log. [`delete`](Log::delete) and another import both
    /// remove it, and every other call fails with [`LogError::Importing`].
    #[doc(alias = "restore")]
    pub async fn import<E: Display>(
        self,
        file: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Range<Position>> {
        let file = StreamReader::new(file.map_err(|error| io::Error::other(error.to_string())));
        let frames = FramedRead::with_capacity(file, Frames::default(), CHUNK_BYTES);
        let mut frames = pin!(
            frames.map_err(|error| Error::Log(LogError::BadExport { reason: error.to_string() }))
        );
        let Some(Frame::Start(first)) = frames.try_next().await? else {
            unreachable!("the decoder gives the start of a file first, or an error");
        };
        let (writer, mut index, claim) = self.open(Wanted::Import(first)).await?;
        let copy = async {
            while let Some(frame) = frames.try_next().await? {
                if let Frame::Record(time, payload) = frame {
                    writer.ready().await?;
                    drop(writer.append_dated(time, payload));
                }
            }
            writer.close().await
        };
        if let Err(error) = copy.await {
            if let Err(error) = index.abandon_import().await {
                tracing::warn!(path = %writer.log().path(), %error, "cannot delete a failed import");
            }
            return Err(error.reason().clone());
        }
        while index.head.importing {
            index.check(&claim)?;
            index.propose(Head { importing: false, ..index.head.clone() }).await?;
        }
        Ok(Position(first)..writer.end())
    }
}
