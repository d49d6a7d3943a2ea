//! What the tests of this crate share.

use curator_client::{Client, ClientBuilder, CreateMode, NewNode, ZPath};
use curator_test::PATIENCE;
use proptest::prelude::*;

/// A builder that is patient enough for a busy machine.
pub(crate) fn builder(connect_string: impl AsRef<str>) -> ClientBuilder {
    Client::builder(connect_string).connection_timeout(PATIENCE)
}

pub(crate) async fn connect(connect_string: impl AsRef<str>) -> Client {
    builder(connect_string).connect().await.unwrap()
}

pub(crate) fn path(text: &str) -> ZPath {
    text.parse().unwrap()
}

pub(crate) fn persistent(path: &str) -> NewNode {
    NewNode::new(path, CreateMode::Persistent).unwrap()
}

pub(crate) fn any_path() -> impl Strategy<Value = ZPath> {
    let names = prop::collection::vec(prop::sample::select(&["a", "ab", "...", "é 中"][..]), 0..4);
    names.prop_map(|names| path(&format!("/{}", names.join("/"))))
}
