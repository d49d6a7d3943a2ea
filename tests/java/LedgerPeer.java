import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.api.DigestType;
import org.apache.bookkeeper.client.api.LastConfirmedAndEntry;
import org.apache.bookkeeper.client.api.LedgerEntries;
import org.apache.bookkeeper.client.api.LedgerEntry;
import org.apache.bookkeeper.client.api.LedgerMetadata;
import org.apache.bookkeeper.client.api.ReadHandle;
import org.apache.bookkeeper.client.api.WriteHandle;
import org.apache.bookkeeper.conf.ClientConfiguration;
import org.apache.bookkeeper.meta.LedgerManager.LedgerRangeIterator;

/** Writes, reads, tails and recovers ledgers with the Java client. Each entry's payload follows from its id. */
final class LedgerPeer extends Peer {
    private static final byte[] PASSWORD = bytes("pä\"ss\\\n");

    private final Map<Long, WriteHandle> writers = new HashMap<>();
    private BookKeeper client;

    private LedgerPeer() {
        // Service URI, metadata version, wire protocol.
        action("connect", a -> {
            if (client != null) {
                client.close();
            }
            ClientConfiguration configuration = new ClientConfiguration().setMetadataServiceUri(a[0]).setZkTimeout(60_000);
            configuration.setAddEntryTimeout(60).setReadEntryTimeout(60).setNumIOThreads(1).setNumWorkerThreads(1);
            configuration.setLedgerMetadataFormatVersion(Integer.parseInt(a[1]));
            configuration.setUseV2WireProtocol(a[2].equals("v2"));
            client = new BookKeeper(configuration);
        });
        // Digest, ensemble size, write and ack quorum.
        query("create", a -> {
            WriteHandle writer = client.newCreateLedgerOp()
                    .withDigestType(DigestType.valueOf(a[0]))
                    .withEnsembleSize(Integer.parseInt(a[1]))
                    .withWriteQuorumSize(Integer.parseInt(a[2]))
                    .withAckQuorumSize(Integer.parseInt(a[2]))
                    .withPassword(PASSWORD)
                    .withCustomMetadata(Map.of("clé", PASSWORD))
                    .execute().get();
            writers.put(writer.getId(), writer);
            return writer.getId();
        });
        // Ledger, first entry, end.
        action("append", a -> {
            List<CompletableFuture<Long>> appends = new ArrayList<>();
            for (long entry = Long.parseLong(a[1]); entry < Long.parseLong(a[2]); entry++) {
                appends.add(writers.get(Long.valueOf(a[0])).appendAsync(payload(entry)));
            }
            appends.forEach(CompletableFuture::join);
        });
        action("close", a -> writers.get(Long.valueOf(a[0])).close());
        query("read", a -> read(open(a[0], false)));
        query("recover", a -> read(open(a[0], true)));
        // Ledger, end.
        action("tail", a -> tail(open(a[0], false), Long.parseLong(a[1])));
        query("describe", a -> {
            LedgerMetadata metadata = client.getLedgerMetadata(Long.parseLong(a[0])).get();
            boolean custom = Arrays.equals(metadata.getCustomMetadata().get("clé"), PASSWORD);
            return metadata.getDigestType() + " v" + metadata.getMetadataFormatVersion() + " " + custom + " " + metadata.getAllEnsembles();
        });
        query("list", a -> {
            TreeSet<Long> ids = new TreeSet<>();
            // In 4.17, newListLedgersOp stops after the first range.
            for (LedgerRangeIterator ranges = client.getLedgerManager().getLedgerRanges(0); ranges.hasNext(); ) {
                ids.addAll(ranges.next().getLedgers());
            }
            return ids;
        });
        action("delete", a -> client.deleteLedger(Long.parseLong(a[0])));
    }

    private static byte[] payload(long entry) {
        return bytes(("<" + entry + ">").repeat((int) (entry % 7) * 20));
    }

    private ReadHandle open(String ledger, boolean recover) throws Exception {
        long id = Long.parseLong(ledger);
        DigestType digest = client.getLedgerMetadata(id).get().getDigestType();
        return client.newOpenLedgerOp().withLedgerId(id).withDigestType(digest).withPassword(PASSWORD).withRecovery(recover).execute().get();
    }

    private static void check(LedgerEntry entry, long id) {
        if (entry.getEntryId() != id || !Arrays.equals(entry.getEntryBytes(), payload(id))) {
            throw new AssertionError("entry " + id + " differs");
        }
    }

    /** Checks every entry of a closed ledger, and tells their number and the ledger's length. */
    private static String read(ReadHandle reader) throws Exception {
        try (LedgerEntries entries = reader.read(0, reader.getLastAddConfirmed())) {
            long count = 0;
            for (LedgerEntry entry : entries) {
                check(entry, count++);
            }
            return count + " " + reader.getLength();
        } finally {
            reader.close();
        }
    }

    private static void tail(ReadHandle reader, long end) throws Exception {
        try {
            for (long next = 0; next < end; ) {
                if (next <= reader.getLastAddConfirmed()) {
                    try (LedgerEntries entries = reader.read(next, next)) {
                        check(entries.getEntry(next), next++);
                    }
                    continue;
                }
                try (LastConfirmedAndEntry polled = reader.readLastAddConfirmedAndEntry(next, 1000, false)) {
                    if (polled.hasEntry()) {
                        check(polled.getEntry(), next++);
                    }
                }
            }
        } finally {
            reader.close();
        }
    }

    public static void main(String[] arguments) throws Exception {
        new LedgerPeer().serve();
    }
}
