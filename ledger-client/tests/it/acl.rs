//! Secured clusters: nothing that the client creates is more open than the node above it.

#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking, as the test does")]

use curator_test::{BookKeeper, Match, Op, PATIENCE, ZooKeeper};
use futures::TryStreamExt;
use ledger_client::admin::{AuditCheck, Doctor, Finding, Root, Safety};
use ledger_client::curator_framework::{
    Acl, Auth, CuratorBuilder, ErrorKind, Identity, Permissions,
};
use ledger_client::{Curator, Error, Layout, LedgerClient};

use crate::support::patient;

fn all_to(identity: Identity) -> Acl {
    Acl::new(Permissions::ALL, identity)
}

fn user(name: &str) -> Identity {
    Identity::digest(name, "secret")
}

/// A cluster and a folder for logs, whose ACLs the test sets.
struct Site {
    cluster: BookKeeper,
    servers: String,
    logs: String,
    /// The session of the user `admin`.
    admin: Curator,
}

impl Site {
    async fn new(zk: &ZooKeeper) -> Self {
        let (cluster, servers) = (BookKeeper::embedded(zk, 3).await, zk.connect_string());
        let admin = Curator::builder(&servers).auth(Auth::digest("admin", "secret"));
        let (admin, logs) = (admin.connect().await.unwrap(), zk.unique_path());
        admin.ensure_path(&logs).await.unwrap();
        Self { cluster, servers, logs, admin }
    }

    fn session(&self, name: &str) -> CuratorBuilder {
        Curator::builder(&self.servers).auth(Auth::digest(name, "secret"))
    }

    async fn client(&self, session: CuratorBuilder) -> LedgerClient {
        patient().build(&session.connect().await.unwrap(), self.cluster.root()).await.unwrap()
    }

    async fn nodes(&self, zk: &Curator) -> Vec<String> {
        let mut nodes = Vec::new();
        for top in [self.cluster.root(), &self.logs] {
            let visits = zk.walk(top).into_stream().map_ok(|visit| visit.path.to_string());
            nodes.extend(visits.try_collect::<Vec<_>>().await.unwrap());
        }
        nodes
    }

    async fn secure(&self, acl: &[Acl]) {
        for node in self.nodes(&self.admin).await.into_iter().rev() {
            self.admin.set_acl(node, acl.to_vec()).await.unwrap();
        }
    }

    /// Makes every kind of node that the client leaves behind.
    async fn use_everything(&self, bk: &LedgerClient) {
        bk.create_ledger().password("ledger-secret").await.unwrap().close().await.unwrap();
        bk.create_ledger().id(1 << 40).await.unwrap().close().await.unwrap();
        let admin = bk.admin();
        admin.disable_autorecovery().await.unwrap();
        admin.force_audit_check(AuditCheck::Replicas).await.unwrap();
        let mut cookie = admin.cookie(&self.cluster.bookie(0).id().parse().unwrap()).await.unwrap();
        cookie.bookie = "other:3181".parse().unwrap();
        admin.create_cookie(&cookie, Safety::Checked).await.unwrap();

        bk.log(format!("{}/a/written", self.logs))
            .unwrap()
            .writer()
            .await
            .unwrap()
            .close()
            .await
            .unwrap();
        let log = bk.log(format!("{}/b/created", self.logs)).unwrap();
        log.create().await.unwrap();
        let head = format!("{}/_log", log.path());
        let text = String::from_utf8(bk.zookeeper().get(&head).await.unwrap().data.into()).unwrap();
        let small_pages = text.replace(r#""page_size":128"#, r#""page_size":1"#);
        bk.zookeeper().set(&head, small_pages).await.unwrap();
        log.writer().await.unwrap().close().await.unwrap();
        log.cursor("consumer").await.unwrap();
    }

    /// Checks that each node has exactly `acl`, and that a session with no login can read none.
    async fn assert_closed(&self, zk: &Curator, acl: &[Acl]) {
        let (nodes, nobody) = (self.nodes(zk).await, Curator::builder(&self.servers));
        let nobody = nobody.connect().await.unwrap();
        for part in ["/idgen", "/00/0000/L", "/000/", "/disable", "/cookies/other", "/owner"] {
            assert!(nodes.iter().any(|node| node.contains(part)), "{part} is not in {nodes:?}");
        }
        assert!(nodes.iter().any(|node| node.contains("/_log/") && node.ends_with("/0")));
        for node in nodes {
            assert!(!node.contains("_receipts"), "{node}");
            assert_eq!(zk.get_acl(&node).await.unwrap().0, acl, "{node}");
            assert_eq!(nobody.get(&node).await.unwrap_err().kind(), ErrorKind::NoAuth, "{node}");
        }
    }

    async fn open_nodes(&self) -> Vec<(String, String, u64)> {
        let doctor = Doctor::new().ledger_uri(self.cluster.uri()).request_timeout(PATIENCE);
        let diagnosis = doctor.run_with(|_| Ok::<_, Error>(self.session("admin"))).await.unwrap();
        let open = diagnosis.findings.into_iter().filter_map(|finding| match finding {
            Finding::OpenNodes { path, above, others } => Some((path, above, others)),
            Finding::CheckFailed { .. } => panic!("{finding}"),
            _ => None,
        });
        open.collect()
    }
}

#[cfg(feature = "sasl")]
#[tokio::test]
async fn a_root_for_one_sasl_user_gets_no_node_that_others_can_read() {
    let login = curator_test::Login::digest_md5(&[("bk", "test")]);
    let zk = ZooKeeper::builder().sasl(&login).start().await;
    let (site, acl) = (Site::new(&zk).await, [all_to(Identity::new("sasl", "bk"))]);
    site.secure(&acl).await;
    let sasl = ledger_client::security::Sasl::digest_md5("bk", "test");
    let bk = site.client(Curator::builder(&site.servers).sasl(sasl)).await;
    site.use_everything(&bk).await;
    site.assert_closed(bk.zookeeper(), &acl).await;
}

#[tokio::test]
async fn new_nodes_get_the_acl_above_them_even_if_it_changed_after_the_client_started() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let bk = site.client(site.session("app")).await;
    bk.create_ledger().await.unwrap().close().await.unwrap();
    let acl = [all_to(user("admin")), all_to(user("app"))];
    site.secure(&acl).await;
    site.use_everything(&bk).await;
    site.assert_closed(&site.admin, &acl).await;
    assert_eq!(site.open_nodes().await, []);

    // The nodes that exist only for a moment: an id's, and the lock of a repair.
    let proxy = ZooKeeper::shared().await.proxy();
    let session = Curator::builder(proxy.connect_string()).auth(Auth::digest("app", "secret"));
    let far = site.client(session).await;
    let (from, to) = (site.cluster.bookie(0).id().parse().unwrap(), "new:3181".parse().unwrap());
    far.admin().rename_bookie(&from, &to, Safety::Forced).await.unwrap();
    far.admin().rereplicate([to]).await.unwrap();
    far.reserve_ledger_id().await.unwrap();
    for part in ["/idgen/ID-", "/locks/urL"] {
        let writes = Match::requests().path_contains(part).when(|frame| {
            matches!(frame.op, Op::Create | Op::Multi)
                && frame.body.windows(6).any(|at| at == b"digest")
        });
        assert!(proxy.count(writes) > 0, "{part}");
        let open = |frame: &curator_test::Frame| frame.body.windows(6).any(|at| at == b"anyone");
        assert_eq!(proxy.count(Match::requests().path_contains(part).when(open)), 0, "{part}");
    }

    let root = Root::new(bk.zookeeper(), format!("{}/new/cluster", site.logs)).unwrap();
    root.init(Layout::Hierarchical).await.unwrap();
    site.assert_closed(&site.admin, &acl).await;
}

#[tokio::test]
async fn a_log_that_is_made_again_keeps_the_acl_that_its_path_was_given() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let (bk, acl) = (site.client(site.session("app")).await, vec![all_to(user("app"))]);
    let (zk, log) = (bk.zookeeper(), bk.log(format!("{}/secret", site.logs)).unwrap());
    site.admin.create(log.path()).acl(acl.clone()).await.unwrap();
    for _ in 0..2 {
        log.create().await.unwrap();
        assert_eq!(zk.get_acl(format!("{}/_log", log.path())).await.unwrap().0, acl);
        assert!(log.delete().await.unwrap());
    }

    // A client may be allowed to use a path, and not to remove it.
    let without_delete = Acl::new(Permissions::ALL - Permissions::DELETE, Identity::ANYONE);
    site.admin.set_acl(&site.logs, vec![without_delete]).await.unwrap();
    let bk = site.client(site.session("app").acl_provider(acl)).await;
    let log = bk.log(log.path()).unwrap();
    log.create().await.unwrap();
    assert!(log.delete().await.unwrap());
}

#[tokio::test]
async fn no_log_is_made_that_its_writer_could_not_roll() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let only_create = Acl::new(Permissions::READ | Permissions::CREATE, Identity::ANYONE);
    site.admin.set_acl(&site.logs, vec![only_create]).await.unwrap();
    let bk = site.client(site.session("app")).await;
    let log = bk.log(format!("{}/log", site.logs)).unwrap();
    for refused in [log.writer().await.map(drop), log.create().await] {
        let is_denied =
            matches!(&refused, Err(Error::ZooKeeper(it)) if it.kind() == ErrorKind::NoAuth);
        assert!(is_denied, "{refused:?}");
    }
    assert_eq!(site.admin.exists(log.path()).await.unwrap(), None);
}

#[tokio::test]
async fn a_hidden_hash_is_filled_in_for_our_own_user_and_refused_for_another() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let limited = Acl::new(Permissions::ALL - Permissions::ADMIN, user("app"));
    site.secure(&[all_to(user("admin")), limited.clone()]).await;
    let (bk, before) = (site.client(site.session("app")).await, site.nodes(&site.admin).await);
    let log = bk.log(format!("{}/log", site.logs)).unwrap();
    for error in [bk.create_ledger().await.unwrap_err(), log.create().await.unwrap_err()] {
        assert!(matches!(&error, Error::HiddenAcl { user, .. } if user == "admin"), "{error}");
    }
    assert_eq!(site.nodes(&site.admin).await, before);

    // With a provider, the program has said what it wants.
    let provided = vec![all_to(user("admin")), all_to(user("app")), all_to(user("auditor"))];
    let bk = site.client(site.session("app").acl_provider(provided.clone())).await;
    let id = bk.create_ledger().await.unwrap().close().await.unwrap().id();
    let path = format!("{}/00/0000/L{:04}", site.cluster.root(), id.0);
    assert_eq!(site.admin.get_acl(path).await.unwrap().0, provided);

    // An entry whose name is not hidden is copied as it is.
    let acl = [limited, Acl::new(Permissions::ADMIN, Identity::new("ip", "127.0.0.2"))];
    site.secure(&acl).await;
    let bk = site.client(site.session("app")).await;
    site.use_everything(&bk).await;
    // This session reads each node, which shows that the hash is right. It is shown as hidden.
    let shown = [Acl::new(acl[0].permissions, Identity::new("digest", "app:x")), acl[1].clone()];
    site.assert_closed(bk.zookeeper(), &shown).await;
}

#[tokio::test]
async fn what_an_earlier_release_left_open_is_reported_and_not_inherited() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let bk = site.client(site.session("admin")).await;
    let log = bk.log(format!("{}/old", site.logs)).unwrap();
    site.secure(&[all_to(user("admin"))]).await;
    log.writer().await.unwrap().close().await.unwrap();
    let (root, closed) = (site.cluster.root(), vec![all_to(user("admin"))]);
    for node in site.nodes(&site.admin).await {
        if node.starts_with(&format!("{root}/00")) || node.starts_with(log.path().as_str()) {
            site.admin.set_acl(node, Acl::open()).await.unwrap();
        }
    }
    let expected = [(format!("{root}/00"), root.to_owned(), 5)];
    assert_eq!(site.open_nodes().await, expected);

    let id = bk.create_ledger().await.unwrap().close().await.unwrap().id();
    let path = format!("{root}/00/0000/L{:04}", id.0);
    assert_eq!(site.admin.get_acl(path).await.unwrap().0, closed);
    assert_eq!(bk.admin().close_nodes().await.unwrap(), 6);
    assert_eq!(site.open_nodes().await, []);
    for node in site.nodes(&site.admin).await {
        assert_eq!(site.admin.get_acl(&node).await.unwrap().0, closed, "{node}");
    }
    log.writer().await.unwrap().close().await.unwrap();
}

#[tokio::test]
async fn closing_nodes_takes_access_from_no_named_user() {
    let site = Site::new(ZooKeeper::shared().await).await;
    let (bk, root) = (site.client(site.session("admin")).await, site.cluster.root());
    let log = bk.log(format!("{}/team/log", site.logs)).unwrap();
    log.writer().await.unwrap().close().await.unwrap();
    let (admin, reader) = (all_to(user("admin")), Acl::new(Permissions::READ, user("reader")));
    site.secure(std::slice::from_ref(&admin)).await;
    let [cookies, layout] = ["cookies", "LAYOUT"].map(|name| format!("{root}/{name}"));
    let team = format!("{}/team", site.logs);
    site.admin.set_acl(&cookies, vec![admin.clone(), reader.clone()]).await.unwrap();
    site.admin.set_acl(&layout, vec![all_to(Identity::ANYONE), reader.clone()]).await.unwrap();
    site.admin.set_acl(&team, Acl::open()).await.unwrap();
    let open = async || {
        let nodes = bk.admin().open_nodes().map_ok(|it| (it.path.to_string(), it.can_be_closed));
        nodes.try_collect::<Vec<_>>().await.unwrap()
    };
    assert_eq!(open().await, [(layout.clone(), true), (cookies, false), (team.clone(), false)]);

    // Under this ACL, the user `app` could no longer close the ledgers that it creates.
    let app = Acl::new(Permissions::CREATE | Permissions::READ, user("app"));
    site.admin.set_acl(root, vec![admin.clone(), app]).await.unwrap();
    assert_eq!(bk.admin().close_nodes().await.unwrap(), 0);
    site.admin.set_acl(root, vec![admin.clone()]).await.unwrap();
    assert_eq!(bk.admin().close_nodes().await.unwrap(), 1);
    assert_eq!(site.admin.get_acl(&layout).await.unwrap().0, [admin, reader]);
    assert_eq!(site.admin.get_acl(&team).await.unwrap().0, Acl::open());
}
