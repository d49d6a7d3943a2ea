import java.net.URI;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import org.apache.distributedlog.DLSN;
import org.apache.distributedlog.DistributedLogConfiguration;
import org.apache.distributedlog.LogRecord;
import org.apache.distributedlog.LogRecordSet;
import org.apache.distributedlog.LogRecordWithDLSN;
import org.apache.distributedlog.api.AsyncLogReader;
import org.apache.distributedlog.api.AsyncLogWriter;
import org.apache.distributedlog.api.DistributedLogManager;
import org.apache.distributedlog.api.namespace.Namespace;
import org.apache.distributedlog.api.namespace.NamespaceBuilder;
import org.apache.distributedlog.impl.metadata.BKDLConfig;
import org.apache.distributedlog.io.CompressionCodec;
import org.apache.distributedlog.metadata.DLMetadata;

/**
 * Drives DistributedLog for {@code interop/dlog}. A DLSN is written {@code segment:entry:slot}, and a
 * record as its DLSN, its transaction id and its payload, with spaces between them.
 */
final class DlogPeer extends Peer {
    private Namespace namespace;
    private DistributedLogManager stream;
    private AsyncLogWriter writer;
    private AsyncLogReader subscriber;
    private Thread life;
    private final List<String> acknowledged = new CopyOnWriteArrayList<>();

    public static void main(String[] arguments) throws Exception {
        new DlogPeer().run();
    }

    private void run() throws Exception {
        query("echo", a -> a[0]);
        action("bind", a -> DLMetadata.create(new BKDLConfig(a[1], a[2])).create(URI.create(a[0])));
        action("connect", a -> {
            if (namespace != null) {
                stream.close();
                closeSoon(namespace);
            }
            namespace = connect(a[0], Arrays.copyOfRange(a, 2, a.length));
            stream = namespace.openLog(a[1]);
        });
        action("use", a -> {
            stream.close();
            stream = namespace.openLog(a[0]);
        });
        query("list", a -> {
            TreeSet<String> names = new TreeSet<>();
            namespace.getLogs().forEachRemaining(names::add);
            return String.join(" ", names);
        });
        action("delete", a -> namespace.deleteLog(a[0]));

        action("open", a -> writer = get(stream.openAsyncLogWriter()));
        query("write", a -> write(writer, Long.parseLong(a[0]), Arrays.copyOfRange(a, 1, a.length)));
        query("set", a -> writeSet(Long.parseLong(a[0]), a[1], Arrays.copyOfRange(a, 2, a.length)));
        action("confirm", a -> {
            LogRecord control = new LogRecord(writer.getLastTxId(), bytes("control"));
            control.setControl();
            get(writer.write(control));
        });
        action("truncate", a -> get(writer.truncate(dlsn(a[0]))));
        action("purge", a -> stream.purgeLogsOlderThan(Long.parseLong(a[0])));
        action("end", a -> get(writer.markEndOfStream()));
        action("close", a -> get(writer.asyncClose()));

        query("count", a -> stream.getLogRecordCount());
        query("read", a -> read(get(stream.openAsyncLogReader(dlsn(a[0]))), Integer.parseInt(a[1])));
        query("seek", a -> read(get(stream.openAsyncLogReader(Long.parseLong(a[0]))), 1));
        query("subscribe", a -> {
            subscriber = get(stream.getAsyncLogReaderWithLock(a[0]));
            return show(get(subscriber.readNext()));
        });
        action("unsubscribe", a -> get(subscriber.asyncClose()));
        action("commit", a -> get(stream.getSubscriptionsStore().advanceCommitPosition(a[0], dlsn(a[1]))));

        action("live", a -> {
            acknowledged.clear();
            life = new Thread(() -> live(a[0], a[1]));
            life.start();
        });
        query("is-alive", a -> life.isAlive());
        query("acknowledged", a -> String.join("\n", acknowledged));
        serve();
    }

    /** Each of {@code settings} is {@code key=value}. */
    private static Namespace connect(String uri, String... settings) throws Exception {
        DistributedLogConfiguration conf = new DistributedLogConfiguration();
        conf.setOutputBufferSize(0).setLockTimeout(0).setNumWorkerThreads(1).setBKClientNumberIOThreads(1);
        conf.setZKSessionTimeoutSeconds(120).setProperty("bkc.addEntryTimeoutSec", 60);
        conf.setProperty("bkc.readEntryTimeoutSec", 60);
        conf.setPositionGapDetectionEnabled(true).setSchedulerShutdownTimeoutMs(0);
        // Java's readers look at a completed segment again only when their long poll ends.
        conf.setReadLACLongPollTimeout(100).setReadAheadWaitTime(10);
        for (String setting : settings) {
            String[] parts = setting.split("=", 2);
            conf.setProperty(parts[0], parts[1]);
        }
        return NamespaceBuilder.newBuilder().conf(conf).uri(URI.create(uri)).clientId("java_peer/1").build();
    }

    /** A writer that rolls after its second record and closes, unless something fails. */
    private void live(String uri, String name) {
        try {
            // A namespace stops its streams from rolling after one roll has failed, so each victim has its own.
            Namespace own = connect(uri, "rolling-interval=0", "maxLogSegmentBytes=1");
            try (DistributedLogManager manager = own.openLog(name)) {
                AsyncLogWriter victim = get(manager.openAsyncLogWriter());
                for (long txid = 1; txid <= 3; txid++) {
                    acknowledged.add(write(victim, txid, "victim"));
                }
                get(victim.asyncClose());
            } finally {
                closeSoon(own);
            }
        } catch (Exception stopped) {
            stopped.printStackTrace();
        }
    }

    /** Closing a namespace waits seconds for idle threads. */
    private static void closeSoon(Namespace namespace) {
        new Thread(namespace::close).start();
    }

    /** Writes one entry, with transaction ids that count up from {@code txid}. */
    private static String write(AsyncLogWriter writer, long txid, String... payloads) throws Exception {
        List<LogRecord> records = new ArrayList<>();
        for (String payload : payloads) {
            records.add(new LogRecord(txid + records.size(), bytes(payload)));
        }
        List<String> lines = new ArrayList<>();
        for (CompletableFuture<DLSN> written : get(writer.writeBulk(records))) {
            lines.add(show(get(written), txid + lines.size(), payloads[lines.size()]));
        }
        return String.join("\n", lines);
    }

    private String writeSet(long txid, String codec, String[] payloads) throws Exception {
        LogRecordSet.Writer set = LogRecordSet.newWriter(1024, CompressionCodec.Type.valueOf(codec));
        List<CompletableFuture<DLSN>> places = new ArrayList<>();
        for (String payload : payloads) {
            places.add(new CompletableFuture<>());
            set.writeRecord(ByteBuffer.wrap(bytes(payload)), places.get(places.size() - 1));
        }
        LogRecord record = new LogRecord(txid, set.getBuffer());
        record.setRecordSet();
        DLSN first = get(writer.write(record));
        set.completeTransmit(first.getLogSegmentSequenceNo(), first.getEntryId(), first.getSlotId());
        List<String> lines = new ArrayList<>();
        for (CompletableFuture<DLSN> place : places) {
            lines.add(show(get(place), txid, payloads[lines.size()]));
        }
        return String.join("\n", lines);
    }

    /** Also checks that the sequence ids have no gaps, where the segments' version has them. */
    private static String read(AsyncLogReader reader, int count) throws Exception {
        try {
            List<String> lines = new ArrayList<>();
            for (long last = -1; lines.size() < count; ) {
                LogRecordWithDLSN record = get(reader.readNext());
                if (last >= 0 && record.getSequenceId() != last + 1) {
                    throw new AssertionError("the sequence id after " + last + " is that of " + record);
                }
                last = record.getSequenceId();
                lines.add(show(record));
            }
            return String.join("\n", lines);
        } finally {
            get(reader.asyncClose());
        }
    }

    private static String show(LogRecordWithDLSN record) {
        return show(record.getDlsn(), record.getTransactionId(), text(record.getPayload()));
    }

    private static String show(DLSN at, long txid, String payload) {
        return at.getLogSegmentSequenceNo() + ":" + at.getEntryId() + ":" + at.getSlotId() + " " + txid + " " + payload;
    }

    private static DLSN dlsn(String text) {
        long[] numbers = Arrays.stream(text.split(":")).mapToLong(Long::parseLong).toArray();
        return new DLSN(numbers[0], numbers[1], numbers[2]);
    }

    private static <T> T get(CompletableFuture<T> future) throws Exception {
        try {
            return future.get(60, TimeUnit.SECONDS);
        } catch (ExecutionException failure) {
            throw failure.getCause() instanceof Exception cause ? cause : failure;
        }
    }
}
