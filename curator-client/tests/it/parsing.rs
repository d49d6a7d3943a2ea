//! Connect strings and paths, as people write them.

use curator_client::{ConnectString, ErrorKind, ZPath};
use curator_test::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Rig, any_path, persistent};

#[test]
fn untidy_connect_strings_mean_the_same_as_tidy_ones() {
    for (written, tidy) in [
        ("a:2181, b:2181", "a:2181,b:2181"),
        ("\u{feff}\"a : 1\";\tb:2,,\r\n", "a:1,b:2"),
        ("a\u{a0}b a", "a:2181,b:2181"),
        ("[::1]:2182,[::1],::1", "[::1]:2182,[::1]:2181"),
        ("[fe80::1%eth0]:1", "[fe80::1%eth0]:1"),
        ("a/app/", "a:2181/app"),
        ("a:1/", "a:1"),
        ("a:1/x,b:2/x", "a:1,b:2/x"),
        ("a:1,b:2 //x//y", "a:1,b:2/x/y"),
    ] {
        assert_eq!(written.parse::<ConnectString>().unwrap().to_string(), tidy);
    }
}

#[test]
fn a_wrong_connect_string_gets_a_message_that_names_the_cause() {
    for (written, cause) in [
        (" , ", "no server"),
        ("/app", "no server"),
        ("::1:2181", "`[::1]:2181`"),
        ("[::1", "`[::1]:2181`"),
        ("a:1/x,b:2/y", "two chroots, /x and /y"),
        ("a:1/x,b:2", "after the last server"),
        ("a/x/../y", "relative name"),
        ("a:0", "port from 1 to 65535"),
        ("a:65536", "port from 1 to 65535"),
        ("a 2181", "\"2181\" is not a host"),
        ("zk://a:2181", "no scheme"),
        ("zk://me:hunter2@a", "credentials"),
        ("me:hunter2@a:2181", "credentials"),
        ("me:hunter2/x@a:2181", "credentials"),
        ("me:hunter2,x@a:2181", "credentials"),
    ] {
        let error = written.parse::<ConnectString>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConnectString);
        let message = error.to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{written}: {message}");
    }
}

proptest! {
    #![proptest_config(proptest_config(512))]

    #[test]
    fn separators_and_padding_do_not_change_a_connect_string(
        servers in vec(
            (select(&["a", "zk-1.example", "10.0.0.1", "[::1]"][..]), 1u16.., "[ ,;\t\r\n]{1,3}"),
            1..5,
        ),
        chroot in "(/[a-z@]{1,3}){0,2}",
        padding in "[ \t\r\n]{0,2}",
    ) {
        let tidy: Vec<_> = servers.iter().map(|(host, port, _)| format!("{host}:{port}")).collect();
        let untidy: String =
            servers.iter().map(|(host, port, before)| format!("{before}{host}:{port}")).collect();
        let parsed: ConnectString = format!("{untidy}{chroot}/{padding}").parse().unwrap();
        prop_assert_eq!(parsed.chroot(), &ZPath::from_setting(&chroot).unwrap());
        prop_assert_eq!(parsed, format!("{}{chroot}", tidy.join(",")).parse().unwrap());
    }

    #[test]
    fn whatever_parses_as_a_connect_string_prints_as_itself(text in r#"[a1:\[\]/,; %.@"é]{0,12}"#) {
        if let Ok(parsed) = text.parse::<ConnectString>() {
            prop_assert_eq!(parsed.to_string().parse::<ConnectString>().unwrap(), parsed);
        }
    }

    #[test]
    fn a_path_is_valid_if_each_of_its_names_is(text in "[/a.\0é😀]{0,7}") {
        let is_name = |name: &str| !["", ".", ".."].contains(&name) && !name.contains(['\0', '😀']);
        let is_valid = text == "/" || text.starts_with('/') && text[1..].split('/').all(is_name);
        prop_assert_eq!(ZPath::new(&text).is_ok(), is_valid);
    }

    #[test]
    fn paths_come_apart_as_they_were_put_together(root in any_path(), below in any_path()) {
        let joined = root.join(&below);
        prop_assert_eq!(&ZPath::new(&joined).unwrap(), &joined);
        prop_assert_eq!(joined.relative_to(&root), Some(below.clone()));
        let mut ancestors = std::iter::successors(Some(below.clone()), ZPath::parent);
        prop_assert_eq!(below.is_within(&root), ancestors.any(|ancestor| ancestor == root));
        match joined.parent() {
            Some(parent) => prop_assert_eq!(parent.child(joined.name()).unwrap(), joined),
            None => prop_assert!(joined.is_root()),
        }
    }
}

#[tokio::test]
async fn a_path_may_hold_exactly_the_characters_that_the_server_accepts() {
    let Rig { session, zk, chroot, .. } = &Rig::new().await;
    let mut probe = zk.probe().await;
    let edges =
        "\u{1f} ~\u{7f}\u{9f}\u{a0}\u{d7ff}\u{e000}\u{f8ff}\u{f900}\u{ffef}\u{fff0}\u{10000}";
    for character in edges.chars() {
        let name = format!("/{character}");
        let server_accepts = probe.create(&format!("{chroot}{name}x"), b"").await.is_ok();
        assert_eq!(ZPath::new(&name).is_ok(), server_accepts, "{character:?}");
        if server_accepts {
            assert_eq!(session.create(persistent(&name)).await.unwrap().path, name);
        }
    }
}
