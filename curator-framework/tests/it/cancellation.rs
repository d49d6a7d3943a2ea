//! Drops each builder's future at each step.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use crate::support::*;

on_both_drivers!(dropping_a_call_at_any_step_leaves_no_watch_and_no_protected_node);

/// How far a step's request has come when the call is dropped.
#[derive(Clone, Copy, Debug)]
enum Moment {
    Queued,
    Sent,
    Answered,
}

/// Polls `call` for so many steps and drops it. It says whether the call ended first.
async fn drop_at(mut call: BoxFuture<'_, Result<()>>, steps: usize, moment: Moment) -> bool {
    let mut taken = 0;
    let result = poll_fn(|cx| {
        if taken == steps {
            return Poll::Ready(None);
        }
        taken += 1;
        match call.poll_unpin(cx) {
            Poll::Pending if taken == steps && !matches!(moment, Moment::Answered) => {
                Poll::Ready(None)
            }
            polled => polled.map(Some),
        }
    })
    .await;
    match result {
        Some(Err(error)) => assert_eq!(error.kind(), ErrorKind::Unsupported),
        None if matches!(moment, Moment::Sent) => {
            tokio::task::yield_now().await;
            return false;
        }
        None => return false,
        Some(Ok(())) => {}
    }
    true
}

fn calls(zk: &Curator) -> Vec<(&'static str, BoxFuture<'static, Result<()>>)> {
    fn call<T: Send + 'static>(
        builder: impl IntoFuture<IntoFuture = Pending<T>>,
    ) -> BoxFuture<'static, Result<()>> {
        builder.into_future().map_ok(drop).boxed()
    }
    let protected = |mode| call(zk.create("/t/new/n-").mode(mode).with_parents().protected());
    let typed = zk.typed::<u8>("/t/old").unwrap();
    let set = zk.transaction().set("/t/old", "1");
    let once = set.clone();
    vec![
        ("protected, ephemeral", protected(CreateMode::EphemeralSequential)),
        ("protected, numbered", protected(CreateMode::PersistentSequential)),
        ("protected, persistent", protected(CreateMode::Persistent)),
        ("or_set", call(zk.create("/t/old").data("1").or_set())),
        ("ensure_path", call(zk.ensure_path("/t/new"))),
        ("set", call(zk.set("/t/old", "1"))),
        ("set_acl", call(zk.set_acl("/t/old", Acl::open()))),
        ("get_acl", call(zk.get_acl("/t/old"))),
        ("delete", call(zk.delete("/t").recursive())),
        ("guaranteed delete", call(zk.delete("/t/new").guaranteed().quiet())),
        (
            "reconfig",
            call(zk.reconfig(Reconfig::Members(Vec::new()))).or_else(async |_| Ok(())).boxed(),
        ),
        ("sync", call(zk.sync("/t"))),
        ("exists", call(zk.exists("/t/new").watched())),
        ("get", call(zk.get("/t/old").watched())),
        ("children", call(zk.children("/t").watched())),
        ("get_many", call(zk.get_many(["/t"]))),
        ("children_many", call(zk.children_many(["/t"]))),
        ("get_config", call(zk.get_config().watched())),
        ("watcher", call(zk.watcher("/t"))),
        ("recursive watcher", call(zk.watcher("/t").recursive())),
        ("remove_watches", call(zk.remove_watches("/t"))),
        ("commit", async { set.commit().await.map(drop) }.boxed()),
        ("commit_once", async { once.commit_once().await.map(drop) }.boxed()),
        ("update", async move { typed.update(|value| *value = 1).await.map(drop) }.boxed()),
    ]
}

async fn dropping_a_call_at_any_step_leaves_no_watch_and_no_protected_node(site: Site) {
    let zk = site.client().await;
    zk.create("/_receipts").await.unwrap();
    for index in 0..calls(&zk).len() {
        'steps: for steps in 1.. {
            for moment in [Moment::Queued, Moment::Sent, Moment::Answered] {
                zk.create("/t/old").data("1").with_parents().or_set().await.unwrap();
                let (name, call) = calls(&zk).swap_remove(index);
                let has_ended = drop_at(call, steps, moment).await;
                let case =
                    format!("{name}, dropped at step {steps} when {moment:?}, leaves nothing");
                // Two round trips let the request be answered, and then its watch be removed.
                for _ in 0..2 {
                    zk.sync("/").await.unwrap();
                }
                if site.is_wire {
                    assert_no_watch(&site, &zk, &case).await;
                }
                let is_empty = async |at| {
                    zk.exists(at).await.unwrap().is_none_or(|stat| stat.num_children == 0)
                };
                eventually(&case, async || has_ended || is_empty("/t/new").await).await;
                zk.delete("/t/new").recursive().quiet().await.unwrap();
                if has_ended {
                    break 'steps;
                }
            }
        }
    }
    zk.close().await;
    assert!(names(&site.rival().await, "/_receipts").await.is_empty(), "a slot is left");
}

async fn assert_no_watch(site: &Site, zk: &Curator, case: &str) {
    let session = zk.session();
    for check in ["/t", "/t/old", "/t/new"].map(|at| session.check_watches(&path(at))) {
        assert_eq!(check.await.map_err(|error| error.kind()), Err(ErrorKind::NoWatch), "{case}");
    }
    // Other tests watch the configuration too, and a server of 3.8 answers for all sessions.
    if session.without_chroot().check_watches(&path("/zookeeper/config")).await.is_ok() {
        let (watches, own) = (site.server.server(0).watches().await, session.id().unwrap().0);
        assert!(watches.iter().all(|(owner, _)| *owner != own), "{case}");
    }
}

/// The default driver, except that whoever next queues a request waits until it is answered.
#[derive(Clone, Debug, Default)]
struct Instant {
    task: Arc<Mutex<Option<Waker>>>,
    armed: Arc<Mutex<Option<(std::thread::ThreadId, Session)>>>,
}

impl Wake for Instant {
    fn wake(self: Arc<Self>) {
        let task = self.task.lock().unwrap().clone();
        task.unwrap().wake();
        let caller = std::thread::current().id();
        let armed = self.armed.lock().unwrap().take_if(|(thread, _)| *thread == caller);
        if let Some((_, session)) = armed {
            futures::executor::block_on(session.barrier()).unwrap();
        }
    }
}

#[async_trait]
impl driver::Driver for Instant {
    async fn run(&self, link: &driver::Link) {
        let (wire, waker) = (driver::WireDriver::default(), Arc::new(self.clone()).into());
        let mut run = wire.run(link);
        poll_fn(|cx| {
            *self.task.lock().unwrap() = Some(cx.waker().clone());
            run.poll_unpin(&mut Context::from_waker(&waker))
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_protected_node_is_deleted_even_if_its_reply_came_before_send_returned() {
    let (site, driver) = (Site::new().await, Instant::default());
    let zk = site.connect(site.builder().driver(driver.clone())).await;
    // A driver that is busy has no waker to be woken by, so this may take a few attempts.
    let is_answered_at_once = async || {
        *driver.armed.lock().unwrap() = Some((std::thread::current().id(), zk.session()));
        let _dropped = zk.create("/a").protected().send();
        driver.armed.lock().unwrap().take().is_none()
    };
    eventually("a create is answered at once", is_answered_at_once).await;
    eventually("the node is deleted", async || names(&zk, "/").await.is_empty()).await;
}

#[tokio::test]
async fn a_deferred_action_runs_even_if_another_panics_or_the_client_closes() {
    let server = curator_test::ZooKeeper::shared().await;
    let zk = curator_framework::Curator::builder(server.connect_string()).connect().await.unwrap();
    let defer = || {
        let (run, has_run) = tokio::sync::oneshot::channel();
        zk.defer(move || _ = run.send(()));
        has_run
    };
    zk.defer(|| panic!("this action fails"));
    curator_test::within("the action runs", defer()).await.unwrap();
    let mut before_closing = defer();
    zk.close().await;
    assert_eq!((before_closing.try_recv(), defer().try_recv()), (Ok(()), Ok(())));
}
