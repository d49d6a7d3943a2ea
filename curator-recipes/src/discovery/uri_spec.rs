//! Templates for an instance's URI.

use std::net::Ipv6Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::ServiceInstance;
use crate::{Error, ErrorKind, Result};

/// A template for an instance's URI, with variables in braces.
///
/// ```
/// # use curator_recipes::discovery::{ServiceInstance, UriSpec};
/// let spec: UriSpec = "{scheme}://{address}:{port}/{name}".parse()?;
/// assert_eq!(spec.build(&ServiceInstance::new("billing", "::1", 80)), "http://[::1]:80/billing");
/// # curator_recipes::Result::<()>::Ok(())
/// ```
///
/// The variables are `scheme` (`https` if there is a TLS port, else `http`), `name`, `id`,
/// `address`, `port`, `ssl-port`, `registration-time-utc` and `service-type`. Write `{[}` and `{]}`
/// for literal braces. A variable that is unknown or has no value is replaced by nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UriSpec {
    #[serde(default)]
    parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Part {
    value: String,
    #[serde(default)]
    variable: bool,
}

impl UriSpec {
    /// The default spec, for an instance that has no spec of its own.
    pub(super) fn plain(instance: &ServiceInstance) -> Self {
        let spec = match (instance.ssl_port, instance.port) {
            (Some(_), _) => "https://{address}:{ssl-port}",
            (None, Some(_)) => "http://{address}:{port}",
            (None, None) => "http://{address}",
        };
        spec.parse().expect("the braces match")
    }

    /// The URI of `instance`. Unlike in Java, an IPv6 address after `//` or `@` gets its brackets.
    pub fn build(&self, instance: &ServiceInstance) -> String {
        self.build_with(instance, &[])
    }

    /// As [`build`](Self::build), with more variables, which take precedence.
    pub fn build_with(&self, instance: &ServiceInstance, variables: &[(&str, &str)]) -> String {
        let mut uri = String::new();
        for Part { value, variable } in &self.parts {
            if !variable {
                uri.push_str(value);
                continue;
            }
            let given = variables.iter().find(|(name, _)| name == value);
            let text = given.map(|(_, text)| text.to_string()).or_else(|| look_up(value, instance));
            let text = text.unwrap_or_default();
            let is_host = uri.ends_with("//") || uri.ends_with('@');
            match is_host && text.parse::<Ipv6Addr>().is_ok() {
                true => uri.extend(["[", &text, "]"]),
                false => uri.push_str(&text),
            }
        }
        uri
    }
}

fn look_up(variable: &str, instance: &ServiceInstance) -> Option<String> {
    Some(match variable {
        "[" => "{".into(),
        "]" => "}".into(),
        "scheme" => if instance.ssl_port.is_some() { "https" } else { "http" }.into(),
        "name" => instance.name.clone(),
        "id" => instance.id.clone(),
        "address" => instance.address.clone()?,
        "port" => instance.port?.to_string(),
        "ssl-port" => instance.ssl_port?.to_string(),
        "registration-time-utc" => instance.registration_time_utc.to_string(),
        "service-type" => instance.service_type.lower_case().into(),
        _ => return None,
    })
}

impl FromStr for UriSpec {
    type Err = Error;

    fn from_str(spec: &str) -> Result<Self> {
        let mut parts = Vec::new();
        let mut variable = false;
        for piece in spec.trim().split_inclusive(['{', '}']) {
            let value = piece.strip_suffix(if variable { '}' } else { '{' });
            let ends_in_brace = value.is_some();
            let value = value.unwrap_or(piece);
            if value.ends_with(['{', '}']) {
                return Err(unmatched());
            }
            let value = if variable { value.trim() } else { value };
            if !value.is_empty() {
                parts.push(Part { value: value.into(), variable });
            }
            variable ^= ends_in_brace;
        }
        if variable { Err(unmatched()) } else { Ok(Self { parts }) }
    }
}

/// The message does not quote the spec, because the spec may hold a password.
fn unmatched() -> Error {
    let detail = "the braces of the URI spec do not match; write `{[}` and `{]}` for literal ones";
    Error::not_sent(ErrorKind::InvalidArgument, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(spec: &str, address: &str, expected: &str) {
        let instance = ServiceInstance::new("billing", address, 80);
        let uri = spec.parse::<UriSpec>().unwrap().build_with(&instance, &[("name", "other")]);
        assert_eq!(uri, expected);
    }

    #[test]
    fn variables_are_filled_in() {
        check(" {scheme}://{ address }:{port}/{name}\r\n", "host", "http://host:80/other");
        check("{[}{service-type}{]}{ssl-port}{unknown}{}", "host", "{dynamic}");
        check("//{address}:{port}/{address}", "::1", "//[::1]:80/::1");
        check("//[{address}]", "::1", "//[::1]");
        check("//{address}", "[::1]", "//[::1]");
    }

    #[test]
    fn braces_must_match() {
        for spec in ["{", "}", "{a", "a}", "{{a}}", "{a}}", "{a{b}"] {
            assert_eq!(spec.parse::<UriSpec>().unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    }
}
