//! The conventions of the API, most of them checked by the compiler.

use ledger_client::admin::{Decommission, Doctor, Repair, Rereplicate, Root, Verify};
use ledger_client::dlog::{Dlsn, LogStream, Namespace, OpenStreamWriter};
use ledger_client::log::{Bookmark, Log, LogWriter, OpenLogWriter, Position};
use ledger_client::{BookieId, CreateLedger, Curator, EntryId, LedgerClient, LedgerId, OpenLedger};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

/// Builders can be cloned and awaited, in any task.
const _: () = {
    const fn builder<T: Clone + IntoFuture<IntoFuture: Send + 'static>>() {}
    builder::<CreateLedger>();
    builder::<OpenLedger>();
    builder::<OpenLogWriter>();
    builder::<OpenStreamWriter>();
    builder::<Decommission>();
    builder::<Doctor>();
    builder::<Repair>();
    builder::<Rereplicate>();
    builder::<Verify>();
};

/// Text can be a `String`, and a time limit can be an `Instant`.
const _: fn(&Curator, &Log, &LogWriter, &Namespace, &LogStream) =
    |zk, log, writer, namespace, stream| {
        let (text, limit) = (String::new, Instant::now());
        drop((LedgerClient::connect(text()), LedgerClient::new(zk, text())));
        drop((Root::new(zk, text()), log.cursor(text()), log.delete_cursor(text())));
        drop((writer.append_once(text(), 0, ""), writer.next_sequence(text())));
        drop((Namespace::connect(text()), namespace.stream(text())));
        drop((stream.subscribe_until(text(), limit), stream.delete_until(limit)));
        drop(stream.writer().deadline(limit));
    };

#[test]
fn ids_and_positions_work_with_serde() {
    #[track_caller]
    fn check<T: Serialize + DeserializeOwned>(json: &str) {
        let value: T = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&value).unwrap(), json);
    }
    check::<LedgerId>("7");
    check::<EntryId>("7");
    check::<Position>("7");
    check::<BookieId>(r#""bookie-1:3181""#);
    check::<Bookmark>(r#""000000000000000000000000000000ab:7""#);
    check::<Dlsn>(r#"{"segment":1,"entry":2,"slot":3}"#);
    assert!(serde_json::from_str::<BookieId>(r#""a/b""#).is_err());
}
