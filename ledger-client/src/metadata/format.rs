//! The bytes of a ledger's znode. Field numbers and names are those that Java clients expect.
#![warn(clippy::cast_possible_truncation)]

use bytes::Bytes;
use prost::Message as _;

use super::text::{Message, Printer};
use crate::model::ids::MAX_ENTRY_ID;
use crate::{DigestType, EntryId, Fragment, LedgerId, LedgerMetadata, LedgerState, Quorum};

const HEADER: &str = "BookieMetadataFormatVersion\t";

/// Enum values by their number, counted from 1.
const STATES: [&str; 3] = ["OPEN", "IN_RECOVERY", "CLOSED"];
const DIGESTS: [&str; 4] = ["CRC32", "HMAC", "CRC32C", "DUMMY"];

/// How a ledger's metadata is encoded. A ledger keeps the format that it was created with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MetadataFormat {
    /// Text, for clusters with clients older than BookKeeper 4.9.
    V2,
    /// Binary.
    #[default]
    V3,
}

#[derive(prost::Message)]
struct Record {
    #[prost(int32, required, tag = "1")]
    write_quorum: i32,
    #[prost(int32, required, tag = "2")]
    ensemble_size: i32,
    #[prost(int64, required, tag = "3")]
    length: i64,
    #[prost(int64, optional, tag = "4")]
    last_entry: Option<i64>,
    #[prost(int32, required, tag = "5")]
    state: i32,
    #[prost(message, repeated, tag = "6")]
    segments: Vec<Segment>,
    #[prost(int32, optional, tag = "7")]
    digest: Option<i32>,
    #[prost(bytes = "bytes", optional, tag = "8")]
    password: Option<Bytes>,
    #[prost(int32, optional, tag = "9")]
    ack_quorum: Option<i32>,
    #[prost(int64, optional, tag = "10")]
    created: Option<i64>,
    #[prost(message, repeated, tag = "11")]
    custom: Vec<Pair>,
    #[prost(int64, optional, tag = "12")]
    creator_token: Option<i64>,
}

#[derive(prost::Message)]
struct Segment {
    #[prost(string, repeated, tag = "1")]
    members: Vec<String>,
    #[prost(int64, required, tag = "2")]
    first_entry: i64,
}

#[derive(prost::Message)]
struct Pair {
    #[prost(string, required, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", required, tag = "2")]
    value: Bytes,
}

impl LedgerMetadata {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let record = Record::from(self);
        let (version, body) = match self.format {
            MetadataFormat::V2 => ("2\n", record.to_text().into_bytes()),
            MetadataFormat::V3 => ("3\n", record.encode_length_delimited_to_vec()),
        };
        [HEADER.as_bytes(), version.as_bytes(), &body].concat()
    }

    /// The error says what is wrong and quotes nothing, since the record holds a password.
    pub(crate) fn decode(id: LedgerId, data: &[u8]) -> Result<Self, String> {
        match data.strip_prefix(HEADER.as_bytes()) {
            Some([b'2', b'\n', text @ ..]) => {
                Record::from_text(text)?.check(id, MetadataFormat::V2)
            }
            Some([b'3', b'\n', binary @ ..]) => Record::decode_length_delimited(binary)
                .map_err(|error| error.to_string())?
                .check(id, MetadataFormat::V3),
            Some(_) => Err("only versions 2 and 3 of ledger metadata are supported".into()),
            None => Err("it is not ledger metadata".into()),
        }
    }
}

impl From<&LedgerMetadata> for Record {
    fn from(metadata: &LedgerMetadata) -> Self {
        let size = |size: usize| i32::try_from(size).expect("an ensemble is a few bookies");
        let segment = |fragment: &Fragment| Segment {
            members: fragment.ensemble.iter().map(ToString::to_string).collect(),
            first_entry: fragment.first_entry.wire(),
        };
        let pair =
            |(key, value): (&String, &Bytes)| Pair { key: key.clone(), value: value.clone() };
        Self {
            write_quorum: size(metadata.quorum.write_quorum()),
            ensemble_size: size(metadata.quorum.ensemble_size()),
            length: metadata.length().unwrap_or(0).cast_signed(),
            last_entry: Some(metadata.end().unwrap_or(-1)),
            state: match metadata.state {
                LedgerState::Open => 1,
                LedgerState::InRecovery => 2,
                LedgerState::Closed { .. } => 3,
            },
            segments: metadata.fragments.iter().map(segment).collect(),
            digest: Some(match metadata.digest {
                DigestType::Crc32 => 1,
                DigestType::Hmac => 2,
                DigestType::Crc32c => 3,
                DigestType::Dummy => 4,
            }),
            password: metadata.password.clone(),
            ack_quorum: Some(size(metadata.quorum.ack_quorum())),
            created: metadata.created,
            custom: metadata.custom.iter().map(pair).collect(),
            creator_token: metadata.creator_token,
        }
    }
}

impl Record {
    fn check(self, id: LedgerId, format: MetadataFormat) -> Result<LedgerMetadata, String> {
        let size = |size: i32| usize::try_from(size).unwrap_or(0);
        let ack_quorum = self.ack_quorum.unwrap_or(self.write_quorum);
        let quorum =
            Quorum::new(size(self.ensemble_size), size(self.write_quorum), size(ack_quorum))
                .map_err(|error| error.to_string())?;
        let state = match (self.state, self.last_entry.unwrap_or(0), u64::try_from(self.length)) {
            (1, ..) => LedgerState::Open,
            (2, ..) => LedgerState::InRecovery,
            (3, last @ -1..MAX_ENTRY_ID, Ok(length)) => {
                LedgerState::Closed { last_entry: EntryId::from_wire(last), length }
            }
            _ => return Err("its state, last entry or length is invalid".into()),
        };
        let digest = match self.digest {
            None | Some(1) => DigestType::Crc32,
            Some(2) => DigestType::Hmac,
            Some(3) => DigestType::Crc32c,
            Some(4) => DigestType::Dummy,
            Some(other) => return Err(format!("its digest type {other} is unknown")),
        };
        let mut fragments = Vec::with_capacity(self.segments.len());
        let mut previous = -1;
        for Segment { members, first_entry } in self.segments {
            if members.len() != quorum.ensemble_size()
                || !(previous + 1..MAX_ENTRY_ID).contains(&first_entry)
            {
                return Err(format!("its fragment at entry {first_entry} is invalid"));
            }
            previous = first_entry;
            let ensemble: Result<_, crate::Error> = members.iter().map(|id| id.parse()).collect();
            let ensemble = ensemble.map_err(|error| error.to_string())?;
            fragments.push(Fragment { first_entry: EntryId::at(first_entry), ensemble });
        }
        if fragments.is_empty() {
            return Err("it names no bookies".into());
        }
        Ok(LedgerMetadata {
            id,
            quorum,
            state,
            fragments,
            digest,
            password: self.password,
            custom: self.custom.into_iter().map(|pair| (pair.key, pair.value)).collect(),
            format,
            created: self.created,
            creator_token: self.creator_token,
        })
    }

    fn from_text(text: &[u8]) -> Result<Self, String> {
        let message = Message::parse(text)?;
        // An unknown name becomes 0, which `check` refuses.
        let number = |names: &[&str], name: String| {
            (1..).zip(names).find(|(_, known)| **known == name).map_or(0, |(number, _)| number)
        };
        let bytes =
            |message: &Message, name| message.scalars(name).last().map(Bytes::copy_from_slice);
        let segments = message.messages("segment").map(|segment| {
            let members = segment.all("ensembleMember")?;
            Ok(Segment { members, first_entry: segment.required("firstEntryId")? })
        });
        let custom = message.messages("customMetadata").map(|pair| {
            let key = pair.optional("key")?.unwrap_or_default();
            Ok(Pair { key, value: bytes(pair, "value").unwrap_or_default() })
        });
        Ok(Self {
            write_quorum: message.required("quorumSize")?,
            ensemble_size: message.required("ensembleSize")?,
            length: message.required("length")?,
            last_entry: message.optional("lastEntryId")?,
            state: number(&STATES, message.required("state")?),
            segments: segments.collect::<Result<_, String>>()?,
            digest: message.optional("digestType")?.map(|name| number(&DIGESTS, name)),
            password: bytes(&message, "password"),
            ack_quorum: message.optional("ackQuorumSize")?,
            created: message.optional("ctime")?,
            custom: custom.collect::<Result<_, String>>()?,
            creator_token: None,
        })
    }

    fn to_text(&self) -> String {
        let index = |number: i32| usize::try_from(number - 1).expect("enum numbers start at 1");
        let mut out = Printer::default();
        out.plain("quorumSize", self.write_quorum);
        out.plain("ensembleSize", self.ensemble_size);
        out.plain("length", self.length);
        out.plain("lastEntryId", self.last_entry());
        out.plain("state", STATES[index(self.state)]);
        for segment in &self.segments {
            out.message("segment", |out| {
                segment.members.iter().for_each(|member| out.quoted("ensembleMember", member));
                out.plain("firstEntryId", segment.first_entry);
            });
        }
        out.plain("digestType", DIGESTS[index(self.digest())]);
        if let Some(password) = &self.password {
            out.quoted("password", password);
        }
        out.plain("ackQuorumSize", self.ack_quorum());
        if let Some(created) = self.created {
            out.plain("ctime", created);
        }
        for pair in &self.custom {
            out.message("customMetadata", |out| {
                out.quoted("key", &pair.key);
                out.quoted("value", &pair.value);
            });
        }
        out.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(format: MetadataFormat) -> LedgerMetadata {
        let ensemble = |ids: [&str; 3]| ids.map(|id| id.parse().unwrap()).to_vec();
        let mut metadata =
            LedgerMetadata::new(LedgerId(7), Quorum::default(), ensemble(["a:1", "b:1", "c"]));
        metadata.fragments.push(Fragment {
            first_entry: EntryId(1 << 40),
            ensemble: ensemble(["a:1", "d", "c"]),
        });
        metadata.state = LedgerState::Closed { last_entry: Some(EntryId(1 << 41)), length: 99 };
        metadata.digest = DigestType::Hmac;
        metadata.password = Some(Bytes::from_static(b"hunter2\"\xff\n"));
        metadata.custom.insert("clé".into(), Bytes::from_static(b"\0\x01"));
        metadata.created = Some(1_700_000_000_000);
        metadata.format = format;
        metadata
    }

    #[test]
    fn both_formats_round_trip_and_survive_damage() {
        for format in [MetadataFormat::V2, MetadataFormat::V3] {
            let data = sample(format).encode();
            assert_eq!(LedgerMetadata::decode(LedgerId(7), &data).unwrap(), sample(format));
            for at in 0..data.len() {
                let mut flipped = data.clone();
                flipped[at] ^= 0x81;
                for damaged in [&flipped, &data[..at]] {
                    match LedgerMetadata::decode(LedgerId(7), damaged) {
                        Ok(metadata) => assert!(metadata.bookies_of(EntryId(5)).count() > 0),
                        Err(reason) => assert!(!reason.contains("hunter2")),
                    }
                }
            }
        }
    }

    #[test]
    fn other_versions_are_refused_by_name() {
        for version in ["1", "4", "30"] {
            let data = format!("{HEADER}{version}\n2\n3\n0\n");
            let reason = LedgerMetadata::decode(LedgerId(7), data.as_bytes()).unwrap_err();
            assert!(reason.contains("versions 2 and 3"), "{reason}");
        }
    }

    #[test]
    fn debug_hides_the_password() {
        assert!(!format!("{:?}", sample(MetadataFormat::V3)).contains("hunter2"));
    }
}
