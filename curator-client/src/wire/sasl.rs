//! Carries a SASL conversation in ZooKeeper's requests.

use bytes::Bytes;

use super::handshake::{Channel, Failure};
use crate::protocol::jute::{Encode, Sink, take};
use crate::security::sasl::{Conversation, Sasl};
use crate::security::step::{Service, Step};

const OPCODE: i32 = 102;

struct Token(Bytes);

impl Encode for Token {
    fn encode(&self, out: &mut impl Sink) {
        out.put(&OPCODE).put(&self.0);
    }
}

pub(super) async fn authenticate(
    channel: &mut Channel,
    sasl: &Sasl,
    host: &str,
) -> Result<(), Failure> {
    let (mut conversation, mut token) =
        sasl.start(Service::ZooKeeper, host).await.map_err(Failure::Rejected)?;
    loop {
        let answer = send(channel, &mut conversation, token).await?;
        // An empty answer means that we are not authenticated. A server sends it in place of an
        // error if it has no SASL, or has `allowSaslFailedClients`.
        if answer.is_empty() {
            return Err(Failure::Rejected(conversation.refused()));
        }
        match conversation.step(&answer).map_err(Failure::Rejected)? {
            Step::Send(next) => token = next,
            Step::SendLast(last) => return send(channel, &mut conversation, last).await.map(drop),
            Step::Done => return Ok(()),
        }
    }
}

async fn send(
    channel: &mut Channel,
    conversation: &mut Conversation,
    token: Vec<u8>,
) -> Result<Bytes, Failure> {
    match channel.ask(1, &Token(token.into())).await {
        Ok((_, mut body)) => Ok(take(&mut body)?),
        Err(Failure::Rejected(_)) => Err(Failure::Rejected(conversation.refused())),
        Err(other) => Err(other),
    }
}
