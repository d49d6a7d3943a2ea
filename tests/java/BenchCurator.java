import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.cache.CuratorCacheListener;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** The benchmark's workloads for Curator. */
final class BenchCurator {
    private final String address;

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

    BenchPeer.Job lock(int contenders, boolean work) throws InterruptedException {
        List<CuratorFramework> sessions = new ArrayList<>();
        while (sessions.size() < contenders) {
            sessions.add(connect());
        }
        ExecutorService threads = Executors.newFixedThreadPool(contenders);
        AtomicLong turns = new AtomicLong();
        return path -> meter -> {
            List<Callable<Void>> tasks = sessions.stream().<Callable<Void>>map(zk -> () -> {
                InterProcessMutex mutex = new InterProcessMutex(zk, path);
                long start = System.nanoTime();
                do {
                    mutex.acquire();
                    long turn = turns.incrementAndGet();
                    if (work) {
                        zk.getData().forPath("/node");
                    }
                    if (turns.get() != turn) {
                        throw new AssertionError("two holders");
                    }
                    mutex.release();
                    long now = System.nanoTime();
                    synchronized (meter) {
                        meter.record(now - start, 1);
                    }
                    start = now;
                } while (!meter.isOver(start));
                return null;
            }).toList();
            for (Future<Void> ended : threads.invokeAll(tasks)) {
                ended.get();
            }
        };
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
