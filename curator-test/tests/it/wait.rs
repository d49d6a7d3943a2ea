//! Tests of `pending_until`, and an event to use with it where a frozen server shows none.

use std::future::{pending, ready};

use curator_test::{ZooKeeper, pending_until};
use tokio::sync::oneshot;

/// Opens and closes ten sessions on the shared server.
///
/// A frozen server gives no sign of having ignored a request. So a test lets a running server do
/// many times the same work. Unlike a fixed pause, that takes longer when the machine is busy.
pub(crate) async fn work_on_another_server() {
    for _ in 0..10 {
        ZooKeeper::shared().await.probe().await.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_future_that_still_waits_passes() {
    assert_eq!(pending_until("the event", pending::<()>(), ready(7)).await, 7);
}

#[tokio::test]
#[should_panic(expected = "should have waited until after this: the event")]
async fn a_future_that_the_event_itself_ends_fails() {
    let (sender, receiver) = oneshot::channel();
    pending_until("the event", receiver, async { sender.send(()).unwrap() }).await;
}
