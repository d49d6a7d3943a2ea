//! Retry policies, and the loops that follow them.

use std::cell::Cell;
use std::time::Duration;

use curator_client::retry::{ExponentialBackoff, Forever, NTimes, RetryPolicy, UntilElapsed};
use curator_client::{Deadline, Error, ErrorKind, Outcome, Session, Version, ZPath};
use curator_test::{Match, Op, proptest_config};
use proptest::prelude::*;

use crate::support::{Rig, failure, grant_timeout, verdict};

fn duration() -> impl Strategy<Value = Duration> {
    let any_size =
        (any::<u64>(), 0..64u32).prop_map(|(n, shift)| Duration::from_micros(n >> shift));
    prop_oneof![4 => any_size, 1 => Just(Duration::MAX), 1 => Just(Duration::from_nanos(1))]
}

fn count() -> impl Strategy<Value = u32> {
    prop_oneof![0..200u32, any::<u32>(), Just(u32::MAX)]
}

proptest! {
    #![proptest_config(proptest_config(512))]

    /// CURATOR-262.
    #[test]
    fn backoff_doubles_up_to_its_cap_and_never_wraps(
        base in duration(), cap in duration(), max_retries in count(), retries in count(),
    ) {
        let delay = ExponentialBackoff { base, cap, max_retries }.delay(retries, Duration::MAX);
        prop_assert_eq!(delay.is_some(), retries < max_retries);
        let longest = (0..retries.min(200)).fold(base, |d, _| d.saturating_mul(2)).min(cap);
        if let Some(delay) = delay {
            prop_assert!((longest / 2..=longest).contains(&delay));
            prop_assert_eq!(delay.is_zero(), longest.is_zero());
        }
    }

    #[test]
    fn the_plain_policies_stop_at_their_limits(
        pause in duration(), limit in duration(), elapsed in duration(), n in count(), made in count(),
    ) {
        let when = |goes_on: bool| goes_on.then_some(pause);
        prop_assert_eq!(NTimes { retries: n, pause }.delay(made, elapsed), when(made < n));
        prop_assert_eq!(NTimes::once(pause).delay(made, elapsed), when(made == 0));
        prop_assert_eq!(Forever { pause }.delay(made, elapsed), when(true));
        let in_time = elapsed.as_nanos() + pause.as_nanos() < limit.as_nanos();
        prop_assert_eq!(UntilElapsed { limit, pause }.delay(made, elapsed), when(in_time));
    }
}

#[test]
fn the_default_backoff_has_jitter() {
    let delay = || ExponentialBackoff::default().delay(3, Duration::ZERO);
    assert!((0..20).any(|_| delay() != delay()));
}

#[tokio::test]
async fn the_longest_timeouts_work() {
    let rig =
        Rig::with(|b| b.session_timeout(Duration::MAX).connection_timeout(Duration::MAX)).await;
    assert_eq!(rig.session.timeout(), Some(Duration::from_secs(120)));
    let _huge = grant_timeout(&rig.proxy, Duration::from_millis(i32::MAX as u64));
    rig.expire().await;
    let lease = rig.client.session().lease().await.unwrap();
    assert!(lease.time_left().unwrap() > Duration::from_secs(10 * 24 * 3600));
    assert_eq!(Deadline::after(Duration::MAX), Deadline::Never);
}

#[tokio::test]
async fn a_write_in_doubt_is_repeated_only_if_it_is_said_to_be_harmless() {
    let Rig { client, proxy, .. } = &Rig::new().await;
    let root = ZPath::root();
    let set = |session: Session| session.set(&root, "", Version::Any);
    let _lost =
        [Op::SetData, Op::SetData, Op::GetData].map(|op| proxy.on(Match::request(op)).lose_reply());
    assert!(failure(client.retry().run(set)).await.may_have_written());
    assert_eq!(client.retry().idempotent().run(set).await.unwrap().version, 3);
    assert_eq!(client.retry().run(|session| session.get(&root)).await.unwrap().stat.version, 3);

    let _lost = proxy.on(Match::request(Op::SetData)).lose_reply();
    let swap = |session: Session| session.set(&root, "", 3.into());
    let refused = failure(client.retry().idempotent().run(swap)).await;
    assert_eq!(verdict(&refused), (ErrorKind::BadVersion, Outcome::Unknown));
}

#[tokio::test]
async fn a_loop_follows_the_client_or_ends_with_its_session() {
    let rig = Rig::new().await;
    let attempt = async |session: Session| {
        if rig.session.end_reason().is_none() {
            rig.expire().await;
        }
        session.barrier().await.map(|()| session.id())
    };
    assert_eq!(rig.client.retry().run(attempt).await.unwrap(), rig.client.session().id());
    let bound = rig.session.retry().policy(Forever { pause: Duration::ZERO });
    assert_eq!(failure(bound.run(attempt)).await.kind(), ErrorKind::SessionLost);
}

/// CURATOR-559.
#[tokio::test]
async fn nested_loops_share_one_budget() {
    let policy = NTimes { retries: 3, pause: Duration::ZERO };
    let Rig { client, .. } = &Rig::with(|builder| builder.retry_policy(policy)).await;
    let attempts = Cell::new(0);
    let failing = async |_| {
        attempts.update(|made| made + 1);
        Err::<(), _>(Error::new(ErrorKind::ConnectionLoss, Outcome::NotSent))
    };
    let nested = client.retry().run(|_| client.retry().run(|session| session.retry().run(failing)));
    assert_eq!(failure(nested).await.kind(), ErrorKind::ConnectionLoss);
    assert_eq!(attempts.get(), 4);
}

#[tokio::test]
async fn a_deadline_ends_a_loop_in_an_attempt_or_in_a_pause() {
    let rig = Rig::new().await;
    let retry = || {
        let forever = Forever { pause: Duration::MAX };
        rig.client.retry().policy(forever).deadline(Duration::from_millis(20))
    };
    let waiting = rig.during_outage(failure(retry().run(|session| session.barrier()))).await;
    assert_eq!(verdict(&waiting), (ErrorKind::Timeout, Outcome::Unknown));
    let busy = async |_| Err::<(), _>(Error::new(ErrorKind::Overloaded, Outcome::Refused));
    assert_eq!(verdict(&failure(retry().run(busy)).await), (ErrorKind::Timeout, Outcome::NotSent));
}
