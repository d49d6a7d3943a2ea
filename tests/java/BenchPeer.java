import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Collectors;

/** The Java clients of the benchmark. Of each round, only {@code run} is measured. */
final class BenchPeer extends Peer {
    static final byte[] NODE_DATA = bytes("n".repeat(100));
    static final byte[] ENTRY_DATA = bytes("e".repeat(1024));
    static final int READS_IN_FLIGHT = 256;
    static final int APPENDS_IN_FLIGHT = 1000;

    /** A workload, which makes a round for a path or ledger. */
    interface Job {
        Round prepare(String subject) throws Exception;
    }

    interface Round {
        void run(Meter meter) throws Exception;

        /** Cleans up. A round of one large task returns the number of its operations. */
        default long finish() throws Exception {
            return 0;
        }
    }

    /** An operation that tells {@code done} when it has ended. */
    interface Operation {
        void send(Slot done) throws Exception;
    }

    /** The clock of a round, and its latencies in buckets that are 1% wide. */
    static final class Meter {
        private final long[] buckets = new long[3000];
        private final long end;

        Meter(long millis) {
            end = System.nanoTime() + millis * 1_000_000;
        }

        boolean isOver(long now) {
            return now - end >= 0;
        }

        /** Callers share a thread, or take turns. */
        void record(long nanos, long operations) {
            buckets[(int) Math.round(Math.log(Math.max(nanos, 1)) * 100)] += operations;
        }

        /** Keeps {@code depth} operations in flight. Each callback sends the next, which saves waking a thread. */
        void pipeline(int depth, Operation operation) throws Exception {
            CompletableFuture<Void> ended = new CompletableFuture<>();
            AtomicInteger open = new AtomicInteger(depth);
            for (int i = 0; i < depth; i++) {
                new Slot(this, operation, open, ended).send(System.nanoTime());
            }
            ended.get();
        }
    }

    /** One of the places in a pipeline. */
    static final class Slot {
        private final Meter meter;
        private final Operation operation;
        private final AtomicInteger open;
        private final CompletableFuture<Void> ended;
        private long start;

        Slot(Meter meter, Operation operation, AtomicInteger open, CompletableFuture<Void> ended) {
            this.meter = meter;
            this.operation = operation;
            this.open = open;
            this.ended = ended;
        }

        private void send(long now) {
            start = now;
            try {
                operation.send(this);
            } catch (Exception failure) {
                ended.completeExceptionally(failure);
            }
        }

        void done(boolean isRight) {
            long now = System.nanoTime();
            meter.record(now - start, 1);
            if (!isRight) {
                ended.completeExceptionally(new AssertionError("a wrong result"));
            } else if (!meter.isOver(now)) {
                send(now);
            } else if (open.decrementAndGet() == 0) {
                ended.complete(null);
            }
        }
    }

    private Round round;
    private Meter meter;
    private long nanos;

    private BenchPeer(Job job) {
        action("prepare", a -> round = job.prepare(a[0]));
        query("run", a -> {
            meter = new Meter(Long.parseLong(a[0]));
            long start = System.nanoTime();
            round.run(meter);
            nanos = System.nanoTime() - start;
            return nanos;
        });
        query("finish", a -> {
            meter.record(nanos, round.finish());
            round = null;
            return Arrays.stream(meter.buckets).mapToObj(Long::toString).collect(Collectors.joining(" "));
        });
    }

    /** The client's name, the servers' address, the job and its parameters. */
    public static void main(String[] a) throws Exception {
        Job job = switch (a[2]) {
            case "lock" -> new BenchCurator(a[0], a[1]).lock(Integer.parseInt(a[3]), Boolean.parseBoolean(a[4]));
            case "read" -> new BenchCurator(a[0], a[1]).read();
            case "cache" -> new BenchCurator(a[0], a[1]).cache();
            case "append" -> new BenchLedgers(a[0], a[1], true).append();
            case "catch-up" -> new BenchLedgers(a[0], a[1], true).catchUp();
            case "recover" -> new BenchLedgers(a[0], a[1], a[0].equals("java-tuned")).recover();
            default -> throw new IllegalArgumentException("no job " + a[2]);
        };
        new BenchPeer(job).serve();
    }
}
