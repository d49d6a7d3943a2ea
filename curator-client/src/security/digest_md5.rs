//! The client of DIGEST-MD5 (RFC 2831), with authentication only and no security layer.

use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use super::refusal;
use super::step::Step;
use crate::Result;

/// The RFC's limit.
const MAX_CHALLENGE_BYTES: usize = 2048;

pub(super) struct Login {
    pub(super) user: String,
    pub(super) password: String,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

pub(super) struct Exchange {
    login: Arc<Login>,
    uri: &'static str,
    own_nonce: String,
    /// The digest with which the server must prove that it knows the password. `None` until we have
    /// answered its challenge.
    proof: Option<String>,
}

impl Exchange {
    pub(super) fn new(login: Arc<Login>, uri: &'static str) -> Result<Self> {
        let mut nonce = [0; 24];
        getrandom::fill(&mut nonce)
            .map_err(|error| refusal(format!("the system gives no random numbers: {error}")))?;
        Ok(Self { login, uri, own_nonce: BASE64_STANDARD.encode(nonce), proof: None })
    }

    pub(super) fn step(&mut self, token: &[u8]) -> Result<Step> {
        let fields = Fields::parse(token)
            .ok_or_else(|| refusal("the server's SASL token is not one of DIGEST-MD5"))?;
        let Some(proof) = &self.proof else { return self.respond(&fields).map(Step::Send) };
        match fields.get("rspauth") {
            Some(given) if given.as_bytes().ct_eq(proof.as_bytes()).into() => Ok(Step::Done),
            _ => Err(refusal("the server did not prove that it knows the SASL password")),
        }
    }

    fn respond(&mut self, challenge: &Fields) -> Result<Vec<u8>> {
        let Self { login, uri, own_nonce, .. } = &*self;
        let nonce = challenge.get("nonce");
        let nonce =
            nonce.ok_or_else(|| refusal("the server's DIGEST-MD5 challenge has no nonce"))?;
        if !challenge.get("qop").unwrap_or("auth").split(',').any(|qop| qop.trim() == "auth") {
            return Err(refusal("the server demands a SASL security layer; use TLS for that"));
        }
        let realm = challenge.get("realm").unwrap_or_default();

        let secret = [&*login.user, realm, &login.password].map(hashed_form).join(&b':');
        let session =
            Md5::new_with_prefix(Md5::digest(secret)).chain_update(format!(":{nonce}:{own_nonce}"));
        let session = session.finalize();
        let digest = |method: &str| {
            let request = Md5::digest(format!("{method}:{uri}"));
            let all = format!("{session:x}:{nonce}:00000001:{own_nonce}:auth:{request:x}");
            format!("{:x}", Md5::digest(all))
        };
        let quoted = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"");
        // Every Java server offers UTF-8.
        let response = format!(
            "charset=utf-8,username=\"{}\",realm=\"{}\",nonce=\"{}\",nc=00000001,\
             cnonce=\"{own_nonce}\",digest-uri=\"{uri}\",response={},qop=auth",
            quoted(&login.user),
            quoted(realm),
            quoted(nonce),
            digest("AUTHENTICATE"),
        );
        self.proof = Some(digest(""));
        Ok(response.into_bytes())
    }

    pub(super) fn why_refused(&self) -> String {
        match self.proof {
            Some(_) => {
                format!("the server refused the SASL user {:?} or its password", self.login.user)
            }
            None => "the server does not offer SASL with DIGEST-MD5".into(),
        }
    }
}

/// Text is hashed as Latin-1 if it can be, and as UTF-8 otherwise.
fn hashed_form(text: &str) -> Vec<u8> {
    text.chars().map(u8::try_from).collect::<Result<_, _>>().unwrap_or_else(|_| text.into())
}

/// A list of `name=value` or `name="value"`, separated by commas.
struct Fields(Vec<(String, String)>);

impl Fields {
    fn parse(token: &[u8]) -> Option<Self> {
        let text = str::from_utf8(token).ok().filter(|text| text.len() <= MAX_CHALLENGE_BYTES)?;
        let (mut fields, mut field) = (Vec::new(), String::new());
        let (mut chars, mut is_quoted) = (text.chars().chain([',']), false);
        while let Some(c) = chars.next() {
            match c {
                '"' => is_quoted = !is_quoted,
                '\\' if is_quoted => field.push(chars.next()?),
                ',' if !is_quoted && field.is_empty() => {}
                ',' if !is_quoted => {
                    let (name, value) = field.split_once('=')?;
                    fields.push((name.to_ascii_lowercase(), value.to_owned()));
                    field.clear();
                }
                _ if !is_quoted && c.is_ascii_whitespace() => {}
                _ => field.push(c),
            }
        }
        (!is_quoted).then_some(Self(fields))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|field| field.0 == name).map(|field| field.1.as_str())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    // The values of the example in section 4 of the RFC.
    const CHALLENGE: &[u8] =
        br#"realm="elwood.innosoft.com", nonce="OA6MG9tEQGm2hh",qop="auth-int, auth",,charset=utf-8"#;
    const PROOF: &[u8] = b"rspauth=ea40f60335c427b5527b84dbabcdfffd";

    fn exchange() -> Exchange {
        let login = Arc::new(Login { user: "chris".into(), password: "secret".into() });
        let exchange = Exchange::new(login, "imap/elwood.innosoft.com").unwrap();
        Exchange { own_nonce: "OA6MHXh6VqTrRk".into(), ..exchange }
    }

    #[test]
    fn the_example_of_the_rfc_gives_its_response_and_proof() {
        let mut exchange = exchange();
        let Step::Send(response) = exchange.step(CHALLENGE).unwrap() else { panic!() };
        let response = Fields::parse(&response).unwrap();
        assert_eq!(response.get("response"), Some("d388dad90d4bbd760a152321f2143af7"));
        assert_eq!(exchange.step(PROOF).unwrap(), Step::Done);
    }

    #[test]
    fn no_part_of_the_proof_will_do() {
        for length in 0..PROOF.len() {
            let mut exchange = exchange();
            exchange.step(CHALLENGE).unwrap();
            assert!(exchange.step(&PROOF[..length]).is_err(), "{length}");
        }
    }

    #[test]
    fn a_security_layer_is_refused() {
        let error = exchange().step(br#"nonce="n",qop="auth-conf""#).unwrap_err();
        assert!(error.to_string().contains("security layer"), "{error}");
    }

    proptest! {
        #![proptest_config(curator_test::proptest_config(256))]

        #[test]
        fn no_first_token_ends_the_exchange(token in r#"(nonce=|rspauth=|[",\\= aé]){0,12}"#) {
            prop_assert!(!matches!(exchange().step(token.as_bytes()), Ok(Step::Done)));
        }
    }
}
