//! Transactions, and their exactly-once form.

use crate::support::*;

#[tokio::test]
async fn each_operation_has_a_typed_result() {
    let site = Site::new().await;
    let zk = site.client().await;
    let mut own = NewNode::new("/own", CreateMode::Ephemeral).unwrap();
    own.acl = anyone(Permissions::READ);
    let results = zk
        .transaction()
        .create("/a", "1")
        .create_as("/a/n-", "", CreateMode::PersistentSequential)
        .set("/a", "2")
        .check("/a", 1)
        .delete_if("/a/n-0000000000", 0)
        .set_if("/a", "3", 1)
        .op(Op::Create(own))
        .compressed()
        .commit()
        .await
        .unwrap();
    let node = zk.get("/a").decompressed().await.unwrap();
    assert_eq!(node.data, "3");
    assert_eq!(results[..2], ["/a", "/a/n-0000000000"].map(path).map(OpResult::Created));
    assert!(matches!(results[2], OpResult::Set(Stat { version: 1, .. })));
    assert_eq!(
        results[3..],
        [
            OpResult::Checked,
            OpResult::Deleted,
            OpResult::Set(node.stat),
            OpResult::Created(path("/own"))
        ]
    );
    assert_eq!(zk.get_acl("/own").await.unwrap().0, anyone(Permissions::READ));
    assert_eq!(zk.transaction().commit().await.unwrap(), []);
}

#[tokio::test]
async fn an_error_names_the_operation_and_nothing_is_applied() {
    let site = Site::new().await;
    let zk = site.client().await;
    let doomed = zk.transaction().guarded_by(ZPath::root(), || true).create("/a", "").delete("/b");
    for error in [
        refused(doomed.clone().commit().await, ErrorKind::NoNode),
        refused(doomed.commit_once().await, ErrorKind::NoNode),
    ] {
        assert_eq!(error.to_string(), "operation 1 of the transaction: /b: no such node");
    }
    let invalid = zk.transaction().create("/a", "").create("/b", "").delete("c").commit().await;
    assert_eq!(not_sent(invalid, ErrorKind::InvalidPath).operation(), Some(2));
    assert!(!is_there(&zk, "/a").await);
}

#[tokio::test]
async fn a_guarded_transaction_commits_only_while_its_guard_holds() {
    let site = Site::new().await;
    let zk = site.client().await.pinned();
    zk.create("/lock").mode(CreateMode::Ephemeral).await.unwrap();
    let write = |is_held| zk.transaction().guarded_by(path("/lock"), move || is_held).set("/", "");
    assert!(matches!(write(true).commit().await.unwrap()[..], [OpResult::Set(_)]));
    not_sent(write(false).commit().await, ErrorKind::GuardLost);
    zk.delete("/lock").await.unwrap();
    assert_eq!(
        refused(write(true).commit_once().await, ErrorKind::GuardLost).path().unwrap(),
        "/lock"
    );
    site.expire().await;
    zk.session().ended().await;
    not_sent(write(true).commit().await, ErrorKind::GuardLost);
    assert_eq!(state(&zk.unpinned(), "/").await.1, 1);
}

#[tokio::test]
async fn a_plain_commit_is_never_repeated() {
    let site = Site::new().await;
    let zk = site.client().await;
    for lose in [Site::lose_request, Site::lose_reply] {
        let _lost = lose(&site, Frame::Multi);
        unknown(zk.transaction().set("/", "").commit().await);
    }
    assert_eq!(state(&zk, "/").await.1, 1);
}

#[tokio::test]
async fn commit_once_recovers_its_results_in_a_later_session() {
    let site = Site::new().await;
    let (zk, rival) = (site.client().await, site.rival().await);
    for node in ["/q", "/kept", "/changed", "/gone", "/mine"] {
        zk.create(node).await.unwrap();
    }
    zk.transaction().receipts_in("/mine").commit_once().await.unwrap();
    let numbered = CreateMode::PersistentSequential;
    let items = (0..100).fold(zk.transaction(), |all, _| all.create_as("/q/n-", "", numbered));
    let once = items
        .set("/kept", "")
        .set("/changed", "")
        .delete("/gone")
        .create("/new", "")
        .receipts_in("/mine");
    let meanwhile = async {
        rival.create("/q/n-").mode(numbered).await.unwrap();
        rival.set("/changed", "").await.unwrap();
        site.expire().await;
    };
    let results = site
        .with_outage(site.lose_reply(Frame::Multi), async { once.commit_once().await }, meanwhile)
        .await;

    let made = (0..100).map(|number| Some(OpResult::Created(path(&format!("/q/n-{number:010}")))));
    let kept = zk.exists("/kept").await.unwrap().map(OpResult::Set);
    let rest = [kept, None, Some(OpResult::Deleted), Some(OpResult::Created(path("/new")))];
    assert_eq!(results.unwrap(), made.chain(rest).collect::<Vec<_>>());
    assert_eq!(names(&zk, "/q").await.len(), 101);
    assert_eq!(site.proxy.count(site.requests(Frame::GetChildren).path_contains("/q")), 2);
    assert!(!is_there(&zk, "/_receipts").await);
    zk.close().await;
    assert!(names(&rival, "/mine").await.is_empty());
}

#[tokio::test]
async fn create_or_set_makes_a_node_and_its_parents_within_the_transaction() {
    let site = Site::new().await;
    let zk = site.builder().connect().await.unwrap();
    let write = || zk.transaction().create_or_set("/a/b/c", "1").create_or_set("/a/b/d", "2");
    let doomed = write().guarded_by(path("/lock"), || true).commit().await;
    refused(doomed, ErrorKind::GuardLost);
    assert_eq!(
        refused(write().delete("/x").commit().await, ErrorKind::NoNode).operation(),
        Some(2)
    );
    assert!(!is_there(&zk, "/a").await);

    zk.create("/lock").await.unwrap();
    let guarded = || write().guarded_by(path("/lock"), || true).commit();
    assert_eq!(guarded().await.unwrap(), ["/a/b/c", "/a/b/d"].map(path).map(OpResult::Created));
    zk.delete("/a/b/d").await.unwrap();
    assert!(matches!(guarded().await.unwrap()[..], [OpResult::Set(_), OpResult::Created(_)]));
    assert_eq!(state(&zk, "/a/b/c").await, ("1".into(), 1));

    let again = zk.transaction().delete("/a/b/c").create_or_set("/a/b/c", "3");
    again.create_or_set("/a/b/c", "4").commit().await.unwrap();
    assert_eq!(state(&zk, "/a/b/c").await, ("4".into(), 1));
}

async fn balance(draft: &Draft, account: &str) -> Result<i32> {
    let data = draft.get(account).await?;
    Ok(data.map_or(0, |data| str::from_utf8(&data).unwrap().parse().unwrap()))
}

#[tokio::test]
async fn racing_read_and_write_transactions_are_each_applied_once() {
    let site = Site::new().await;
    let transfer = async |zk: Curator| {
        for _ in 0..10 {
            let step = zk.transaction().atomically(|draft| async move {
                let (from, to) = tokio::try_join!(balance(&draft, "/b/x"), balance(&draft, "/c"))?;
                draft.set("/b/x", (from - 1).to_string())?;
                draft.set("/c", (to + 1).to_string())?;
                // An error that rests on reads from different moments is never returned.
                if from + to == 0 {
                    Ok(())
                } else {
                    Err(Error::not_sent(ErrorKind::InvalidData, ""))
                }
            });
            step.await.unwrap();
        }
    };
    let (zk, rival) = (site.client().await, site.rival().await);
    let lost = [2, 5].map(|skip| site.proxy.on(site.writes_of("/c")).skip(skip).lose_reply());
    let spawned = tokio::spawn(transfer(zk.clone()));
    tokio::join!(transfer(zk.clone()), transfer(rival));
    spawned.await.unwrap();
    assert!(lost.iter().all(Rule::has_fired));
    assert_eq!((state(&zk, "/b/x").await.0, state(&zk, "/c").await.0), ("-30".into(), "30".into()));
}

#[tokio::test]
async fn a_node_that_was_read_as_missing_must_still_be_missing() {
    let site = Site::new().await;
    let (zk, mut runs) = (site.client().await, 0);
    zk.create("/old").await.unwrap();
    let seen = zk.transaction().atomically(|draft| {
        runs += 1;
        let (zk, is_first) = (zk.clone(), runs == 1);
        async move {
            let seen = draft.get("/deep/flag").await?;
            if is_first {
                zk.create("/deep/flag").data("up").with_parents().await?;
            }
            assert_eq!(draft.get("/deep/flag").await?, seen);
            draft.get("/never/there").await?;
            draft.set("/copy", seen.clone().unwrap_or_default())?;
            draft.delete("/old").await?;
            assert_eq!(draft.get("/old").await?, None);
            Ok::<_, Error>(seen)
        }
    });
    assert_eq!((seen.await.unwrap(), runs), (Some("up".into()), 2));
    assert_eq!(names(&zk, "/").await, ["_receipts", "copy", "deep"]);

    let gives_up = zk.transaction().set("/copy", "no").atomically(|draft| async move {
        draft.set("/copy", "never")?;
        Err::<(), _>(Error::not_sent(ErrorKind::InvalidArgument, "no"))
    });
    not_sent(gives_up.await, ErrorKind::InvalidArgument);
    assert_eq!(state(&zk, "/copy").await.0, "up");
}

#[tokio::test]
async fn create_or_set_makes_a_namespace_of_several_levels() {
    let site = Site::new().await;
    let builder = site.builder().namespace(format!("{}/team/app", site.namespace));
    let zk = builder.connect().await.unwrap();
    let write = zk.transaction().create_or_set("/a/b", "1").timeout(PATIENCE / 4);
    assert_eq!(write.commit().await.unwrap(), [OpResult::Created(path("/a/b"))]);
}

#[tokio::test]
async fn a_transaction_does_not_conflict_with_its_own_earlier_operations() {
    let site = Site::new().await;
    let (zk, mut runs) = (site.client().await, 0);
    zk.create("/state").data("idle").await.unwrap();
    let earlier = zk.transaction().set("/state", "busy").create("/job", "");
    let done = earlier.atomically(|draft| {
        runs += 1;
        assert_eq!(runs, 1, "nobody else writes");
        async move {
            assert_eq!(draft.get("/job/was").await?, None);
            draft.set("/job/was", draft.get("/state").await?.unwrap())
        }
    });
    done.await.unwrap();
    assert_eq!(state(&zk, "/state").await.0, "busy");
    assert_eq!(state(&zk, "/job/was").await.0, "idle");
}
