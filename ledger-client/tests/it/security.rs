//! TLS and SASL to bookies.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use curator_test::{Authority, BookKeeper, BookieSettings, Login, PATIENCE, ZooKeeper, within};
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};
use ledger_client::curator_framework::ErrorKind;
use ledger_client::security::{Pem, Sasl, Tls};
use ledger_client::{Bytes, Curator, DigestType, LedgerClient, LedgerClientBuilder, LedgerWriter};
use tokio::sync::OnceCell;

use crate::support::{append, assert_entries, assert_recovers, patient};

const PASSWORD: &str = "correct horse";

async fn cluster_of(bookie: BookieSettings) -> BookKeeper {
    let cluster = BookKeeper::builder().bookies(0).start(ZooKeeper::shared().await).await;
    cluster.add_bookie(bookie).await;
    cluster
}

/// One bookie that demands SASL and offers mutual TLS.
struct Secured {
    cluster: BookKeeper,
    authority: Authority,
    _login: Login,
}

impl Secured {
    async fn get() -> &'static Self {
        static SECURED: OnceCell<Secured> = OnceCell::const_new();
        let start = async || {
            let authority = Authority::new("trusted");
            let login = Login::digest_md5(&[("alice", PASSWORD), ("bob", PASSWORD)]);
            let bookie = BookieSettings::default().tls(&authority).sasl(&login, "alice");
            Self { cluster: cluster_of(bookie).await, authority, _login: login }
        };
        SECURED.get_or_init(start).await
    }

    fn tls(&self) -> Tls {
        mutual(&self.authority, &self.authority.issue("alice", &[]))
    }
}

fn mutual(authority: &Authority, own: &Path) -> Tls {
    Tls::mutual(Pem::file(authority.file()), Pem::file(own), Pem::file(own)).expect("sound files")
}

fn alice() -> LedgerClientBuilder {
    patient().sasl(Sasl::digest_md5("alice", PASSWORD))
}

/// Connects through a plain ZooKeeper session.
async fn connect(builder: LedgerClientBuilder, uri: &str) -> LedgerClient {
    let uri: ledger_client::MetadataUri = uri.parse().expect("a URI");
    let zk = Curator::builder(uri.hosts.as_str()).connect().await.expect("ZooKeeper is up");
    builder.build_for(&zk, &uri).await.expect("the cluster is up")
}

async fn new_ledger(builder: LedgerClientBuilder, uri: &str) -> (LedgerClient, LedgerWriter) {
    let bk = connect(builder, uri).await;
    let writer = bk.create_ledger().quorum(1, 1, 1).await.expect("a bookie is registered");
    (bk, writer)
}

/// Adds and batch reads go in v2, and recovery in v3.
async fn admitted(builder: LedgerClientBuilder, uri: &str) {
    let (bk, writer) = new_ledger(builder, uri).await;
    append(&writer, 0..50).await.expect("the bookie takes adds");
    assert_recovers(&bk, writer.id(), 50).await;
}

/// Checks that writing, tailing and recovering all end for `cause`, long before any timeout.
async fn refused(builder: LedgerClientBuilder, uri: &str, cause: &str) {
    let shown = format!("{builder:?}");
    let (bk, writer) = new_ledger(builder.request_timeout(2 * PATIENCE), uri).await;
    let reader = bk.open_ledger(writer.id()).await.expect("opening needs no bookie");
    let errors = within("the refusals come", async {
        [
            writer.append("entry").await.err(),
            reader.tail(0).try_next().await.err(),
            bk.open_ledger(writer.id()).recover().await.err(),
        ]
    });
    for error in errors.await {
        let error = error.expect("the client is refused");
        assert!(error.to_string().contains(cause), "expected {cause:?} in: {error}");
        assert!(!format!("{shown} {error} {error:?}").contains(PASSWORD));
    }
}

#[tokio::test]
async fn sasl_works_with_and_without_tls() {
    let secured = Secured::get().await;
    admitted(alice(), &secured.cluster.uri()).await;
    admitted(alice().tls(secured.tls()), &secured.cluster.uri()).await;
}

#[tokio::test]
async fn securing_the_bookies_rules_out_an_implicit_plain_session() {
    let uri = format!("zk://{}/unused", ZooKeeper::shared().await.connect_string());
    let authority = Authority::new("trusted");
    for builder in [alice(), patient().tls(Tls::new(Pem::file(authority.file())).unwrap())] {
        let error = builder.connect(&uri).await.unwrap_err().to_string();
        assert!(error.contains("build_for"), "{error}");
    }
}

#[tokio::test]
async fn wrong_credentials_are_named() {
    let secured = Secured::get().await;
    let uri = &secured.cluster.uri();
    let user = |name, password| patient().sasl(Sasl::digest_md5(name, password));
    refused(user("alice", "wrong"), uri, r#"user "alice" or its password"#).await;
    refused(user("alice", "wrong").tls(secured.tls()), uri, "or its password").await;
    refused(user("bob", PASSWORD), uri, "saslJaasClientAllowedIds").await;
    refused(patient(), uri, "it wants authentication").await;
    refused(patient().tls(secured.tls()), uri, "demands SASL").await;
}

#[tokio::test]
async fn wrong_certificates_are_named() {
    let secured @ Secured { authority, cluster, .. } = Secured::get().await;
    let stranger = Authority::new("stranger");
    for (tls, cause) in [
        (mutual(&stranger, &authority.issue("alice", &[])), "certificate is not signed by"),
        (secured.tls().with_server_name("other.test").unwrap(), "not valid for name"),
        (Tls::new(Pem::file(authority.file())).unwrap(), "demands a client certificate"),
        (mutual(authority, &authority.issue_expired("alice", &[])), "certificate expired"),
        (mutual(authority, &stranger.issue("alice", &[])), "may not trust the issuer"),
    ] {
        refused(alice().tls(tls), &cluster.uri(), cause).await;
    }
}

#[tokio::test]
async fn servers_without_tls_or_sasl_are_not_used_in_clear() {
    let (uri, authority) = (&BookKeeper::shared().await.uri(), Authority::new("any"));
    let tls = Tls::new(Pem::file(authority.file())).unwrap();
    refused(patient().tls(tls.clone()), uri, "does not offer TLS").await;
    refused(alice(), uri, "does not offer SASL").await;
    admitted(alice().allow_bookies_without_sasl(), uri).await;

    let zk = Curator::builder(ZooKeeper::shared().await.connect_string());
    let zk = zk.connection_timeout(PATIENCE);
    for zk in [zk.clone().tls(tls), zk.sasl(Sasl::digest_md5("alice", PASSWORD))] {
        assert_eq!(zk.connect().await.unwrap_err().kind(), ErrorKind::Authentication);
    }
}

#[tokio::test]
async fn roles_are_checked_and_a_misnamed_bookie_is_replaced() {
    let authority = Authority::new("trusted");
    let bookie = BookieSettings::default()
        .tls(&authority)
        .property("bookieAuthProviderFactoryClass", "org.apache.bookkeeper.tls.BookieAuthZFactory")
        .property("authorizedRoles", "writer");
    let cluster = cluster_of(bookie.clone()).await;
    let role = |role| patient().tls(mutual(&authority, &authority.issue_role(role)));
    let uri = &cluster.uri();
    refused(role("guest"), uri, "authorizedRoles").await;
    refused(patient(), uri, "it wants authentication").await;

    let (bk, writer) = new_ledger(role("writer"), uri).await;
    append(&writer, 0..10).await.unwrap();
    cluster.bookie(0).stop().await;
    cluster.bookie(0).start().await;
    append(&writer, 10..20).await.unwrap();
    assert_recovers(&bk, writer.id(), 20).await;

    // Its certificate is for the name that resolves to this address.
    let misnamed = cluster.add_bookie(bookie.property("advertisedAddress", "127.0.0.1")).await;
    let bk = connect(role("writer"), uri).await;
    let both = bk.create_ledger().quorum(2, 2, 2).await.unwrap();
    let error = both.append("entry").await.unwrap_err().to_string();
    assert!(error.contains(r#"not valid for name "127.0.0.1""#), "{error}");
    loop {
        let (_bk, writer) = new_ledger(role("writer"), uri).await;
        let member = || writer.metadata().fragments()[0].ensemble[0].to_string();
        if member() == misnamed.id() {
            append(&writer, 0..10).await.unwrap();
            assert_ne!(member(), misnamed.id());
            break assert_entries(writer.reader().read(..), 0..10).await;
        }
    }
}

/// BookKeeper #4404. The dummy digest leaves it to this test to notice a wrong byte.
#[tokio::test]
async fn v2_over_tls_under_load_corrupts_nothing() {
    const ENTRIES: u64 = 2000;
    // Sizes lie on both sides of a TLS record's, and some are far above.
    let payload = |seed: u64| -> Bytes {
        let mut random = fastrand::Rng::with_seed(seed);
        let limit = [1 << 20, 40_000, 300]
            [usize::from(!seed.is_multiple_of(499)) + usize::from(!seed.is_multiple_of(9))];
        let mut bytes = vec![0; random.usize(..limit)];
        random.fill(&mut bytes);
        bytes.into()
    };
    let secured = Secured::get().await;
    let log = secured.authority.file().with_extension("log");
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    // With a single subscriber, `tracing` lets other threads switch its events off.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let logger = logger.with_writer(Arc::new(File::create(&log).unwrap())).finish();
    let _logging = tracing::subscriber::set_default(logger);
    let bk = connect(alice().tls(secured.tls()), &secured.cluster.uri()).await;
    let one_ledger = async |number: u64| {
        let writer = bk.create_ledger().quorum(1, 1, 1).digest(DigestType::Dummy).await.unwrap();
        let seeds = number * ENTRIES..(number + 1) * ENTRIES;
        let reader = bk.open_ledger(writer.id()).await.unwrap();
        let check = async |mut entries: ledger_client::Entries| {
            for seed in seeds.clone() {
                assert!(
                    entries.next().await.unwrap().unwrap().payload() == payload(seed),
                    "{seed}"
                );
            }
        };
        let appends = try_join_all(seeds.clone().map(|seed| writer.append(payload(seed))));
        tokio::join!(appends, check(reader.tail(0))).0.unwrap();
        check(reader.read(..)).await;
    };
    join_all((0..4).map(one_ledger)).await;

    // A broken connection would have been hidden by a retry, or by single reads in v3.
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("Batch(") && !log.contains("no connection"));
    assert!(!log.contains(PASSWORD));
}

#[cfg(feature = "kerberos")]
#[tokio::test]
async fn kerberos_admits_the_allowed_principals() {
    use curator_test::Kdc;
    use ledger_client::security::Kerberos;

    let with = |kerberos| patient().sasl(Sasl::kerberos(kerberos));
    match Kdc::argument().as_deref().and_then(|argument| argument.split_once(' ')) {
        Some(("alice", uri)) => {
            admitted(with(Kerberos::default()), uri).await;
            let other = with(Kerberos::default().service("bob@CURATOR.TEST"));
            refused(other, uri, "refused the Kerberos ticket").await;
        }
        Some((_, uri)) => refused(with(Kerberos::default()), uri, "does not admit").await,
        None => {
            let kdc = Kdc::start(&["alice", "bob", "bookkeeper/localhost"]).await;
            let login = kdc.login("bookkeeper/localhost");
            let bookie = BookieSettings::default().property("advertisedAddress", "localhost");
            let cluster = cluster_of(bookie.sasl(&login, "alice@.*")).await;
            for principal in ["alice", "bob"] {
                kdc.rerun_as(principal, &format!("{principal} {}", cluster.uri())).await;
            }
        }
    }
}
