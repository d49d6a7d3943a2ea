//! What all tests share.

use std::fmt::Debug;

use curator_client::protocol::{Ticket, Welcome};
pub(crate) use curator_framework::*;
pub(crate) use curator_test::{
    Match, Op as Frame, PATIENCE, Proxy, Rule, ZooKeeper, eventually, within,
};
pub(crate) use futures::StreamExt;

/// Makes a test on each driver of every `async fn(Site)` that is named.
macro_rules! on_both_drivers {
    ($($test:ident),* $(,)?) => {
        mod wire {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Site::new().await).await;
            })*
        }

        #[cfg(feature = "zookeeper-async")]
        mod zookeeper_async {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Site::on_zookeeper_async().await).await;
            })*
        }
    };
}

/// One test's own namespace on the shared server, and a fault proxy before it.
pub(crate) struct Site {
    pub(crate) server: &'static ZooKeeper,
    pub(crate) namespace: String,
    pub(crate) proxy: Proxy,
    /// Whether clients run on the default driver.
    pub(crate) is_wire: bool,
}

impl Site {
    pub(crate) async fn new() -> Self {
        let server = ZooKeeper::shared().await;
        Self { server, namespace: server.unique_path(), proxy: server.proxy(), is_wire: true }
    }

    #[cfg(feature = "zookeeper-async")]
    pub(crate) async fn on_zookeeper_async() -> Self {
        Self { is_wire: false, ..Self::new().await }
    }

    /// Gives `builder` this site's driver.
    pub(crate) fn driven(&self, builder: CuratorBuilder) -> CuratorBuilder {
        #[cfg(feature = "zookeeper-async")]
        if !self.is_wire {
            return builder
                .driver(driver::ZooKeeperAsyncDriver::default())
                .connection_timeout(PATIENCE);
        }
        builder.connection_timeout(PATIENCE)
    }

    /// The settings of a client behind the proxy.
    pub(crate) fn builder(&self) -> CuratorBuilder {
        self.driven(Curator::builder(self.proxy.connect_string()).namespace(&self.namespace))
    }

    /// A client behind the proxy, whose namespace exists and stays.
    pub(crate) async fn client(&self) -> Curator {
        self.connect(self.builder()).await
    }

    pub(crate) async fn connect(&self, builder: CuratorBuilder) -> Curator {
        let zk = builder.connect().await.unwrap();
        zk.with_namespace("").unwrap().ensure_path(&self.namespace).acl(Acl::open()).await.unwrap();
        zk
    }

    /// Another client, on the default driver and out of the faults' way, that passes every ACL.
    pub(crate) async fn rival(&self) -> Curator {
        let builder = Curator::builder(self.server.connect_string()).namespace(&self.namespace);
        let builder =
            builder.connection_timeout(PATIENCE).auth(Auth::new("digest", ZooKeeper::SUPER_USER));
        builder.connect().await.unwrap()
    }

    /// Picks the requests of this kind within the namespace.
    pub(crate) fn requests(&self, frame: Frame) -> Match {
        Match::request(frame).path_contains(&self.namespace)
    }

    /// Picks the writes within the namespace that name `text`, including exactly-once writes, which
    /// begin with a set of their slot.
    pub(crate) fn writes_of(&self, text: &str) -> Match {
        let text = format!("{}{text}", self.namespace).into_bytes();
        Match::requests().when(move |frame| {
            matches!(frame.op, Frame::Create | Frame::SetData | Frame::Delete | Frame::Multi)
                && frame.body.windows(text.len()).any(|part| part == text)
        })
    }

    /// Lets the next such request be applied, and cuts the connection in place of its reply.
    pub(crate) fn lose_reply(&self, frame: Frame) -> Rule {
        self.proxy.on(self.requests(frame)).lose_reply()
    }

    /// Cuts the connection in place of the next such request.
    pub(crate) fn lose_request(&self, frame: Frame) -> Rule {
        self.proxy.on(self.requests(frame)).cut()
    }

    /// Runs `call`, and keeps its client away from the server from when `fault` cuts it off until
    /// `meanwhile` has run.
    pub(crate) async fn with_outage<T>(
        &self,
        fault: Rule,
        call: impl IntoFuture<Output = T>,
        meanwhile: impl Future<Output = ()>,
    ) -> T {
        self.proxy.refuse();
        let outage = async {
            fault.fired().await;
            meanwhile.await;
            self.proxy.accept();
        };
        tokio::join!(call.into_future(), outage).0
    }

    /// The session of the newest connection on which the proxy's frames show an answered request.
    ///
    /// The latest handshake would not do: after an expiry `zookeeper-async` opens a session that
    /// nobody uses, and the server may grant that one after the driver's.
    pub(crate) fn session(&self) -> Ticket {
        let mut replies = self.proxy.frames();
        replies.retain(|frame| frame.direction == curator_test::Direction::ToClient);
        let answers = replies.iter().filter(|frame| frame.op != Frame::Connect);
        let newest = answers.map(|frame| frame.connection).max().unwrap();
        let welcome =
            replies.iter().find(|frame| (frame.connection, frame.op) == (newest, Frame::Connect));
        Welcome::read(welcome.unwrap().body.clone()).unwrap().ticket
    }

    /// Ends that [`session`](Self::session) on the server.
    pub(crate) async fn expire(&self) {
        let session = self.session();
        // A client that won its session back meanwhile would see more states than one expiry has.
        self.proxy.refuse();
        self.server.expire_session(session.id.0, &session.password).await;
        self.proxy.accept();
    }

    /// The result of a call that only the default driver supports. On the other it checks the refusal.
    #[track_caller]
    pub(crate) fn if_supported<T: Debug>(&self, result: Result<T>) -> Option<T> {
        if self.is_wire {
            return Some(result.unwrap());
        }
        let error = fails(result, ErrorKind::Unsupported, Outcome::NotSent);
        assert!(error.to_string().contains("driver cannot"), "{error}");
        None
    }
}

#[track_caller]
pub(crate) fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, outcome: Outcome) -> Error {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (kind, outcome), "{error:?}");
    error
}

#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T>, kind: ErrorKind) -> Error {
    fails(result, kind, Outcome::Refused)
}

#[track_caller]
pub(crate) fn not_sent<T: Debug>(result: Result<T>, kind: ErrorKind) -> Error {
    fails(result, kind, Outcome::NotSent)
}

#[track_caller]
pub(crate) fn unknown<T: Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert!(error.may_have_written() && error.outcome() == Outcome::Unknown, "{error:?}");
}

pub(crate) fn path(text: &str) -> ZPath {
    text.parse().unwrap()
}

/// A node's data, as text, and its version.
pub(crate) async fn state(zk: &Curator, path: &str) -> (String, i32) {
    let node = zk.get(path).await.unwrap();
    (String::from_utf8(node.data.to_vec()).unwrap(), node.stat.version)
}

pub(crate) async fn names(zk: &Curator, path: &str) -> Vec<String> {
    let mut names = zk.children(path).await.unwrap().names;
    names.sort();
    names
}

pub(crate) async fn is_there(zk: &Curator, path: &str) -> bool {
    zk.exists(path).await.unwrap().is_some()
}

pub(crate) async fn until_gone(zk: &Curator, path: &str) {
    eventually("the node is gone", async || !is_there(zk, path).await).await;
}

/// Waits until the client has noticed that it has no connection.
pub(crate) async fn until_disconnected(zk: &Curator) {
    let is_away = async || !zk.connection_state().unwrap().is_connected();
    eventually("the client is disconnected", is_away).await;
}

pub(crate) fn anyone(permissions: Permissions) -> Vec<Acl> {
    vec![Acl::new(permissions, Identity::ANYONE)]
}
