use curator_recipes::ErrorKind;
use curator_recipes::values::{AtomicInteger, AtomicLong, IdGenerator};
use futures::future::try_join_all;

use crate::support::Site;

#[tokio::test]
async fn generators_share_no_id_and_write_once_for_a_block() {
    let zk = Site::new().await.client().await;
    let generator = || IdGenerator::new(AtomicLong::new(&zk, "/ids").unwrap(), 10).unwrap();
    let generators = [generator(), generator(), generator()];
    let mut ids = try_join_all((0..90).map(|n| generators[n % 3].next())).await.unwrap();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(1..=90));
    assert_eq!(zk.get("/ids").await.unwrap().stat.version, 8);
}

#[tokio::test]
async fn a_block_needs_no_connection() {
    let (zk, proxy) = Site::new().await.proxied_client().await;
    let ids = IdGenerator::new(AtomicLong::new(&zk, "/ids").unwrap(), 2).unwrap();
    assert_eq!(ids.next().await.unwrap(), 1);
    proxy.sever();
    assert_eq!(tokio::spawn(async move { ids.next().await }).await.unwrap().unwrap(), 2);
}

#[tokio::test]
async fn ids_run_out_instead_of_wrapping() {
    let zk = Site::new().await.client().await;
    let counter = AtomicInteger::new(&zk, "/ids").unwrap();
    counter.set(i32::MAX - 1).await.unwrap();
    assert!(IdGenerator::new(counter.clone(), 0).is_err());
    let ids = IdGenerator::new(counter, u32::MAX).unwrap();
    assert_eq!(ids.next().await.unwrap(), i32::MAX);
    assert_eq!(ids.next().await.unwrap_err().kind(), ErrorKind::InvalidData);
}
