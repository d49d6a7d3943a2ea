use curator_recipes::nodes::{GroupMember, NodeState};
use curator_recipes::{Acl, Bytes, Identity, Permissions};
use curator_test::eventually;

use crate::support::Site;

async fn sees(member: &GroupMember, expected: &str) {
    eventually(expected, async || {
        let show = |(id, data): (_, Bytes)| format!("{id}={}", data.escape_ascii());
        Vec::from_iter(member.members().into_iter().map(show)).join(",") == expected
    })
    .await;
}

#[tokio::test]
async fn members_see_each_other_join_change_expire_and_leave() {
    let site = Site::new().await;
    let (zk, proxy) = site.proxied_client().await;
    let a = GroupMember::join(&site.client().await, "/g", "a", "1").await.unwrap();
    let b = GroupMember::join(&zk, "/g", "b", "2").await.unwrap();
    assert_eq!(b.members().len(), 2);
    b.set_data("3").await.unwrap();
    assert_eq!(b.members()[b.id()], "3");
    sees(&a, "a=1,b=3").await;

    proxy.sever();
    site.expire(&zk).await;
    sees(&a, "a=1").await;
    proxy.accept();
    sees(&a, "a=1,b=3").await;

    a.leave().await.unwrap();
    sees(&b, "b=3").await;
}

#[tokio::test]
async fn a_member_lists_itself_while_its_node_cannot_be_made() {
    let zk = Site::new().await.client().await;
    let member = GroupMember::join(&zk, "/g", "a", "1").await.unwrap();
    let read_only = Permissions::READ | Permissions::DELETE;
    let acl = Acl::new(read_only, Identity::ANYONE);
    zk.create("/g/other").data("2").await.unwrap();
    zk.set_acl("/g", vec![acl]).await.unwrap();
    zk.delete("/g/a").await.unwrap();
    eventually("it fails", async || matches!(member.state(), NodeState::Failed(_))).await;
    assert!(member.cache().catch_up().await.unwrap().get("/g/a").is_none());
    sees(&member, "a=1,other=2").await;
}
