//! One request and its reply.

use bytes::Bytes;
use curator_framework::host;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::{RestClient, RestError};
use crate::{Error, Result};

const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_REASON_CHARS: usize = 300;

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl RestClient {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.decode(&self.call(Method::GET, path, None).await?)
    }

    /// The body of a successful reply. A redirect is not followed.
    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Bytes> {
        let address = self.address.to_string();
        let reason = match tokio::time::timeout(self.timeout, self.exchange(method, path, body))
            .await
        {
            Ok(Ok((status, body))) if status.is_success() => return Ok(body),
            Ok(Ok((status, body))) => {
                let reason =
                    String::from_utf8_lossy(&body).chars().take(MAX_REASON_CHARS).collect();
                return Err(RestError::Refused { address, status: status.as_u16(), reason }.into());
            }
            Ok(Err(cause)) => cause.to_string(),
            Err(_) => format!("gave up after {:?}", self.timeout),
        };
        Err(RestError::NoReply { address, reason }.into())
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|error| self.bad_reply(error.to_string()))
    }

    pub(super) fn bad_reply(&self, reason: impl Into<String>) -> Error {
        RestError::BadReply { address: self.address.to_string(), reason: reason.into() }.into()
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<(StatusCode, Bytes), Cause> {
        let request = (Request::builder().method(method).uri(path))
            .header(HOST, self.address.to_string())
            .header(CONTENT_TYPE, "application/json")
            .body(Full::<Bytes>::from(body.map(|body| body.to_string()).unwrap_or_default()))?;
        let stream = host::connect_by_name(self.address.host.as_str(), self.address.port).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;
    use crate::admin::AdminError;

    /// A client of a server that gives this answer, and then keeps the connection open.
    async fn answered(status: &str, length: usize, body: &str) -> RestClient {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let reply = format!("HTTP/1.1 {status}\r\ncontent-length: {length}\r\n\r\n{body}");
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.read_u8().await.unwrap();
            stream.write_all(reply.as_bytes()).await.unwrap();
            _ = stream.read_to_end(&mut Vec::new()).await;
        });
        client
    }

    #[tokio::test]
    async fn answers_that_a_healthy_bookie_does_not_give_are_told_apart() {
        assert!(!answered("503 Unavailable", 0, "").await.is_ready().await.unwrap());
        let error = answered("200 OK", 6, "<html>").await.state().await.unwrap_err();
        assert!(
            matches!(error, Error::Admin(AdminError::Rest(RestError::BadReply { .. }))),
            "{error}"
        );
        let unchanged = answered("200 OK", 17, r#"{"readOnly":true}"#).await;
        assert!(unchanged.set_read_only(false).await.unwrap_err().to_string().contains("did not"));
        let stalled = answered("200 OK", 9, "{").await.request_timeout(Duration::from_millis(50));
        assert!(matches!(
            stalled.state().await,
            Err(Error::Admin(AdminError::Rest(RestError::NoReply { .. })))
        ));
    }
}
