import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Collectors;

/**
 * What the benchmark's Java clients share: the commands of the harness, and the meter.
 *
 * <p>Each round has three commands. {@code prepare} names the path or ledger to work on. {@code run}
 * does the measured work, and its answer is the time taken. The answer to {@code finish} is the latencies.
 */
final class BenchPeer extends Peer {
    // The harness has the same constants, in workload.rs.
    static final byte[] NODE_DATA = bytes("n".repeat(100));
    static final byte[] ENTRY_DATA = bytes("e".repeat(1024));
    static final int READS_IN_FLIGHT = 256;
    static final int APPENDS_IN_FLIGHT = 1000;
    static final int RECORDS_IN_FLIGHT = 10_000;
    static final int ITEMS_IN_FLIGHT = 64;
    static final int SEMAPHORE_SESSIONS = 8;
    static final int SEMAPHORE_PERMITS = 4;
    static final int COUNTER_TASKS = 64;
    static final int LOG_RECORDS = 1_000_000;
    static final int TREE_NODES = 10_000;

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

    /** One large task on a path or ledger. It returns the number of its operations. */
    interface Task {
        long run(String subject) throws Exception;
    }

    /** A step that blocks until it has ended. */
    interface Step {
        void run() throws Exception;
    }

    /** An operation that is sent without blocking, and calls {@link Slot#done} when it has ended. */
    interface Operation {
        void send(Slot done) throws Exception;
    }

    /** The clock of a round, and its latencies in buckets that are 1% wide. */
    static final class Meter {
        private final long[] buckets = new long[3000];
        private final long end;
        private long excludedNanos;

        Meter(long millis) {
            end = System.nanoTime() + millis * 1_000_000;
        }

        boolean isOver(long now) {
            return now - end >= 0;
        }

        /** This is not thread-safe, so callers on several threads must synchronize on the meter. */
        void record(long nanos, long operations) {
            buckets[(int) Math.round(Math.log(Math.max(nanos, 1)) * 100)] += operations;
        }

        /** Runs {@code step} again and again until the round ends. Several threads may call this at once. */
        void repeat(Step step) throws Exception {
            long start = System.nanoTime();
            do {
                step.run();
                long now = System.nanoTime();
                synchronized (this) {
                    record(now - start, 1);
                }
                start = now;
            } while (!isOver(start));
        }

        /** Runs a step that is not part of the round's time. */
        void exclude(Step step) throws Exception {
            long start = System.nanoTime();
            step.run();
            excludedNanos += System.nanoTime() - start;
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

    /** One place in a pipeline. It has one operation in flight until the round ends. */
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

    BenchPeer(Job job) {
        action("prepare", a -> round = job.prepare(a[0]));
        query("run", a -> {
            meter = new Meter(Long.parseLong(a[0]));
            long start = System.nanoTime();
            round.run(meter);
            nanos = System.nanoTime() - start - meter.excludedNanos;
            return nanos;
        });
        query("finish", a -> {
            meter.record(nanos, round.finish());
            round = null;
            return Arrays.stream(meter.buckets).mapToObj(Long::toString).collect(Collectors.joining(" "));
        });
    }

    /** A workload whose round is one large task. */
    static Job once(Task task) {
        return subject -> new Round() {
            private long operations;

            @Override
            public void run(Meter meter) throws Exception {
                operations = task.run(subject);
            }

            @Override
            public long finish() {
                return operations;
            }
        };
    }

    static void check(boolean isRight, String problem) {
        if (!isRight) {
            throw new AssertionError(problem);
        }
    }
}
