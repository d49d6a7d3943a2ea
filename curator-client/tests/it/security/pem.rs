//! Files as `openssl` and `keytool` write them, and as people then save them.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use curator_client::ErrorKind;
use curator_client::security::{Pem, Tls};
use curator_test::{ScratchDir, ZooKeeper, java};

use super::tls::secure;
use super::{identity, secured};

fn run(mut tool: Command, dir: &Path, arguments: &str) {
    let output = tool.args(arguments.split(' ')).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{arguments}: {output:?}");
}

fn openssl(dir: &Path, arguments: &str) {
    run(Command::new("openssl"), dir, arguments);
}

const NEW_EC_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

#[tokio::test]
async fn keys_and_chains_from_openssl_are_accepted_by_a_server() {
    let scratch = ScratchDir::new().unwrap();
    let (dir, authority) = (scratch.path(), &secured().await.authority);
    let by_root = "-CA root.pem -CAkey root.key -addext basicConstraints=critical,CA:TRUE";
    for (name, signer) in [("root", "-days 9"), ("middle", by_root)] {
        let files = format!("-subj /CN={name} -keyout {name}.key -out {name}.pem");
        openssl(dir, &format!("req -x509 {NEW_EC_KEY} {files} {signer}"));
    }
    let zk = ZooKeeper::builder().tls(authority);
    let zk = zk.property("ssl.trustStore.location", dir.join("root.pem").display()).start().await;
    let read = |name| fs::read_to_string(dir.join(name)).unwrap();

    for (make_key, label) in [
        ("genrsa -traditional -out key 2048", "RSA PRIVATE KEY"),
        ("genrsa -out key 2048", "PRIVATE KEY"),
        ("ecparam -genkey -name prime256v1 -out key", "EC PRIVATE KEY"),
        ("ecparam -genkey -name secp384r1 -out key", "EC PRIVATE KEY"),
        ("genpkey -algorithm ed25519 -out key", "PRIVATE KEY"),
    ] {
        openssl(dir, make_key);
        assert!(read("key").contains(&format!("BEGIN {label}")));
        openssl(dir, "req -new -key key -subj /CN=alice -out request");
        openssl(dir, "x509 -req -in request -CA middle.pem -CAkey middle.key -out own");
        for order in [["key", "own", "middle.pem"], ["root.pem", "middle.pem", "own"]] {
            let chain = Pem::text(order.map(read).concat());
            let tls = Tls::mutual(Pem::file(authority.file()), chain, Pem::file(dir.join("key")));
            let client = secure(&zk, tls.unwrap()).connect().await.unwrap();
            assert_eq!(identity(&client, "x509").await.unwrap(), "CN=alice", "{make_key}");
        }
    }
}

#[tokio::test]
async fn untidy_text_works_like_the_tidy_form() {
    let super::Secured { zk, authority, .. } = secured().await;
    let forms: [fn(String) -> Vec<u8>; 10] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("Bag Attributes\n  friendlyName: zoë\n{text}\nthe end").into(),
        |text| text.replace('\n', " \n\n\t").into(),
        |text| text.replace('\n', " ").into(),
        |text| text.replace('\n', "\\n").into(),
        |text| text.replace("-----\n-----", "----------").into(),
        |text| text.trim().to_owned().into(),
    ];
    let own = authority.issue("alice", &[]);
    for form in forms {
        let saved = |file: &Path| Pem::text(form(fs::read_to_string(file).unwrap()));
        let tls = Tls::mutual(saved(&authority.file()), saved(&own), saved(&own)).unwrap();
        let client = secure(zk, tls).connect().await.unwrap();
        assert_eq!(identity(&client, "x509").await.unwrap(), "CN=alice");
    }
}

#[tokio::test]
async fn one_pipe_can_hold_both_the_chain_and_the_key() {
    let super::Secured { zk, authority, .. } = secured().await;
    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&fs::read(authority.issue("alice", &[])).unwrap()).unwrap();
    drop(writer);
    let both = Pem::file(format!("/dev/fd/{}", pipe.as_raw_fd()));
    let tls = Tls::mutual(Pem::file(authority.file()), both.clone(), both).unwrap();
    let client = secure(zk, tls).connect().await.unwrap();
    assert_eq!(identity(&client, "x509").await.unwrap(), "CN=alice");
}

#[test]
fn unusable_files_are_named_with_their_flaw() {
    let scratch = ScratchDir::new().unwrap();
    let dir = scratch.path();
    openssl(dir, &format!("req -x509 {NEW_EC_KEY} -subj /CN=alice -keyout key -out own"));
    openssl(dir, "pkey -in key -aes128 -passout pass:secret -out encrypted");
    openssl(dir, "ec -in key -aes128 -passout pass:secret -out encrypted-sec1");
    openssl(dir, "pkcs12 -export -inkey key -in own -passout pass:secret -out p12");
    openssl(dir, "x509 -in own -outform der -out der");
    openssl(dir, "pkey -in key -outform der -out key-der");
    openssl(dir, "ecparam -genkey -name prime256v1 -out other");
    openssl(dir, "ecparam -genkey -name secp521r1 -out p521");
    let import = "-importcert -noprompt -file own -storetype jks -storepass secret -keystore jks";
    run(java::tool("keytool"), dir, import);
    let read = |name| fs::read(dir.join(name)).unwrap();
    fs::write(dir.join("empty"), "\n").unwrap();
    fs::write(dir.join("cut"), [&read("key")[..], &read("own")[..200]].concat()).unwrap();
    fs::write(dir.join("two"), [read("key"), read("other")].concat()).unwrap();
    fs::write(dir.join("huge"), vec![b' '; 5 << 20]).unwrap();

    let file = |name| Pem::file(dir.join(name));
    for (key, flaw) in [
        ("absent", "cannot be read"),
        ("encrypted", "an encrypted key"),
        ("encrypted-sec1", "an encrypted key"),
        ("p12", "a PKCS#12 key store"),
        ("jks", "a Java key store"),
        ("der", "is DER"),
        ("key-der", "is DER"),
        ("own", "holds no private key"),
        ("other", "holds no certificate for the key"),
        ("p521", "P-256, P-384"),
        ("empty", "is empty"),
        ("cut", "cut short"),
        ("two", "more than one private key"),
        ("huge", "limit of 4 MiB"),
    ] {
        let error = Tls::mutual(file("own"), file("own"), file(key)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        let text = error.to_string();
        assert!(text.contains(flaw) && text.contains(&format!("/{key}\"")), "{key}: {text}");
    }
    let error = Tls::new(file("key")).unwrap_err().to_string();
    assert!(error.contains("holds no certificate") && error.contains("PRIVATE KEY"), "{error}");
}
