//! The diagnosis of ZooKeeper and of cookies. That of bookies is in `lifecycle` and `retirement`.

use std::time::Duration;

use curator_test::{PATIENCE, Port, ScratchDir, ZooKeeper, eventually};
use ledger_client::admin::{AdminError, Cookie, Doctor, Finding, Safety, Severity};
use ledger_client::curator_framework::{Acl, Auth, Identity, Permissions};
use ledger_client::{Curator, Error};

use super::{assert_refused, codes, doctor_of, empty_cluster};
use crate::support::{SHORT, patient};

/// Waits for a diagnosis, as servers take time to notice what has happened to their peers.
async fn expect(doctor: &Doctor, expected: &[&str]) {
    eventually(&format!("the findings are {expected:?}"), async || codes(doctor).await == expected)
        .await;
}

#[tokio::test]
async fn an_ensemble_is_diagnosed_as_it_falls_apart() {
    // The harness needs `srvr`, which ZooKeeper always allows. The doctor does not use it.
    let zookeeper =
        ZooKeeper::builder().servers(3).property("4lw.commands.whitelist", "srvr").start().await;
    assert!(zookeeper.server(0).command("ruok").await.unwrap().contains("not in the whitelist"));
    let doctor = Doctor::new().connect_string(zookeeper.connect_string()).request_timeout(SHORT);
    expect(&doctor, &[]).await;

    let (first, last) = (zookeeper.follower().await, zookeeper.leader().await);
    first.kill();
    expect(&doctor, &["server-unreachable"]).await;
    let diagnosis = doctor.clone().request_timeout(PATIENCE).run().await.unwrap();
    assert_eq!((diagnosis.severity(), diagnosis.passed.len()), (Some(Severity::Warning), 2));
    assert!(diagnosis.findings[0].to_string().contains(&first.connect_string()));

    zookeeper.servers().find(|server| ![first, last].contains(server)).unwrap().kill();
    let doctor = doctor.ledger_uri(format!("zk://{}/ledgers", zookeeper.connect_string()));
    expect(
        &doctor,
        &["no-quorum", "server-not-serving", "server-unreachable", "server-unreachable"],
    )
    .await;

    last.pause();
    let doctor = doctor.request_timeout(SHORT / 4);
    expect(
        &doctor,
        &["no-server", "server-unreachable", "server-unreachable", "server-unreachable"],
    )
    .await;
}

#[tokio::test]
async fn a_read_only_server_is_no_quorum() {
    let zookeeper = ZooKeeper::builder().servers(2).read_only_mode().start().await;
    zookeeper.leader().await.kill();
    let doctor = Doctor::new().connect_string(zookeeper.connect_string()).request_timeout(SHORT);
    expect(&doctor, &["no-quorum", "server-read-only", "server-unreachable"]).await;
}

#[tokio::test]
async fn a_server_at_its_limit_of_connections_is_not_taken_for_a_stopped_one() {
    let zookeeper = ZooKeeper::builder().property("maxClientCnxns", 3).start().await;
    let mut hoard = Vec::new();
    for _ in 0..3 {
        let session = Curator::builder(zookeeper.connect_string()).session_timeout(PATIENCE);
        hoard.push(session.connection_timeout(PATIENCE).connect().await.unwrap());
    }
    let doctor =
        Doctor::new().connect_string(zookeeper.connect_string()).request_timeout(SHORT / 2);
    // How soon the hang-up comes varies from one connection to the next.
    let runs = futures::future::join_all((0..8).map(|_| codes(&doctor))).await;
    assert!(!runs.concat().contains(&"server-unreachable"), "{runs:?}");
    expect(&doctor, &["no-server", "server-full"]).await;
    hoard[0].close().await;
    hoard[1].close().await;
    expect(&doctor, &[]).await;
}

#[tokio::test]
async fn mistakes_in_the_addresses_and_credentials_are_named() {
    let (cluster, servers) = (empty_cluster().await, ZooKeeper::shared().await.connect_string());
    let doctor = Doctor::new().request_timeout(PATIENCE).ensemble_size(0);
    assert_eq!(
        codes(&doctor.clone().connect_string(format!("{servers}/absent"))).await,
        ["chroot-missing"]
    );
    let flat = doctor.clone().ledger_uri(cluster.uri().replace("hierarchical", "flat"));
    assert_eq!(codes(&flat).await, ["layout-mismatch"]);
    let stranger =
        |server: &str| Ok::<_, Error>(Curator::builder(server).auth(Auth::new("unknown", "x")));
    let rejected = doctor.clone().connect_string(&servers);
    let findings = tokio::spawn(async move { rejected.run_with(stranger).await })
        .await
        .unwrap()
        .unwrap()
        .findings;
    assert!(
        matches!(findings[..], [Finding::ServerRejects { .. }, Finding::NoServer { .. }]),
        "{findings:?}"
    );

    let bk = patient().connect(&cluster.uri()).await.unwrap();
    let doctor = doctor.ledger_uri(cluster.uri());
    bk.admin().disable_autorecovery().await.unwrap();
    assert_eq!(codes(&doctor).await, ["autorecovery-disabled"]);
    let closed = vec![Acl::new(Permissions::ADMIN, Identity::ANYONE)];
    bk.zookeeper().set_acl(format!("{}/INSTANCEID", cluster.root()), closed).await.unwrap();
    assert_eq!(codes(&doctor).await, ["check-failed"]);

    for bad in [
        Doctor::new(),
        doctor.clone().ledger_uri("ledgers"),
        doctor.request_timeout(Duration::ZERO),
    ] {
        assert!(matches!(bad.run().await, Err(Error::InvalidArgument(_))));
    }
}

#[tokio::test]
async fn cookies_are_compared_with_the_cluster_and_read_even_without_it() {
    let (cluster, dir) = (empty_cluster().await, ScratchDir::new().unwrap());
    let admin = patient().connect(&cluster.uri()).await.unwrap().admin();
    let (file, ours) = (dir.path().join("VERSION"), admin.root().instance_id().await.unwrap());
    let doctor = doctor_of(&cluster).ensemble_size(0).cookie_file(&file);
    assert_eq!(codes(&doctor).await, ["cookie-unreadable"]);

    let cookie = Cookie::decode(b"3\nb:1\n/journal\n1\t/ledgers\n").unwrap();
    assert_refused!(
        admin.create_cookie(&cookie, Safety::Checked).await,
        AdminError::WrongInstance { .. }
    );
    assert_refused!(
        admin.update_cookie(&cookie, Safety::Forced).await,
        AdminError::NoCookie { .. }
    );
    admin.create_cookie(&cookie, Safety::Forced).await.unwrap();
    for (instance_id, expected) in [
        (ours, vec!["bookie-stopped"]),
        (
            Some("other".into()),
            vec!["bookie-stopped", "instance-id-differs", "instance-id-differs"],
        ),
        (None, vec!["bookie-stopped", "instance-id-missing", "instance-id-missing"]),
    ] {
        let cookie = Cookie { instance_id, ..cookie.clone() };
        assert_refused!(
            admin.create_cookie(&cookie, Safety::Forced).await,
            AdminError::CookieExists { .. }
        );
        admin.update_cookie(&cookie, Safety::Forced).await.unwrap();
        std::fs::write(&file, cookie.encode().unwrap()).unwrap();
        assert_eq!(codes(&doctor).await, expected);
    }

    let nobody = Port::reserve().unwrap();
    let doctor = doctor.ledger_uri(format!("zk://{}/ledgers", nobody.address()));
    let findings = doctor.run().await.unwrap().findings;
    assert!(
        matches!(
            findings[..],
            [
                Finding::ServerUnreachable { .. },
                Finding::NoServer { .. },
                Finding::InstanceIdMissing { .. }
            ]
        ),
        "{findings:?}"
    );
}
