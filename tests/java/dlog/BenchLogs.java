import java.net.URI;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.LongConsumer;
import java.util.function.LongPredicate;
import org.apache.distributedlog.DLSN;
import org.apache.distributedlog.DistributedLogConfiguration;
import org.apache.distributedlog.LogRecord;
import org.apache.distributedlog.LogRecordWithDLSN;
import org.apache.distributedlog.api.AsyncLogReader;
import org.apache.distributedlog.api.AsyncLogWriter;
import org.apache.distributedlog.api.DistributedLogManager;
import org.apache.distributedlog.api.namespace.Namespace;
import org.apache.distributedlog.api.namespace.NamespaceBuilder;
import org.apache.distributedlog.impl.metadata.BKDLConfig;
import org.apache.distributedlog.metadata.DLMetadata;

/** The benchmark's workloads for DistributedLog. A record's transaction id is its number, counted from 1. */
final class BenchLogs {
    /** The Rust client reads about this much ahead. */
    private static final int READ_AHEAD_BYTES = 8 << 20;

    private final Namespace namespace;

    /** The arguments are the client's name, BookKeeper's metadata service URI and the job. */
    public static void main(String[] a) throws Exception {
        BenchLogs logs = new BenchLogs(URI.create(a[1]), a[0].equals("java-large") ? 256 << 10 : 64 << 10);
        new BenchPeer(switch (a[2]) {
            case "append" -> logs.append();
            case "read" -> logs.read();
            default -> throw new IllegalArgumentException("no job " + a[2]);
        }).serve();
    }

    private BenchLogs(URI bookkeeper, int entryBytes) throws Exception {
        URI uri = URI.create("distributedlog://" + bookkeeper.getAuthority() + "/dlog-" + ProcessHandle.current().pid());
        DLMetadata.create(new BKDLConfig(bookkeeper.getAuthority(), bookkeeper.getPath())).create(uri);

        DistributedLogConfiguration conf = new DistributedLogConfiguration();
        conf.setEnsembleSize(3).setWriteQuorumSize(2).setAckQuorumSize(2);
        // An entry is sent when it is full. The timer only sends the last records of a round.
        conf.setOutputBufferSize(entryBytes).setPeriodicFlushFrequencyMilliSeconds(20);
        int entriesAhead = READ_AHEAD_BYTES / entryBytes;
        conf.setNumPrefetchEntriesPerLogSegment(entriesAhead).setMaxPrefetchEntriesPerLogSegment(entriesAhead * 2);
        conf.setReadAheadMaxRecords(entriesAhead).setReadAheadBatchSize(entriesAhead / 8);
        // Protocol v2 stays off: with it, DistributedLog 4.18.2 could not read back what it had written.
        conf.setProperty("bkc.throttle", 0);
        conf.setProperty("bkc.addEntryTimeoutSec", 60);
        conf.setProperty("bkc.readEntryTimeoutSec", 60);
        namespace = NamespaceBuilder.newBuilder().conf(conf).uri(uri).build();
    }

    private BenchPeer.Job append() {
        return path -> new BenchPeer.Round() {
            private final String name = path.substring(1);
            private final DistributedLogManager log = namespace.openLog(name);
            private final AsyncLogWriter writer = log.openAsyncLogWriter().get();
            private long written;

            @Override
            public void run(BenchPeer.Meter meter) throws Exception {
                written = write(writer, sent -> sent == 0 || !meter.isOver(System.nanoTime()), nanos -> meter.record(nanos, 1));
            }

            @Override
            public long finish() throws Exception {
                writer.asyncClose().get();
                read(log, written);
                log.close();
                namespace.deleteLog(name);
                return 0;
            }
        };
    }

    private BenchPeer.Job read() throws Exception {
        DistributedLogManager log = namespace.openLog("written");
        AsyncLogWriter writer = log.openAsyncLogWriter().get();
        write(writer, sent -> sent < BenchPeer.LOG_RECORDS, nanos -> {});
        writer.asyncClose().get();
        return BenchPeer.once(subject -> read(log, BenchPeer.LOG_RECORDS));
    }

    /**
     * Writes for as long as {@code wantsMore} accepts the number of records sent, and reports each
     * record's latency. Returns the number of records.
     */
    private static long write(AsyncLogWriter writer, LongPredicate wantsMore, LongConsumer latencies) throws Exception {
        int depth = BenchPeer.RECORDS_IN_FLIGHT;
        List<CompletableFuture<DLSN>> inFlight = new ArrayList<>(Collections.nCopies(depth, null));
        long[] starts = new long[depth];
        long sent = 0;
        for (long done = 0; ; done++) {
            for (; sent - done < depth && wantsMore.test(sent); sent++) {
                starts[(int) (sent % depth)] = System.nanoTime();
                inFlight.set((int) (sent % depth), writer.write(new LogRecord(sent + 1, BenchPeer.NODE_DATA)));
            }
            if (done == sent) {
                return sent;
            }
            inFlight.get((int) (done % depth)).get();
            latencies.accept(System.nanoTime() - starts[(int) (done % depth)]);
        }
    }

    /** Reads and checks the first {@code records} records. Returns how many it has read. */
    private static long read(DistributedLogManager log, long records) throws Exception {
        AsyncLogReader reader = log.openAsyncLogReader(DLSN.InitialDLSN).get();
        long count = 0;
        while (count < records) {
            for (LogRecordWithDLSN record : reader.readBulk(BenchPeer.RECORDS_IN_FLIGHT).get()) {
                boolean isRight = record.getTransactionId() == ++count && Arrays.equals(record.getPayload(), BenchPeer.NODE_DATA);
                BenchPeer.check(isRight, "a record is wrong");
            }
        }
        reader.asyncClose().get();
        return count;
    }
}
