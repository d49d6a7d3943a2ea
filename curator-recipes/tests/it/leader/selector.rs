//! The leader selector.

use std::future::pending;
use std::ops::ControlFlow;

use curator_recipes::leader::LeaderSelector;
use curator_recipes::{Curator, ErrorKind};
use curator_test::{Match, Op, within};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::locks::*;
use crate::support::Site;

fn selector(zk: &Curator, id: &str) -> LeaderSelector {
    LeaderSelector::new(zk, PATH).unwrap().id(id)
}

#[tokio::test]
async fn selectors_take_turns_until_they_break() {
    let site = Site::new().await;
    let zk = site.client().await;
    let terms = Mutex::new(Vec::new());
    let serve = async |id: &'static str| {
        let selector = selector(&zk, id);
        let lead = async |term| {
            terms.lock().push((id, term));
            assert_eq!(selector.leader().await.unwrap().unwrap().id(), id);
            if terms.lock().len() > 4 {
                return ControlFlow::Break(id);
            }
            until_queued(&zk, PATH, 2).await;
            ControlFlow::Continue(())
        };
        selector.run(lead).await.unwrap()
    };
    assert_eq!(
        within("both end", async { tokio::join!(serve("a"), serve("b")) }).await,
        ("a", "b")
    );
    let terms = terms.into_inner();
    assert_eq!(terms.len(), 6);
    for pair in terms.windows(2) {
        assert!(pair[0].0 != pair[1].0 && pair[0].1.fencing_token() < pair[1].1.fencing_token());
    }
    // A term ends with its future, even though a reference to it was kept.
    assert!(terms.iter().all(|(_, term)| !term.is_held()));
    assert_clean(&site).await;
}

#[tokio::test]
async fn a_lost_term_drops_its_future_and_is_followed_by_another() {
    let site = Site::new().await;
    let zk = site.client().await;
    let (started, mut terms) = mpsc::unbounded_channel();
    let selector = selector(&zk, "a");
    let _serving = tokio::spawn(async move {
        let lead = async |term| {
            let (_working, work) = tokio::sync::oneshot::channel::<()>();
            started.send((term, work)).unwrap();
            pending::<ControlFlow<()>>().await
        };
        selector.run(lead).await
    });
    for fault in 0..3 {
        let (term, work) = within("a term starts", terms.recv()).await.unwrap();
        match fault {
            0 => zk.delete(node_of(&term)).await.unwrap(),
            1 => site.expire(&zk).await,
            _ => term.release().await.unwrap(),
        }
        within("the work is dropped", work).await.unwrap_err();
    }
    assert!(within("a term starts", terms.recv()).await.unwrap().0.is_held());
}

/// CURATOR-518
#[tokio::test]
async fn a_selector_that_is_interrupted_releases_its_node_and_can_queue_again() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    zk.ensure_path(PATH).await.unwrap();
    let selector = selector(&zk, "a");

    let about_to_lead = proxy.on(Match::reply(Op::GetChildren)).hold();
    tokio::select! {
        _ = about_to_lead.fired() => about_to_lead.release(),
        _ = selector.run_once(async |_| ()) => panic!("it led without a listing"),
    }
    assert_clean(&site).await;

    let (started, leading) = tokio::sync::oneshot::channel();
    let lead = async |term| {
        started.send(term).unwrap();
        pending::<()>().await;
    };
    let kept = tokio::select! {
        term = leading => term.unwrap(),
        _ = selector.run_once(lead) => panic!("the term ended"),
    };
    assert!(!kept.is_held());
    assert_clean(&site).await;

    let panicking = selector.clone();
    let task =
        tokio::spawn(async move { panicking.run_once(async |_| panic!("on purpose")).await });
    assert!(task.await.unwrap_err().is_panic());
    assert_clean(&site).await;

    let lost = selector.run_once(async |term| {
        zk.delete(node_of(&term)).await.unwrap();
        pending::<()>().await;
    });
    assert_eq!(lost.await.unwrap_err().kind(), ErrorKind::GuardLost);
    assert_eq!(
        selector.run_once(async |_| selector.participants().await.unwrap().len()).await.unwrap(),
        1
    );
}
