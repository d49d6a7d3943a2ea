use std::fs::{self, File};

use curator_client::Auth;
use curator_client::security::{Pem, Sasl, Tls};
use curator_test::{Framing, Proxy};

use super::{PASSWORD, by_name, identity, reconnect, refused, secured};
use crate::support::{builder, log_to};

#[tokio::test]
async fn no_secret_reaches_logs_errors_or_debug() {
    let super::Secured { zk, authority, .. } = secured().await;
    let own = authority.issue("alice", &[]);
    let log = own.with_extension("log");
    let _logging = log_to(File::create(&log).unwrap());

    let (text, roots) = (fs::read_to_string(&own).unwrap(), Pem::file(authority.file()));
    let tls = Tls::mutual(roots.clone(), Pem::text(&*text), Pem::file(&own)).unwrap();
    let proxy = Proxy::start(zk.server(0).secure_address(), Framing::Raw);
    let base = builder(by_name(proxy.address())).tls(tls).auth(Auth::digest("bob", "battery"));
    let right = base.clone().sasl(Sasl::digest_md5("alice", PASSWORD));
    let mut shown = format!("{right:#?}");
    let client = right.connect().await.unwrap();
    fs::write(&own, text.replace("PRIVATE KEY-----\n", "PRIVATE KEY")).unwrap();
    reconnect(&client, &proxy).await;
    assert_eq!(identity(&client, "sasl").await.unwrap(), "alice");
    shown += &format!("{client:?} {:?} {:?}", client.settings(), client.session());

    let errors = [
        refused(base.sasl(Sasl::digest_md5("alice", "staple")), "password").await,
        Tls::mutual(roots.clone(), Pem::text(&*text), Pem::file(&own)).unwrap_err(),
        Tls::mutual(roots, Pem::text(&*text), Pem::file(&text)).unwrap_err(),
    ];
    shown.extend(errors.map(|error| format!("{error} {error:?}")));
    shown += &fs::read_to_string(log).unwrap();
    assert!(shown.contains("keeping the TLS") && shown.contains("refused the client"), "{shown}");
    let key = text.lines().skip_while(|line| !line.contains("PRIVATE")).skip(1).take(2);
    for secret in key.chain([PASSWORD, "battery", "staple", "response=", "rspauth"]) {
        let as_numbers = format!("{:?}", secret.as_bytes()).replace(['[', ']'], "");
        assert!(!shown.contains(secret) && !shown.contains(&as_numbers), "{secret} in {shown}");
    }
}
