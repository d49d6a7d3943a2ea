import java.util.ArrayList;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.LedgerEntry;
import org.apache.bookkeeper.client.LedgerHandle;
import org.apache.bookkeeper.conf.ClientConfiguration;

/** Shows that the Java BookKeeper client runs against the test bookies. Takes a service URI. */
final class BookKeeperSmoke extends Peer {
    private static final BookKeeper.DigestType DIGEST = BookKeeper.DigestType.CRC32C;
    private static final byte[] PASSWORD = {};

    private LedgerHandle writer;

    private BookKeeperSmoke(BookKeeper v3, BookKeeper v2) {
        query("write", entries -> {
            // A batch is read from one bookie, so every bookie must have every entry.
            writer = v3.createLedger(3, 3, 3, DIGEST, PASSWORD);
            for (String entry : entries) {
                writer.addEntry(bytes(entry));
            }
            return writer.getId();
        });
        query("explicit-lac", a -> v3.openLedgerNoRecovery(writer.getId(), DIGEST, PASSWORD).readExplicitLastConfirmed());
        action("close", a -> writer.close());
        query("read", a -> {
            LedgerHandle reader = v3.openLedger(Long.parseLong(a[0]), DIGEST, PASSWORD);
            return join(reader.readEntries(0, reader.getLastAddConfirmed()));
        });
        query("batch-read", a -> join(v2.openLedger(Long.parseLong(a[0]), DIGEST, PASSWORD).batchReadEntries(0, 100, 1 << 20)));
    }

    private static String join(Enumeration<LedgerEntry> entries) {
        List<String> texts = new ArrayList<>();
        Collections.list(entries).forEach(entry -> texts.add(text(entry.getEntry())));
        return String.join(",", texts);
    }

    private static ClientConfiguration configuration(String uri) {
        return new ClientConfiguration().setMetadataServiceUri(uri).setZkTimeout(60_000).setAddEntryTimeout(60).setReadEntryTimeout(60);
    }

    public static void main(String[] arguments) throws Exception {
        BookKeeper v3 = new BookKeeper(configuration(arguments[0]).setExplictLacInterval(100));
        BookKeeper v2 = new BookKeeper(configuration(arguments[0]).setUseV2WireProtocol(true));
        new BookKeeperSmoke(v3, v2).serve();
    }
}
