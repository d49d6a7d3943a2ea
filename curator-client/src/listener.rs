//! Bounded queues of events that never make the sender wait.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use futures::Stream;
use parking_lot::Mutex;

/// A stream of events in the order in which they happened. It ends when their source does.
///
/// If a listener falls too far behind, its oldest events are dropped, and it gets one [`Lagged`] in
/// their place. A slow listener never delays the client or other listeners.
#[must_use = "a listener does nothing unless it is polled"]
pub struct Listener<T>(Arc<Mutex<Queue<T>>>);

/// A [`Listener`] was too slow and has lost events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the listener lagged and missed {missed} events")]
pub struct Lagged {
    /// How many events were lost.
    pub missed: u64,
}

struct Queue<T> {
    /// Each event with its weight, which is its share of `capacity`: 1, or its size in bytes.
    events: VecDeque<(T, usize)>,
    weight: usize,
    capacity: usize,
    missed: u64,
    waker: Option<Waker>,
    /// Whether the sender or the listener has closed the queue.
    closed: bool,
}

/// The sending end of one [`Listener`].
pub(crate) struct Sender<T>(Arc<Mutex<Queue<T>>>);

/// A queue for events whose weights add up to `capacity` at most.
pub(crate) fn channel<T>(capacity: usize) -> (Sender<T>, Listener<T>) {
    let events = VecDeque::new();
    let queue = Queue { events, weight: 0, capacity, missed: 0, waker: None, closed: false };
    let queue = Arc::new(Mutex::new(queue));
    (Sender(queue.clone()), Listener(queue))
}

impl<T> Sender<T> {
    pub(crate) fn send(&self, event: T, weight: usize) {
        self.change(|queue| {
            queue.weight += weight;
            while queue.weight > queue.capacity
                && let Some((_, oldest)) = queue.events.pop_front()
            {
                queue.weight -= oldest;
                queue.missed += 1;
            }
            queue.events.push_back((event, weight));
        });
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    fn change(&self, change: impl FnOnce(&mut Queue<T>)) {
        let mut queue = self.0.lock();
        if !queue.closed {
            change(&mut queue);
        }
        let waker = queue.waker.take();
        drop(queue);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.change(|queue| queue.closed = true);
    }
}

impl<T> Listener<T> {
    /// Stops further events. Returns `true` if the queue was still open.
    pub(crate) fn close(&mut self) -> bool {
        !std::mem::replace(&mut self.0.lock().closed, true)
    }
}

impl<T> Stream for Listener<T> {
    type Item = Result<T, Lagged>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut queue = self.0.lock();
        if queue.missed > 0 {
            return Poll::Ready(Some(Err(Lagged { missed: std::mem::take(&mut queue.missed) })));
        }
        if let Some((event, weight)) = queue.events.pop_front() {
            queue.weight -= weight;
            return Poll::Ready(Some(Ok(event)));
        }
        if queue.closed {
            return Poll::Ready(None);
        }
        queue.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl<T> Drop for Listener<T> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<T> fmt::Debug for Listener<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}

/// Hands events to any number of [`Listener`]s. They end when it is closed or dropped.
pub struct Feed<T> {
    capacity: usize,
    /// `None` once closed.
    subscribers: Mutex<Option<Vec<Subscriber<T>>>>,
    has_subscribers: AtomicBool,
}

/// Delivers an event to one listener, and returns whether that listener still exists. With `None`
/// it only checks that.
type Subscriber<T> = Box<dyn Fn(Option<&T>) -> bool + Send>;

impl<T> Feed<T> {
    /// A feed whose listeners may each be `capacity` events behind.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, subscribers: Mutex::new(Some(Vec::new())), has_subscribers: false.into() }
    }

    /// Adds a listener. It gets `first`, if given. Then `select` is called with each published
    /// event, and the listener gets every `Some` that it returns.
    ///
    /// `select` runs on the publisher's task, so it must be quick and must not use the feed.
    pub fn subscribe<U: Send + 'static>(
        &self,
        first: Option<U>,
        select: impl Fn(&T) -> Option<U> + Send + 'static,
    ) -> Listener<U> {
        let (sender, listener) = channel(self.capacity);
        if let Some(subscribers) = self.subscribers.lock().as_mut() {
            first.into_iter().for_each(|event| sender.send(event, 1));
            if subscribers.len() == subscribers.capacity() {
                subscribers.retain(|deliver| deliver(None));
            }
            subscribers.push(Box::new(move |event| {
                event.and_then(&select).into_iter().for_each(|event| sender.send(event, 1));
                !sender.is_closed()
            }));
            self.has_subscribers.store(true, Ordering::Release);
        }
        listener
    }

    /// Gives an event to every listener. If there are no listeners, `event` is not called.
    pub fn publish(&self, event: impl FnOnce() -> T) {
        if self.has_subscribers.load(Ordering::Acquire)
            && let Some(subscribers) = self.subscribers.lock().as_mut()
        {
            let event = event();
            subscribers.retain(|deliver| deliver(Some(&event)));
            self.has_subscribers.store(!subscribers.is_empty(), Ordering::Release);
        }
    }

    /// Ends every listener, once it has read what it was given.
    pub fn close(&self) {
        self.subscribers.lock().take();
    }
}

impl<T> Default for Feed<T> {
    /// A feed whose listeners may each be 1,024 events behind, as those of a client may.
    fn default() -> Self {
        Self::new(1024)
    }
}

impl<T> fmt::Debug for Feed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
