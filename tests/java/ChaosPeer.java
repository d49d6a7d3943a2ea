import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.api.DigestType;
import org.apache.bookkeeper.client.api.LedgerEntries;
import org.apache.bookkeeper.client.api.ReadHandle;
import org.apache.bookkeeper.client.api.WriteHandle;
import org.apache.bookkeeper.conf.ClientConfiguration;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.imps.CuratorFrameworkState;
import org.apache.curator.framework.recipes.atomic.AtomicValue;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.framework.recipes.queue.DistributedQueue;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueConsumer;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.RetryNTimes;

/**
 * The Java client of the fault run. It shares the paths and the history format of the Rust workers.
 *
 * <p>Takes its name, a connect string, the ledger root, its part of the history, the session timeout
 * and the semaphore's limit. Nothing is retried, as Curator may then write twice. A workload that
 * fails starts again on a new session, as Curator may have left a node in the old one.
 */
final class ChaosPeer extends Peer implements QueueConsumer<String>, QueueSerializer<String> {
    private static final String MUTEX = "/chaos/locks/Mutex";
    private static final String SEMAPHORE = "/chaos/locks/Semaphore";
    private static final String COUNTER = "/chaos/counter";
    private static final String LATEST_LEDGER = "/chaos/latest-ledger";
    private static final ObjectMapper JSON = new ObjectMapper();

    private interface Workload {
        void run(CuratorFramework client) throws Exception;
    }

    private static final class Mutex extends InterProcessMutex {
        Mutex(CuratorFramework client) {
            super(client, MUTEX);
        }

        String node() {
            return getLockPath();
        }
    }

    private final AtomicLong operations = new AtomicLong();
    private final String name;
    private final String servers;
    private final String ledgerRoot;
    private final FileOutputStream history;
    private final int sessionTimeout;
    private final int permits;
    private BookKeeper bookKeeper;

    private ChaosPeer(String[] arguments) throws IOException {
        name = arguments[0];
        servers = arguments[1];
        ledgerRoot = arguments[2];
        history = new FileOutputStream(arguments[3], true);
        sessionTimeout = Integer.parseInt(arguments[4]);
        permits = Integer.parseInt(arguments[5]);
        query("now", a -> now());
    }

    private void lock(CuratorFramework client) throws Exception {
        Mutex mutex = new Mutex(client);
        String op = begin("Mutex", null);
        boolean acquired = mutex.acquire(8, TimeUnit.SECONDS);
        end(op, acquired, null);
        if (acquired) {
            long token = client.checkExists().forPath(mutex.node()).getCzxid();
            hold(client, op, "Mutex", mutex.node(), token);
            mutex.release();
        }
    }

    private void takePermit(CuratorFramework client) throws Exception {
        String op = begin("Semaphore", null);
        Lease lease = new InterProcessSemaphoreV2(client, SEMAPHORE, permits).acquire(8, TimeUnit.SECONDS);
        end(op, lease != null, null);
        if (lease != null) {
            hold(client, op, "Semaphore", SEMAPHORE + "/leases/" + lease.getNodeName(), null);
            lease.close();
        }
    }

    /** A Java lock never tells that it is lost, so the quorum is asked whether its node is still there. */
    private void hold(CuratorFramework client, String op, String lock, String node, Long token) throws Exception {
        long from = now();
        rest(250);
        long until = now();
        client.transaction().forOperations(client.transactionOp().check().forPath(node));
        record("Held", fields("op", op, "lock", lock, "weight", 1, "token", token, "from", from, "until", until));
    }

    private void increment(CuratorFramework client) throws Exception {
        // On a dead connection this read fails before an increment is recorded. Every increment of unknown
        // outcome widens the range of values that the checker must accept.
        client.checkExists().forPath(COUNTER);
        String op = begin("Increment", null);
        AtomicValue<Long> result = new DistributedAtomicLong(client, COUNTER, new RetryNTimes(0, 0)).increment();
        end(op, result.succeeded(), result.succeeded() ? result.postValue() : null);
    }

    private void useQueue(CuratorFramework client) throws Exception {
        // If the reply to taking an item's lock is lost, Curator leaves the lock behind. Closing the client frees it.
        try (client;
                DistributedQueue<String> queue = QueueBuilder.builder(client, this, this, "/chaos/queue")
                        .lockPath("/chaos/queue-locks").putInBackground(false).buildQueue()) {
            queue.start();
            for (int i = 0; i < 6; i++) {
                rest(900);
                String op = begin("Put", "/chaos/journals/Put");
                queue.put(op);
                end(op, true, null);
            }
        }
    }

    @Override
    public void consumeMessage(String item) {
        record("Consumed", item);
        end(begin("Consume", null), true, null);
    }

    private synchronized BookKeeper bookKeeper() throws Exception {
        if (bookKeeper == null) {
            ClientConfiguration configuration = new ClientConfiguration()
                    .setMetadataServiceUri("zk+hierarchical://" + servers.replace(',', ';') + ledgerRoot);
            configuration.setZkTimeout(2 * sessionTimeout).setNumIOThreads(1).setNumWorkerThreads(1);
            bookKeeper = new BookKeeper(configuration);
        }
        return bookKeeper;
    }

    /** Writes a ledger, and then takes the newest one from whoever writes it. */
    private void useLedgers(CuratorFramework client) throws Exception {
        String creation = begin("LedgerCreate", null);
        WriteHandle writer = await(bookKeeper().newCreateLedgerOp()
                .withEnsembleSize(3).withWriteQuorumSize(2 + random(2)).withAckQuorumSize(2)
                .withDigestType(DigestType.CRC32).withPassword(new byte[0]).execute());
        end(creation, true, null);
        for (int round = 0, rounds = 1 + random(20); round < rounds; round++) {
            List<CompletableFuture<Void>> burst = new ArrayList<>();
            for (int entries = random(6); entries >= 0; entries--) {
                String op = begin("LedgerAppend", "ledger-" + writer.getId());
                burst.add(writer.appendAsync(bytes(op)).thenAccept(entry -> end(op, true, entry)));
            }
            CompletableFuture<Void> all = CompletableFuture.allOf(burst.toArray(new CompletableFuture<?>[0]));
            if (await(all.handle((unused, failure) -> failure != null))) {
                break;
            }
            // The ledger is announced only after its first entries. Otherwise the other clients would always
            // fence a slow writer before it had written anything.
            if (round == 0) {
                client.setData().forPath(LATEST_LEDGER, bytes(Long.toString(writer.getId())));
            }
            rest(350);
        }
        if (random(2) == 0) {
            await(writer.closeAsync().exceptionally(failure -> null));
        }
        recover(Long.parseLong(text(client.getData().forPath(LATEST_LEDGER))));
    }

    private void recover(long ledger) throws Exception {
        String op = begin("LedgerRecovery", null);
        ReadHandle reader = await(bookKeeper().newOpenLedgerOp().withLedgerId(ledger)
                .withDigestType(DigestType.CRC32).withPassword(new byte[0]).withRecovery(true).execute());
        List<String> values = new ArrayList<>();
        if (reader.getLastAddConfirmed() >= 0) {
            try (LedgerEntries entries = await(reader.readAsync(0, reader.getLastAddConfirmed()))) {
                entries.forEach(entry -> values.add(text(entry.getEntryBytes()).stripTrailing()));
            }
        }
        record("Read", fields("stream", "ledger-" + ledger, "first", 0, "values", values, "is_whole", true));
        end(op, true, null);
        await(reader.closeAsync());
    }

    private void repeat(Workload workload) {
        Thread thread = new Thread(() -> {
            while (true) {
                try (CuratorFramework client =
                        CuratorFrameworkFactory.builder().connectString(servers).ensembleTracker(false)
                                .sessionTimeoutMs(sessionTimeout).connectionTimeoutMs(sessionTimeout)
                                .retryPolicy(new RetryNTimes(0, 0)).build()) {
                    client.start();
                    while (client.getState() == CuratorFrameworkState.STARTED) {
                        rest(700);
                        workload.run(client);
                    }
                } catch (Exception failure) {
                    System.err.println(now() + " " + failure);
                }
            }
        });
        thread.start();
    }

    private String begin(String work, String stream) {
        String op = name + "/" + operations.getAndIncrement();
        record("Began", fields("op", op, "work", work, "stream", stream));
        return op;
    }

    /** An operation that throws is never ended, which leaves its outcome unknown. */
    private void end(String op, boolean confirmed, Long position) {
        record("Ended", fields("op", op, "verdict", confirmed ? "Confirmed" : "Failed", "position", position));
    }

    private void record(String kind, Object content) {
        synchronized (history) {
            try {
                String line = JSON.writeValueAsString(fields("at", now(), "by", name, "event", fields(kind, content)));
                history.write(bytes(line + "\n"));
            } catch (IOException failure) {
                throw new UncheckedIOException(failure);
            }
        }
    }

    private static Map<Object, Object> fields(Object... namesAndValues) {
        Map<Object, Object> fields = new HashMap<>();
        for (int i = 0; i < namesAndValues.length; i += 2) {
            fields.put(namesAndValues[i], namesAndValues[i + 1]);
        }
        return fields;
    }

    private static <T> T await(CompletableFuture<T> future) throws Exception {
        return future.get(20, TimeUnit.SECONDS);
    }

    private static long now() {
        return System.nanoTime() / 1000;
    }

    private static int random(int bound) {
        return ThreadLocalRandom.current().nextInt(bound);
    }

    private static void rest(int meanMillis) throws InterruptedException {
        Thread.sleep(random(2 * meanMillis));
    }

    @Override
    public void stateChanged(CuratorFramework client, ConnectionState state) {}

    @Override
    public byte[] serialize(String item) {
        return bytes(item);
    }

    @Override
    public String deserialize(byte[] bytes) {
        return text(bytes);
    }

    public static void main(String[] arguments) throws Exception {
        ChaosPeer peer = new ChaosPeer(arguments);
        peer.record("Joined", List.of(
                "Mutex", "Semaphore", "Increment", "Put", "Consume", "LedgerCreate", "LedgerAppend", "LedgerRecovery"));
        peer.repeat(peer::lock);
        peer.repeat(peer::takePermit);
        peer.repeat(peer::increment);
        peer.repeat(peer::useQueue);
        peer.repeat(peer::useLedgers);
        peer.serve();
    }
}
