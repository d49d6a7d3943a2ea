//! Waiting out outages, and the doubt that errors carry through them.

use std::time::Duration;

use tokio::time::Instant;

use crate::support::*;

fn lost() -> Error {
    Error::new(ErrorKind::ConnectionLoss, Outcome::Unknown).with_path(path("/a"))
}

/// A client whose server is never there.
fn stranded() -> (Curator, curator_test::Port) {
    let port = curator_test::Port::reserve().unwrap();
    (Curator::builder(format!("127.0.0.1:{}", port.number())).start().unwrap(), port)
}

#[test]
fn an_error_that_is_made_from_one_in_doubt_is_in_doubt() {
    #[derive(Debug)]
    struct Wrapper(Error);
    impl std::fmt::Display for Wrapper {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("wrapped")
        }
    }
    impl std::error::Error for Wrapper {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }
    let refusal = || Error::new(ErrorKind::NoNode, Outcome::Refused);
    for (cause, expected) in [(lost(), false), (lost().in_doubt(), true)] {
        for error in [
            cause.clone().recast(ErrorKind::GuardLost),
            refusal().after(&cause),
            refusal().with_source(cause.clone()),
            refusal().with_source(Wrapper(cause.clone())),
        ] {
            assert_eq!(error.may_have_written(), expected, "{error:?}");
            assert!(!expected || error.outcome() == Outcome::Unknown);
        }
    }
    assert_eq!(lost().recast(ErrorKind::Timeout).path(), Some(&path("/a")));
    let settled = lost().in_doubt().settled();
    assert_eq!((settled.outcome(), settled.may_have_written()), (Outcome::NotSent, false));
}

#[tokio::test(start_paused = true)]
async fn the_pauses_grow_to_a_cap_and_vary() {
    let (zk, _port) = stranded();
    let (mut outage, mut pauses) = (zk.outage(), Vec::new());
    for round in 0..21 {
        if round == 20 {
            outage.reset();
        }
        let start = Instant::now();
        outage.wait(lost()).await.unwrap();
        pauses.push(start.elapsed().as_millis());
    }
    assert!(pauses[0] <= 21 && pauses[20] <= 21, "{pauses:?}");
    assert!(pauses[8..20].iter().all(|pause| (1000..=2001).contains(pause)), "{pauses:?}");
    assert!(pauses[8..20].iter().any(|&pause| pause != pauses[8]), "{pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_with_the_doubt_of_earlier_rounds() {
    let (zk, _port) = stranded();
    let refusal = || Error::new(ErrorKind::NoAuth, Outcome::Refused);
    let mut outage = zk.outage().deadline(Duration::from_secs(1));
    refused(outage.wait(refusal()).await, ErrorKind::NoAuth);
    outage.wait(lost().in_doubt()).await.unwrap();
    unknown(outage.wait(refusal()).await);
    let error = loop {
        if let Err(error) = outage.wait(lost()).await {
            break error;
        }
    };
    assert_eq!((error.kind(), error.may_have_written()), (ErrorKind::Timeout, true));

    let expired = || Error::new(ErrorKind::SessionLost, Outcome::NotSent);
    zk.outage().wait(expired()).await.unwrap();
    not_sent(zk.pinned().outage().wait(expired()).await, ErrorKind::SessionLost);
    zk.close().await;
    not_sent(zk.outage().pause().await, ErrorKind::Closed);
}
