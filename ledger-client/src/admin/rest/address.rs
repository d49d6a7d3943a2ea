//! Where a bookie's HTTP server is.

use std::net::IpAddr;
use std::str::FromStr;

use hyper::Uri;

use super::{RestClient, RestError};
use crate::{Bookie, BookieAddress, Error};

/// The address of the bookie's HTTP server. A bookie announces the address that it binds, which is
/// `0.0.0.0` by default. The host of the bookie's own address is used then.
pub(super) fn announced_by(bookie: &Bookie) -> Result<BookieAddress, RestError> {
    let http = bookie.endpoints.iter().find(|endpoint| endpoint.protocol == "http");
    let (Some(http), Some(own)) = (http.and_then(|http| http.address.as_ref()), &bookie.address)
    else {
        return Err(RestError::NotAnnounced { bookie: bookie.id.clone() });
    };
    let ip = |address: &BookieAddress| address.host.parse::<IpAddr>().ok();
    let is_local = |address: &BookieAddress| {
        address.host == "localhost" || ip(address).is_some_and(|ip| ip.is_loopback())
    };
    if ip(http).is_some_and(|ip| ip.is_unspecified()) {
        Ok(BookieAddress { host: own.host.clone(), port: http.port })
    } else if is_local(http) && !is_local(own) {
        Err(RestError::OnlyLocal { bookie: bookie.id.clone(), address: http.to_string() })
    } else {
        Ok(http.clone())
    }
}

impl FromStr for RestClient {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let uri: Uri = text.trim().parse().ok()?;
            let is_plain = uri.scheme_str() == Some("http") && !text.contains('@');
            let host = uri.host().filter(|_| is_plain && uri.path() == "/")?;
            Some(BookieAddress {
                host: host.trim_matches(['[', ']']).into(),
                port: uri.port_u16()?,
            })
        };
        parse().map(Self::new).ok_or_else(|| {
            let form = "an HTTP server's address has the form http://host:port";
            Error::InvalidArgument(format!("{form}, with no TLS, login or path"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Endpoint;

    fn found(bookie: &str, host: &str) -> Result<String, RestError> {
        let mut bookie = Bookie::new(bookie.parse().unwrap());
        bookie.endpoints.push(Endpoint {
            id: "httpserver".into(),
            protocol: "http".into(),
            address: Some(BookieAddress { host: host.into(), port: 8080 }),
            auth: Vec::new(),
            extensions: Vec::new(),
        });
        announced_by(&bookie).map(|address| address.to_string())
    }

    #[test]
    fn the_address_is_never_that_of_another_hosts_bookie() {
        assert_eq!(found("b3:3181", "0.0.0.0").unwrap(), "b3:8080");
        assert_eq!(found("[2001:db8::3]:3181", "::").unwrap(), "[2001:db8::3]:8080");
        assert_eq!(found("b3:3181", "admin.b3").unwrap(), "admin.b3:8080");
        assert!(matches!(found("b3:3181", "127.0.0.1"), Err(RestError::OnlyLocal { .. })));
    }

    #[test]
    fn only_a_plain_address_is_taken() {
        for text in ["http://[::1]:80", " http://[::1]:80/\n"] {
            assert_eq!(text.parse::<RestClient>().unwrap().address.to_string(), "[::1]:80");
        }
        for text in ["b:80", "http://b", "https://b:80", "http://b:80/api", "http://a:hunter2@b:80"]
        {
            assert!(!text.parse::<RestClient>().unwrap_err().to_string().contains("hunter2"));
        }
    }
}
