//! Consumers in processes of their own, which get SIGKILL in the middle of their work.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use curator_recipes::Curator;
use curator_recipes::queues::Item;
use curator_test::Process;

use super::{assert_no_claims, fifo, take, text};
use crate::support::Site;

/// The connect string for the copy of this test binary that plays a consumer.
const VICTIM: &str = "CURATOR_TEST_PLAY_CONSUMER";
const ITEMS: usize = 200;

/// Its create fails if an item is finished twice.
async fn finish(item: Item) -> curator_recipes::Result<()> {
    let result = format!("/done/{}", text(&item));
    item.ack_with(|tx| tx.create(result, [])).await
}

async fn consume_until_killed(address: String) {
    let zk = Curator::builder(address).session_timeout(Duration::from_secs(3));
    let mut consumer = fifo(&zk.connect().await.unwrap()).consumer();
    let _never_finished = take(&mut consumer).await;
    loop {
        let item = consumer.take().await.unwrap();
        println!("\nworking");
        // So short a session may expire, and then the item is somebody else's.
        _ = finish(item).await;
    }
}

#[tokio::test]
async fn nothing_is_lost_when_consumers_are_killed() {
    if let Ok(address) = std::env::var(VICTIM) {
        return consume_until_killed(address).await;
    }
    let site = Site::new().await;
    let zk = site.client().await;
    zk.ensure_path("/done").await.unwrap();
    let mut put = 0;
    for items_before_death in [1, 2, 5, 9] {
        fifo(&zk).put_all((put..put + ITEMS / 4).map(|n| n.to_string())).await.unwrap();
        put += ITEMS / 4;
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["nothing_is_lost_when_consumers_are_killed", "--nocapture"]);
        command.env(VICTIM, site.server.connect_string() + &site.namespace);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut victim = Process::spawn(command).unwrap();
        let kill = move || {
            let (_input, output) = victim.take_pipes().unwrap();
            let lines = BufReader::new(output).lines().map(Result::unwrap);
            let mut reports = lines.filter(|line| line == "working");
            reports.nth(items_before_death - 1).expect("the consumer works");
            victim.kill();
        };
        tokio::task::spawn_blocking(kill).await.unwrap();
    }

    let mut survivor = fifo(&zk).consumer();
    while (zk.children("/done").await.unwrap().names.len()) < ITEMS {
        finish(take(&mut survivor).await).await.unwrap();
    }
    assert!(fifo(&zk).is_empty().await.unwrap());
    assert_no_claims(&site).await;
}
