//! The stream of everything that a client does and sees.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::Stream;
use futures::stream::{Map, Select, StreamExt, select};

use crate::{Curator, ErrorKind, Lagged, Listener, Outcome, WatchEvent, ZPath};

/// Something that happened within a view's namespace, whichever view of the client caused it.
#[doc(alias = "CuratorEvent")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A call ended. A call that was dropped before its end is not reported.
    Operation {
        /// Its name, such as `create`.
        operation: &'static str,
        /// The path that it was given; `/` if it has none or several.
        path: ZPath,
        /// How it failed, if it did.
        failure: Option<(ErrorKind, Outcome)>,
    },
    /// A watch fired.
    Watch(WatchEvent),
}

type FromWatch = fn(Result<WatchEvent, Lagged>) -> Result<Event, Lagged>;

/// A stream of [`Event`]s. Operations come in order, and so do watch events, but the two kinds may
/// be interleaved in any way.
#[derive(Debug)]
#[must_use = "a listener does nothing unless it is polled"]
pub struct Events(Select<Listener<Event>, Map<Listener<WatchEvent>, FromWatch>>);

impl Stream for Events {
    type Item = Result<Event, Lagged>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl Curator {
    /// Every call that ends and every watch that fires from now on, until the client closes.
    #[doc(alias = "CuratorListener")]
    pub fn events(&self) -> Events {
        let namespace = self.namespace().clone();
        let operations = self.shared().operations.subscribe(None, move |event| {
            let &Event::Operation { operation, ref path, failure } = event else { return None };
            Some(Event::Operation { operation, path: path.relative_to(&namespace)?, failure })
        });
        let from_watch: FromWatch = |event| event.map(Event::Watch);
        Events(select(operations, self.client().watch_events().map(from_watch)))
    }
}
