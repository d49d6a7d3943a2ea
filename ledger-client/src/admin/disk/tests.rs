//! The readers on files that are cut or damaged. `curatorctl`'s tests give them real bookies' files.

use bytes::Bytes;
use proptest::prelude::*;

use super::source::Source;
use super::*;
use crate::model::entry::Seal;
use crate::{DigestType, LedgerId};

const ENTRIES: usize = 4;

fn push(file: &mut Vec<u8>, record: &[u8]) {
    file.extend((record.len() as u32).to_be_bytes());
    file.extend(record);
}

fn push_entry(file: &mut Vec<u8>, id: usize) {
    let (seal, id) = (Seal::new(LedgerId(7), DigestType::Crc32c, b""), id as i64);
    let sealed = seal.entry(id, id - 1, 5, Bytes::from_static(b"hello"));
    push(file, &[sealed.head(), &sealed.payload[..]].concat());
}

/// One write, and then the space that was set aside.
fn journal() -> Vec<u8> {
    let mut file = b"BKLG\0\0\0\x06".to_vec();
    file.resize(512, 0);
    (0..ENTRIES).for_each(|id| push_entry(&mut file, id));
    file.extend((-0x100_i32).to_be_bytes());
    file.extend((1024 - 4 - file.len() as u32).to_be_bytes());
    file.resize(2048, 0);
    file
}

/// A full log, with the padding of direct I/O after its first entry.
fn entry_log() -> Vec<u8> {
    let mut file = b"BKLO\0\0\0\x01".to_vec();
    file.resize(1024, 0);
    push_entry(&mut file, 0);
    file.resize(4096, 0xf0);
    (1..ENTRIES).for_each(|id| push_entry(&mut file, id));
    let header = [&(file.len() as u64).to_be_bytes()[..], &1_u32.to_be_bytes()].concat();
    file[8..20].copy_from_slice(&header);
    let [no_ledger, map, ledger, bytes] = [-1_i64, -2, 7, 180].map(i64::to_be_bytes);
    push(&mut file, &[&no_ledger[..], &map, &1_u32.to_be_bytes(), &ledger, &bytes].concat());
    file
}

fn index() -> Vec<u8> {
    let mut file = b"BKLE\0\0\0\x01\0\0\0\x01k\0\0\0\x01".to_vec();
    file.resize(1024, 0);
    file.extend([0_u64, 3 << 32 | 1028].map(u64::to_be_bytes).concat());
    file
}

fn read(open: fn(Source) -> Result<Records>, file: &[u8]) -> (Vec<Record>, Option<DiskError>) {
    let mut records = Vec::new();
    let outcome = open(Source::in_memory(file))
        .and_then(|mut all| all.try_for_each(|record| record.map(|record| records.push(record))));
    (records, outcome.err())
}

#[test]
fn a_log_that_is_cut_anywhere_gives_its_whole_entries_and_is_called_torn() {
    let file = entry_log();
    let (all, flaw) = read(Records::entry_log, &file);
    assert_eq!((all.len(), flaw), (ENTRIES, None));
    let usage = Usage::read(Source::in_memory(&file)).unwrap();
    assert!(usage.is_from_map && usage.ledgers[&LedgerId(7)] == 180);
    assert_eq!(read(Records::entry_log, b""), (Vec::new(), None));
    for cut in 1..file.len() {
        let (records, flaw) = read(Records::entry_log, &file[..cut]);
        let whole = all.iter().filter(|record| record.offset + 4 + record.size <= cut as u64);
        assert!(records.iter().eq(whole), "{cut}");
        assert!(matches!(flaw, Some(DiskError::Torn { .. })), "{cut}: {flaw:?}");
        if let Ok(usage) = Usage::read(Source::in_memory(&file[..cut])) {
            assert_eq!(usage.ledgers.values().sum::<u64>(), 45 * records.len() as u64);
            assert!(matches!(usage.flaw, Some(DiskError::Torn { .. })), "{cut}");
        }
    }
}

#[test]
fn a_journal_write_that_stops_anywhere_is_called_torn() {
    let file = journal();
    let (all, flaw) = read(Records::journal, &file);
    assert_eq!((all.len(), flaw), (ENTRIES, None));
    let end = |record: &Record| (record.offset + 4 + record.size) as usize;
    for stop in 516..end(&all[ENTRIES - 1]) + 8 {
        let mut unwritten = file.clone();
        unwritten[stop..].fill(0);
        for file in [&unwritten[..], &file[..stop]] {
            let (mut records, flaw) = read(Records::journal, file);
            assert!(matches!(flaw, Some(DiskError::Torn { .. })), "{stop}: {flaw:?}");
            records.retain(|r| !matches!(r.content, Content::Entry { check: Check::Unknown, .. }));
            assert!(records.iter().eq(all.iter().filter(|record| end(record) <= stop)), "{stop}");
        }
    }
}

#[test]
fn damage_in_the_middle_is_not_called_torn() {
    let second = read(Records::journal, &journal()).0[1].offset;
    for (at, bytes, readable) in [(44, &b"!"[..], ENTRIES), (0, &[0; 4], 1), (0, &[0x80], 1)] {
        let mut file = journal();
        file[second as usize + at..][..bytes.len()].copy_from_slice(bytes);
        let (records, flaw) = read(Records::journal, &file);
        assert_eq!(records.len(), readable);
        assert!(matches!(flaw, Some(DiskError::Damaged { offset, .. }) if offset == second));
    }
}

#[test]
fn an_index_skips_the_entries_that_the_bookie_lacks() {
    let file = index();
    let whole = LedgerIndex::read(Source::in_memory(&file)).unwrap();
    assert!(whole.is_fenced);
    let location = Location { entry: 1.into(), log: 3, position: 1028 };
    assert_eq!(whole.collect::<Vec<_>>(), [Ok(location)]);
    let cut: Vec<_> = LedgerIndex::read(Source::in_memory(&file[..1035])).unwrap().collect();
    assert!(matches!(cut[..], [Err(DiskError::Torn { offset: 1032, .. })]));
}

proptest! {
    #![proptest_config(curator_test::proptest_config(1000))]

    #[test]
    fn no_damage_causes_a_panic(
        kind in 0..3_usize,
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..8_usize, any::<u8>()), 1..6),
    ) {
        let mut file = [journal, entry_log, index][kind]();
        // Most of a file is filling, so the edits go at and before the other bytes.
        let places: Vec<_> = (0..file.len()).filter(|at| ![0, 0xf0].contains(&file[*at])).collect();
        for (place, back, byte) in edits {
            file[place.get(&places).saturating_sub(back)] = byte;
        }
        read_as_every_kind(&file);
    }
}
