//! The framework and Java Curator's read what the other writes.

use curator_recipes::schema::SchemaSet;
use curator_recipes::{Acl, Auth, CreateMode, Curator, ErrorKind, Identity, Permissions, ops};
use curator_test::ZooKeeper;
use tests::JavaPeer;

#[tokio::test]
async fn each_side_reads_what_the_other_writes() {
    let server = ZooKeeper::shared().await;
    let namespace = format!("{}/app", &server.unique_path()[1..]);
    let address = server.connect_string();
    let mut java = JavaPeer::start("FrameworkPeer", &[&address, &namespace, "java:beans"]).await;
    let builder = Curator::builder(&address).namespace(&namespace);
    let zk = builder.auth(Auth::digest("rust", "crab")).connect().await.unwrap();

    namespaces(&zk, &mut java).await;
    compression(&zk, &mut java).await;
    acls(&zk, &mut java).await;
    protection(&zk, &mut java).await;
    schemas(&mut java).await;
}

async fn namespaces(zk: &Curator, java: &mut JavaPeer) {
    zk.create("/from/rust").data("grüß").with_parents().await.unwrap();
    assert_eq!(java.call(&["get", "/from/rust"]).await, "grüß");
    assert_eq!(java.call(&["get", "/from"]).await, "");
    java.call(&["create", "/to/rust", "ünï"]).await;
    assert_eq!(zk.get("/to/rust").await.unwrap().data, "ünï");
    java.call(&["create-null", "/null"]).await;
    assert_eq!(zk.get("/null").await.unwrap().data, "");
}

async fn compression(zk: &Curator, java: &mut JavaPeer) {
    let long: String = (0..20_000).map(|number| format!("{number} ")).collect();
    for (index, text) in ["", "short", &long].into_iter().enumerate() {
        let (ours, theirs) = (format!("/ours-{index}"), format!("/theirs-{index}"));
        zk.create(&ours).data(text).compressed().await.unwrap();
        assert_eq!(java.call(&["get-decompressed", &ours]).await, text);
        java.call(&["create-compressed", &theirs, text]).await;
        assert_eq!(zk.get(&theirs).decompressed().await.unwrap().data, text);
    }
    zk.transaction().set("/ours-0", "by rust").compressed().commit().await.unwrap();
    assert_eq!(java.call(&["get-decompressed", "/ours-0"]).await, "by rust");
    java.call(&["commit-compressed", "/ours-0", "by java"]).await;
    assert_eq!(zk.get("/ours-0").decompressed().await.unwrap().data, "by java");
}

async fn acls(zk: &Curator, java: &mut JavaPeer) {
    let (rust, beans) = (Identity::digest("rust", "crab"), Identity::digest("java", "beans"));
    let shared = [Acl::creator_only(), vec![Acl::new(Permissions::READ, beans.clone())]].concat();
    zk.create("/for-java").data("read me").acl(shared).await.unwrap();
    assert_eq!(java.call(&["get", "/for-java"]).await, "read me");
    assert_eq!(java.call(&["acl", "/for-java"]).await, "31 rust,1 java");
    assert!(java.try_call(&["set", "/for-java", ""]).await.unwrap_err().contains("NoAuth"));

    java.call(&["create-for", "/for-rust", "and me", "rust:crab"]).await;
    assert_eq!(zk.get("/for-rust").await.unwrap().data, "and me");
    assert_eq!(zk.set("/for-rust", "").await.unwrap_err().kind(), ErrorKind::NoAuth);
    let admin = Curator::builder(ZooKeeper::shared().await.connect_string());
    let admin = admin.namespace(zk.namespace().as_str()).auth(Auth::digest("java", "beans"));
    let (acl, _) = admin.connect().await.unwrap().get_acl("/for-rust").await.unwrap();
    assert_eq!(acl, [Acl::new(Permissions::ALL, beans), Acl::new(Permissions::READ, rust)]);
}

async fn protection(zk: &Curator, java: &mut JavaPeer) {
    let ours = zk.create("/p/n-").mode(CreateMode::PersistentSequential).protected();
    let ours = ours.with_parents().await.unwrap().path;
    assert_eq!(java.call(&["unprotected", ours.name()]).await, "n-0000000000");
    let theirs = java.call(&["create-protected", "/p/n-"]).await;
    assert_eq!(ops::unprotected_name(theirs.strip_prefix("/p/").unwrap()), "n-0000000001");
}

async fn schemas(java: &mut JavaPeer) {
    let json = r#"[
      {"name": "any", "path": "/a/[^/]+", "isRegex": true, "ephemeral": "must", "canBeDeleted": true},
      {"name": "later", "path": "/a/.*", "isRegex": "true", "metadata": {"n": 1}},
      {"name": "exact", "path": "/a/b/", "ephemeral": "Cannot"}
    ]"#;
    let schemas = SchemaSet::from_json(json).unwrap();
    for (path, name, ephemeral, deletable) in [
        ("/a/b", "exact", "Cannot", false),
        ("/a/c", "any", "Must", true),
        ("/a/c/d", "later", "Can", false),
    ] {
        let theirs = java.call(&["schema", json, path]).await;
        assert_eq!(theirs, format!("{name} {} {deletable}", ephemeral.to_uppercase()));
        let ours = schemas.for_path(path).unwrap().to_string();
        assert!(ours.starts_with(name) && ours.contains(&format!("ephemeral: {ephemeral},")));
        assert!(ours.ends_with(&format!("deleted: {deletable}\n")));
    }
}
