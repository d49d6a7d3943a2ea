//! The API follows the conventions of the workspace. Most of this is checked by compiling.

use curator_test::{
    BookKeeperBuilder, BookieSettings, ErrorKind, Match, Outcome, RuleBuilder, ZooKeeper,
    ZooKeeperBuilder, within,
};

const _: () = {
    const fn is_clone<T: Clone>() {}
    const fn can_be_awaited<T: IntoFuture<IntoFuture: Send>>() {}
    is_clone::<(ZooKeeperBuilder, BookKeeperBuilder, BookieSettings, Match, RuleBuilder<'_>)>();
    can_be_awaited::<ZooKeeperBuilder>();
};

#[tokio::test]
async fn text_may_be_owned_or_borrowed_and_errors_tell_their_outcome() {
    let zk = ZooKeeper::embedded();
    let mut probe = within(String::from("a session"), zk.probe()).await;
    probe.create(String::from("/a"), b"").await.unwrap();

    let error = probe.create("/a", b"").await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Refused, Outcome::Refused));
    assert!(!error.may_have_written());

    zk.server(0).kill();
    let error = probe.create("/b", b"").await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Io, Outcome::Unknown));
    assert!(error.may_have_written());
}
