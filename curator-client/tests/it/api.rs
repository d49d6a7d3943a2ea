//! The conventions of the API. None of these tests needs a server.

use std::io;

use curator_client::{
    Auth, Client, CreateMode, Error, ErrorKind, Identity, NewNode, Outcome, SessionId, Stat, ZPath,
    Zxid,
};
use serde_json::{from_str, to_string};

use crate::support::path;

#[tokio::test]
async fn a_builder_can_be_cloned_and_awaited() {
    let builder = Client::builder("http://no-scheme-allowed");
    for builder in [builder.clone(), builder] {
        assert_eq!(builder.await.unwrap_err().kind(), ErrorKind::InvalidConnectString);
    }
}

#[test]
fn text_may_be_owned_or_borrowed() {
    let owned = String::from;
    assert_eq!(ZPath::new(owned("/a")).unwrap().child(owned("b")).unwrap(), "/a/b");
    assert_eq!(ZPath::from_setting(owned(" a/ ")).unwrap(), "/a");
    assert_eq!(NewNode::new(owned("/a"), CreateMode::Persistent).unwrap().name(), "a");
    assert_eq!(Auth::digest(owned("a"), owned("b")), Auth::digest("a", "b"));
    assert_eq!(Identity::digest(owned("a"), owned("b")), Identity::digest("a", "b"));
}

#[test]
fn ids_and_paths_go_through_serde() {
    let (ids, json) = ((Zxid(7), SessionId(-2), path("/a/b")), r#"[7,-2,"/a/b"]"#);
    assert_eq!(to_string(&ids).unwrap(), json);
    assert_eq!(from_str::<(Zxid, SessionId, ZPath)>(json).unwrap(), ids);
    let stat = Stat { mzxid: Zxid(9), ephemeral_owner: Some(SessionId(1)), ..Stat::default() };
    assert_eq!(from_str::<Stat>(&to_string(&stat).unwrap()).unwrap(), stat);
    let refusal = from_str::<ZPath>(r#""/a/../b""#).unwrap_err().to_string();
    assert!(refusal.contains("invalid path"), "{refusal}");
}

#[test]
fn a_message_names_each_cause_once() {
    let invalid = Error::new(ErrorKind::InvalidData, Outcome::NotSent).with_path(path("/a"));
    for error in [invalid.clone(), invalid.with_detail("the rate is 0")] {
        let message = error.with_source("the rate is 0").to_string();
        assert_eq!(message, "/a: invalid data: the rate is 0");
    }
    let lost = Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown).with_path(path("/a"));
    let error = lost.with_source(io::Error::other("reset")).in_doubt().recast(ErrorKind::Timeout);
    assert_eq!(
        error.to_string(),
        "/a: timed out: the connection was lost: reset (outcome unknown: the write may have been \
         applied)"
    );
}
