//! Calls that promise a fresh answer, on a leader that has been replaced and does not know it.

use curator_recipes::Curator;
use curator_recipes::barriers::Barrier;
use curator_recipes::values::AtomicLong;
use curator_test::{PATIENCE, Probe, Server, within};
use futures::future::join_all;

use crate::turn::Turn;

#[tokio::test]
async fn a_deposed_leader_does_not_pass_its_old_state_off_as_fresh() {
    let turn = Turn::with_patient_leader().await;
    let leader = turn.servers.leader().await;
    let counter = |zk| AtomicLong::new(zk, "/counter").unwrap().operation_timeout(PATIENCE);
    let barrier = |zk| Barrier::new(zk, "/barrier").unwrap();
    let behind = Curator::builder(leader.connect_string()).namespace(&turn.namespace);
    let behind = behind.operation_timeout(PATIENCE).connect().await.unwrap();
    // The recipe is not used for this write. It would delete its write slot later, and a ZooKeeper
    // leader answers no `sync` while it waits to commit that deletion.
    let first = behind.create("/counter").data(1_i64.to_be_bytes().to_vec());
    first.with_parents().idempotent().await.unwrap();
    let mut witness = Probe::connect(leader.address()).await.unwrap();

    // The followers are restarted so that they elect a new leader at once. Otherwise they would
    // notice the cut only when the old leader does.
    leader.isolate();
    join_all(turn.servers.servers().filter(|it| *it != leader).map(Server::restart)).await;
    let ahead = turn.client_avoiding(leader).await;
    counter(&ahead).set(2).await.unwrap();
    barrier(&ahead).set().await.unwrap();

    let (counter, barrier) = (counter(&behind), barrier(&behind));
    let synced = async {
        behind.sync("/").await?;
        behind.exists("/barrier").await
    };
    let heal = async {
        // These reads prove that the old leader still serves its old state while the calls wait.
        for _ in 0..20 {
            let stale = witness.data(format!("{}/counter", turn.namespace)).await.unwrap();
            assert_eq!(stale.unwrap(), 1_i64.to_be_bytes());
        }
        turn.servers.heal();
    };
    let calls = async {
        tokio::join!(counter.get(), counter.compare_and_set(2, 2), barrier.is_set(), synced, heal)
    };
    let (value, was_two, is_set, node, ()) = within("the leader learns better", calls).await;
    let seen = (value.unwrap(), was_two.unwrap(), is_set.unwrap(), node.unwrap().is_some());
    assert_eq!(seen, (2, true, true, true));
}
