import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BiFunction;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.cache.CuratorCacheListener;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.queue.DistributedQueue;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueConsumer;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.ZKUtil;

/** The benchmark's workloads for Curator. */
final class BenchCurator {
    private final String address;

    /** The arguments are the client's name, the servers' address, the job and its parameters. */
    public static void main(String[] a) throws Exception {
        BenchCurator curator = new BenchCurator(a[0], a[1]);
        new BenchPeer(switch (a[2]) {
            case "lock" -> curator.lock(Integer.parseInt(a[3]), Boolean.parseBoolean(a[4]));
            case "lock-acquire" -> curator.acquire();
            case "lock-fresh" -> curator.lockFreshKeys();
            case "semaphore" -> curator.semaphore();
            case "counter" -> curator.counter();
            case "queue" -> curator.queue();
            case "delete-tree" -> curator.deleteTree();
            case "read" -> curator.read();
            case "cache" -> curator.cache();
            default -> throw new IllegalArgumentException("no job " + a[2]);
        }).serve();
    }

    BenchCurator(String client, String address) {
        this.address = address;
        if (client.equals("java-netty")) {
            System.setProperty("zookeeper.clientCnxnSocket", "org.apache.zookeeper.ClientCnxnSocketNetty");
        }
    }

    private CuratorFramework connect() throws InterruptedException {
        CuratorFramework zk = CuratorFrameworkFactory.newClient(address, 40_000, 30_000, new ExponentialBackoffRetry(100, 3));
        zk.start();
        zk.blockUntilConnected();
        return zk;
    }

    private List<CuratorFramework> connect(int count) throws InterruptedException {
        List<CuratorFramework> sessions = new ArrayList<>();
        while (sessions.size() < count) {
            sessions.add(connect());
        }
        return sessions;
    }

    /** Gives each element of {@code sessions} a thread, which repeats the step that {@code turn} makes for it. */
    private static BenchPeer.Job contend(List<CuratorFramework> sessions, BiFunction<CuratorFramework, String, BenchPeer.Step> turn) {
        ExecutorService threads = Executors.newFixedThreadPool(sessions.size());
        return path -> meter -> {
            List<Callable<Void>> tasks = sessions.stream().<Callable<Void>>map(zk -> () -> {
                meter.repeat(turn.apply(zk, path));
                return null;
            }).toList();
            for (Future<Void> ended : threads.invokeAll(tasks)) {
                ended.get();
            }
        };
    }

    BenchPeer.Job lock(int contenders, boolean work) throws InterruptedException {
        AtomicLong turns = new AtomicLong();
        return contend(connect(contenders), (zk, path) -> {
            InterProcessMutex mutex = new InterProcessMutex(zk, path);
            return () -> {
                mutex.acquire();
                long turn = turns.incrementAndGet();
                if (work) {
                    zk.getData().forPath("/node");
                }
                BenchPeer.check(turns.get() == turn, "two threads held the lock");
                mutex.release();
            };
        });
    }

    BenchPeer.Job acquire() throws InterruptedException {
        CuratorFramework zk = connect();
        return path -> meter -> {
            InterProcessMutex mutex = new InterProcessMutex(zk, path);
            do {
                long start = System.nanoTime();
                mutex.acquire();
                meter.record(System.nanoTime() - start, 1);
                meter.exclude(mutex::release);
            } while (!meter.isOver(System.nanoTime()));
        };
    }

    BenchPeer.Job lockFreshKeys() throws InterruptedException {
        CuratorFramework zk = connect();
        AtomicLong keys = new AtomicLong();
        return path -> meter -> meter.repeat(() -> {
            InterProcessMutex mutex = new InterProcessMutex(zk, path + "/key-" + keys.incrementAndGet());
            mutex.acquire();
            mutex.release();
        });
    }

    BenchPeer.Job semaphore() throws InterruptedException {
        return contend(connect(BenchPeer.SEMAPHORE_SESSIONS), (zk, path) -> {
            InterProcessSemaphoreV2 semaphore = new InterProcessSemaphoreV2(zk, path, BenchPeer.SEMAPHORE_PERMITS);
            return () -> semaphore.acquire().close();
        });
    }

    /** A thread that loses a race tries again at once. A pause, or promotion to a lock, would leave the counter idle. */
    BenchPeer.Job counter() throws InterruptedException {
        return contend(Collections.nCopies(BenchPeer.COUNTER_TASKS, connect()), (zk, path) -> {
            DistributedAtomicLong counter = new DistributedAtomicLong(zk, path, new RetryNTimes(Integer.MAX_VALUE, 0));
            return () -> BenchPeer.check(counter.increment().succeeded(), "an increment failed");
        });
    }

    BenchPeer.Job queue() throws InterruptedException {
        CuratorFramework producer = connect();
        CuratorFramework consumer = connect();
        return path -> new QueueRound(producer, consumer, path);
    }

    /** An item's latency lasts from the call of its put until the consumer has it. */
    private static final class QueueRound implements BenchPeer.Round, QueueConsumer<Long>, QueueSerializer<Long> {
        private final CuratorFramework zk;
        private final String path;
        private final DistributedQueue<Long> producer;
        private final DistributedQueue<Long> consumer;
        /** Has a permit for each item that the producer may put before the consumer finishes another. */
        private final Semaphore room = new Semaphore(BenchPeer.ITEMS_IN_FLIGHT);
        /** When the put of each unfinished item began. */
        private final Map<Long, Long> starts = new ConcurrentHashMap<>();
        private volatile BenchPeer.Meter meter;

        QueueRound(CuratorFramework producing, CuratorFramework consuming, String path) throws Exception {
            this.zk = producing;
            this.path = path;
            producer = QueueBuilder.builder(producing, null, this, path).putInBackground(true).buildQueue();
            // Without a lock path, Java deletes an item before it delivers it, which is at most once.
            consumer = QueueBuilder.builder(consuming, this, this, path).lockPath(path + "-locks").buildQueue();
            producer.start();
            consumer.start();
        }

        @Override
        public void run(BenchPeer.Meter meter) throws Exception {
            this.meter = meter;
            long item = 0;
            do {
                room.acquire();
                starts.put(item, System.nanoTime());
                producer.put(item++);
            } while (!meter.isOver(System.nanoTime()));
            room.acquire(BenchPeer.ITEMS_IN_FLIGHT);
        }

        @Override
        public void consumeMessage(Long item) {
            // An item that came twice would throw here, be put back, and so fail the round.
            meter.record(System.nanoTime() - starts.remove(item), 1);
            room.release();
        }

        @Override
        public long finish() throws Exception {
            // Closing the consumer would interrupt its delete of the last item.
            while (!zk.getChildren().forPath(path + "-locks").isEmpty()) {
                Thread.sleep(1);
            }
            producer.close();
            consumer.close();
            return 0;
        }

        @Override
        public byte[] serialize(Long item) {
            return ByteBuffer.wrap(BenchPeer.NODE_DATA.clone()).putLong(item).array();
        }

        @Override
        public Long deserialize(byte[] bytes) {
            return ByteBuffer.wrap(bytes).getLong();
        }

        @Override
        public void stateChanged(CuratorFramework client, ConnectionState state) {}
    }

    /** ZooKeeper's own helper deletes in batches, whereas Curator's {@code deletingChildrenIfNeeded} deletes one by one. */
    BenchPeer.Job deleteTree() throws InterruptedException {
        CuratorFramework zk = connect();
        return BenchPeer.once(path -> {
            BenchPeer.check(ZKUtil.deleteRecursive(zk.getZookeeperClient().getZooKeeper(), path, 1000), "a batch failed");
            return BenchPeer.TREE_NODES;
        });
    }

    BenchPeer.Job read() throws InterruptedException {
        CuratorFramework zk = connect();
        return path -> meter -> meter.pipeline(BenchPeer.READS_IN_FLIGHT, slot -> zk.getData()
                .inBackground((client, event) -> slot.done(Arrays.equals(event.getData(), BenchPeer.NODE_DATA)))
                .forPath(path));
    }

    BenchPeer.Job cache() throws InterruptedException {
        CuratorFramework zk = connect();
        return path -> new BenchPeer.Round() {
            private final CuratorCache cache = CuratorCache.build(zk, path);

            @Override
            public void run(BenchPeer.Meter meter) throws InterruptedException {
                CountDownLatch ready = new CountDownLatch(1);
                cache.listenable().addListener(CuratorCacheListener.builder().forInitialized(ready::countDown).build());
                cache.start();
                ready.await();
            }

            @Override
            public long finish() {
                try (cache) {
                    return cache.stream().filter(node -> Arrays.equals(node.getData(), BenchPeer.NODE_DATA)).count();
                }
            }
        };
    }
}
