//! Rules for paths.

use std::error::Error as _;

use curator_framework::schema::{Allowance, Schema, SchemaSet, Validator};

use crate::support::*;

on_both_drivers!(every_builder_obeys_the_rules);

const JSON: &str = r#"[
  {"name": "config", "path": "/config", "documentation": "Digits only", "schemaValidator": "digits",
   "ephemeral": "cannot", "sequential": "CANNOT", "metadata": {"owner": "ops", "tier": 1}},
  {"name": "members", "path": "/members/.*", "isRegex": true, "canBeDeleted": true,
   "ephemeral": "must", "sequential": "must", "watched": "must"},
  {"name": "leader", "path": "/members/leader/", "watched": "cannot"},
  {"name": "rest", "path": "/members|/members/.*|/tree", "isRegex": "true", "canBeDeleted": true},
  {"name": "kept", "path": "/tree/[a-z]+", "isRegex": true}
]"#;

fn digits(name: &str) -> Option<Validator> {
    let validator = Validator::new(|content| {
        if content.acl.is_some_and(|acl| acl != Acl::open()) {
            return Err("the ACL must be open".into());
        }
        let is_valid = content.data.is_none_or(|data| data.iter().all(u8::is_ascii_digit));
        is_valid.then_some(()).ok_or_else(|| "not a number".into())
    });
    (name == "digits").then_some(validator)
}

#[track_caller]
fn forbidden<T: std::fmt::Debug>(result: Result<T>, rule: &str) -> Error {
    let error = not_sent(result, ErrorKind::SchemaViolation);
    assert!(error.to_string().contains(rule), "{error}");
    error
}

async fn every_builder_obeys_the_rules(site: Site) {
    let schemas = SchemaSet::from_json_with(JSON, digits).unwrap().strict();
    let zk = site.builder().schemas(schemas).compress_all().connect().await.unwrap();

    forbidden(zk.create("/config").mode(CreateMode::Ephemeral).await, "cannot be ephemeral");
    forbidden(
        zk.create("/config").mode(CreateMode::PersistentSequential).await,
        "cannot be sequential",
    );
    forbidden(zk.create("/members/a").await, r#"schema "members": the node must be ephemeral"#);
    forbidden(zk.ensure_path("/members/a").await, "must be ephemeral");
    forbidden(zk.create("/members/a").mode(CreateMode::Ephemeral).await, "must be sequential");
    let error = forbidden(zk.create("/config").data("x").await, "not valid");
    assert_eq!(error.source().unwrap().to_string(), "not a number");
    forbidden(zk.set("/config", "x").await, "not valid");
    forbidden(zk.set_acl("/config", anyone(Permissions::READ)).await, "not valid");
    forbidden(zk.delete("/config").guaranteed().await, "cannot be deleted");
    forbidden(zk.get("/config/below").await, "no schema has this path");

    forbidden(zk.get("/members/a").await, "must be watched");
    forbidden(zk.exists("/members/a").await, "must be watched");
    forbidden(zk.children("/members/a").await, "must be watched");
    forbidden(zk.get_many(["/members/a"]).await, "must be watched");
    forbidden(zk.children_many(["/members/a"]).await, "must be watched");
    forbidden(zk.get("/members/leader").watched().await, "cannot be watched");
    forbidden(zk.exists("/members/leader").watched().await, "cannot be watched");
    forbidden(zk.children("/members/leader").watched().await, "cannot be watched");
    forbidden(zk.watcher("/members/leader").await, "cannot be watched");

    let valid = zk.transaction().set("/config", "2");
    for broken in [
        valid.clone().create("/members/a", ""),
        valid.clone().set("/config", "x"),
        valid.clone().delete("/config"),
    ] {
        assert_eq!(forbidden(broken.commit().await, "schema").operation(), Some(1));
    }
    assert_eq!(site.proxy.count(Match::requests().path_contains(&site.namespace)), 0);

    zk.create("/config").data("1").await.unwrap();
    site.if_supported(valid.commit_once().await);
    let member = zk.create("/members/").mode(CreateMode::EphemeralSequential).protected();
    let member = member.with_parents().await.unwrap().path;
    let (_, watch) = zk.exists(&member).watched().await.unwrap();
    zk.delete("/members").recursive().await.unwrap();
    watch.await.unwrap();
    zk.create("/tree/kept").with_parents().await.unwrap();
    forbidden(zk.delete("/tree").recursive().await, "/tree/kept");
    assert_eq!(names(&zk, "/tree").await, ["kept"]);
    let errors = zk.background_errors();
    zk.close().await;
    assert_eq!(errors.count().await, 0);
}

#[tokio::test]
async fn rules_can_be_built_in_code_and_leave_other_paths_free() {
    let site = Site::new().await;
    let schemas = SchemaSet::new([
        Schema::exact("a", "/a")
            .unwrap()
            .can_be_deleted(false)
            .watched(Allowance::Cannot)
            .validator(digits("digits").unwrap()),
        Schema::regex("b", "/b.").unwrap().ephemeral(Allowance::Must).sequential(Allowance::Cannot),
    ]);
    let zk = site.connect(site.builder().schemas(schemas.unwrap())).await;
    forbidden(zk.delete("/a").await, "deleted");
    forbidden(zk.watcher("/a").await, "watched");
    forbidden(zk.set("/a", "x").await, "valid");
    forbidden(zk.create("/b1").await, "ephemeral");
    forbidden(zk.create("/b1").mode(CreateMode::EphemeralSequential).await, "sequential");
    zk.create("/b12").await.unwrap();
    assert_eq!(zk.schemas().named("b").unwrap().path(), "/b.");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let read = |json: &str| SchemaSet::from_json_with(json, digits).unwrap().to_string();
    let expected = "config (path /config)\n  Digits only\n  owner: ops\n  tier: 1\n  \
                    ephemeral: Cannot, sequential: Cannot, watched: Can, can be deleted: false\n";
    assert!(read(JSON).starts_with(expected), "{}", read(JSON));
    assert_eq!(read(&format!("\u{feff}{}\r\n", JSON.replace('\n', "\r\n"))), read(JSON));
}

#[test]
fn a_faulty_file_gets_a_message_that_names_the_cause() {
    for (json, cause) in [
        (r#"{"name": "a"}"#, "not a JSON array"),
        (r#"[{"name": "a", "path": "/a"},]"#, "line 1 column 30"),
        (r#"[{"name": "a", "path": "/a"}, {"name": "b"}]"#, "`path` are required; in schema 2"),
        (r#"[{"name": "a", "path": "/a", "ephemral": "must"}]"#, r#""ephemral" is no field"#),
        (r#"[{"name": "a", "path": "/a", "watched": true}]"#, "`watched` is true, not"),
        (r#"[{"name": "a", "path": "/a", "isRegex": "yes"}]"#, "not true or false"),
        (r#"[{"name": "a", "path": "/a)(", "isRegex": true}]"#, r#"schema "a": "/a)(""#),
        (r#"[{"name": "a", "path": "/a", "schemaValidator": "v"}]"#, r#"no validator called "v""#),
        (r#"[{"name": "a", "path": "/a"}, {"name": "a", "path": "/b"}]"#, "two schemas are called"),
        (
            r#"[{"name": "a", "path": "/a"}, {"name": "b", "path": "/a/"}]"#,
            "two schemas have the path",
        ),
    ] {
        let error = not_sent(SchemaSet::from_json(json), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains(cause), "{json}: {error}");
    }
}
