import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Deque;
import java.util.concurrent.CompletableFuture;
import org.apache.bookkeeper.client.BKException;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.LedgerHandle;
import org.apache.bookkeeper.client.api.LedgerEntries;
import org.apache.bookkeeper.client.api.LedgerEntry;
import org.apache.bookkeeper.conf.ClientConfiguration;

/** The benchmark's workloads for BookKeeper's client. */
final class BenchLedgers {
    private static final BookKeeper.DigestType DIGEST = BookKeeper.DigestType.CRC32C;
    private static final byte[] PASSWORD = {};

    /** These batches add up to about 8 MiB, which is what the Rust client reads ahead. */
    private static final int BATCH_ENTRIES = 500;
    private static final int BATCHES_IN_FLIGHT = 16;

    private final BookKeeper client;

    /** The arguments are the client's name, the metadata service URI and the job. */
    public static void main(String[] a) throws Exception {
        // Only recovery is also measured with the default settings.
        BenchLedgers ledgers = new BenchLedgers(a[0], a[1], !a[2].equals("recover") || a[0].equals("java-tuned"));
        new BenchPeer(switch (a[2]) {
            case "append" -> ledgers.append();
            case "read" -> ledgers.catchUp();
            case "recover" -> ledgers.recover();
            case "cycle" -> ledgers.cycle();
            default -> throw new IllegalArgumentException("no job " + a[2]);
        }).serve();
    }

    BenchLedgers(String name, String uri, boolean tuned) throws Exception {
        ClientConfiguration settings = new ClientConfiguration().setMetadataServiceUri(uri).setZkTimeout(40_000);
        settings.setAddEntryTimeout(60).setReadEntryTimeout(60);
        if (tuned) {
            settings.setThrottleValue(0).setUseV2WireProtocol(true).setBatchReadEnabled(true);
            settings.setRecoveryReadBatchSize(BATCH_ENTRIES).setStickyReadsEnabled(name.equals("java-sticky"));
        }
        client = new BookKeeper(settings);
    }

    BenchPeer.Job append() {
        return subject -> new BenchPeer.Round() {
            private final LedgerHandle ledger = client.createLedger(3, 2, 2, DIGEST, PASSWORD);
            private long due;

            @Override
            public void run(BenchPeer.Meter meter) throws Exception {
                meter.pipeline(BenchPeer.APPENDS_IN_FLIGHT, slot -> ledger.asyncAddEntry(
                        BenchPeer.ENTRY_DATA, (code, handle, entry, context) -> slot.done(code == BKException.Code.OK && entry == due++), null));
            }

            @Override
            public long finish() throws Exception {
                ledger.close();
                return 0;
            }
        };
    }

    BenchPeer.Job cycle() {
        return subject -> meter -> meter.repeat(() -> {
            LedgerHandle writer = client.createLedger(3, 2, 2, DIGEST, PASSWORD);
            writer.addEntry(BenchPeer.ENTRY_DATA);
            writer.close();
            LedgerHandle reader = client.openLedgerNoRecovery(writer.getId(), DIGEST, PASSWORD);
            byte[] entry = reader.readEntries(0, 0).nextElement().getEntry();
            BenchPeer.check(Arrays.equals(entry, BenchPeer.ENTRY_DATA), "the entry is wrong");
            reader.close();
            client.deleteLedger(writer.getId());
        });
    }

    BenchPeer.Job recover() {
        return BenchPeer.once(id -> client.openLedger(Long.parseLong(id), DIGEST, PASSWORD).getLastAddConfirmed() + 1);
    }

    BenchPeer.Job catchUp() {
        return BenchPeer.once(id -> {
            LedgerHandle ledger = client.openLedgerNoRecovery(Long.parseLong(id), DIGEST, PASSWORD);
            Deque<CompletableFuture<LedgerEntries>> batches = new ArrayDeque<>();
            long count = 0;
            for (long asked = 0; count <= ledger.getLastAddConfirmed(); ) {
                for (; batches.size() < BATCHES_IN_FLIGHT && asked <= ledger.getLastAddConfirmed(); asked += BATCH_ENTRIES) {
                    batches.add(ledger.batchReadAsync(asked, BATCH_ENTRIES, 1 << 20));
                }
                try (LedgerEntries batch = batches.remove().get()) {
                    for (LedgerEntry entry : batch) {
                        if (entry.getEntryId() != count++ || entry.getEntryBuffer().readableBytes() != BenchPeer.ENTRY_DATA.length) {
                            throw new AssertionError("entry " + entry.getEntryId() + " is wrong");
                        }
                    }
                }
            }
            ledger.close();
            return count;
        });
    }
}
