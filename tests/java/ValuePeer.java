import java.util.StringJoiner;
import java.util.concurrent.CountDownLatch;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.atomic.AtomicValue;
import org.apache.curator.framework.recipes.atomic.CachedAtomicLong;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicInteger;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicValue;
import org.apache.curator.framework.recipes.atomic.PromotedToLock;
import org.apache.curator.framework.recipes.barriers.DistributedBarrier;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.framework.recipes.shared.SharedValue;
import org.apache.curator.retry.RetryForever;
import org.apache.curator.retry.RetryNTimes;

/** Java Curator's values and barriers. Takes a connect string and a namespace. */
final class ValuePeer extends Peer {
    private static final RetryForever PERSIST = new RetryForever(1);

    private final CuratorFramework client;
    private SharedCount count;
    private SharedValue value;
    private DistributedDoubleBarrier round;

    private ValuePeer(CuratorFramework client) {
        this.client = client;
        action("count-start", a -> {
            count = new SharedCount(client, a[0], Integer.parseInt(a[1]));
            count.start();
        });
        query("count-get", a -> count.getCount());
        query("count-try-set", a -> count.trySetCount(count.getVersionedValue(), Integer.parseInt(a[0])));
        action("value-start", a -> {
            value = new SharedValue(client, a[0], bytes(a[1]));
            value.start();
        });
        query("value-get", a -> text(value.getValue()));
        action("value-set", a -> value.setValue(bytes(a[0])));

        query("int-add", a -> won(new DistributedAtomicInteger(client, a[0], PERSIST).add(Integer.valueOf(a[1]))));
        query("bytes-swap", a -> text(won(
                new DistributedAtomicValue(client, a[0], PERSIST).compareAndSet(bytes(a[1]), bytes(a[2])))));
        query("increments", a -> {
            PromotedToLock lock = PromotedToLock.builder().lockPath(a[1]).retryPolicy(PERSIST).build();
            DistributedAtomicLong counter = new DistributedAtomicLong(client, a[0], new RetryNTimes(0, 0), lock);
            return repeat(a[2], unused -> won(counter.increment()));
        });
        query("ids", a -> {
            CachedAtomicLong ids = new CachedAtomicLong(new DistributedAtomicLong(client, a[0], PERSIST), 10);
            return repeat(a[1], unused -> won(ids.next()));
        });

        action("barrier-set", a -> barrier(a[0]).setBarrier());
        action("barrier-remove", a -> barrier(a[0]).removeBarrier());
        action("barrier-wait", a -> barrier(a[0]).waitOnBarrier());
        action("enter", a -> {
            round = new DistributedDoubleBarrier(client, a[0], Integer.parseInt(a[1]));
            round.enter();
            awaitWatchers();
        });
        action("leave", a -> round.leave());
    }

    /**
     * The last to enter a double barrier hears of its own flag. If that happens only while it waits to leave, it goes
     * early. Events pass through two threads, each in order.
     */
    private void awaitWatchers() throws Exception {
        CountDownLatch delivered = new CountDownLatch(1);
        client.sync().inBackground((c, event) -> client.runSafe(delivered::countDown)).forPath("/");
        delivered.await();
    }

    private DistributedBarrier barrier(String path) {
        return new DistributedBarrier(client, path);
    }

    private static <T> T won(AtomicValue<T> result) {
        if (!result.succeeded()) {
            throw new IllegalStateException("the update failed");
        }
        return result.postValue();
    }

    /** The answers of so many runs, separated by commas. */
    private static String repeat(String times, Query once) throws Exception {
        StringJoiner answers = new StringJoiner(",");
        for (int i = Integer.parseInt(times); i > 0; i--) {
            answers.add(once.run(new String[0]).toString());
        }
        return answers.toString();
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.newClient(arguments[0], new RetryNTimes(10, 100));
        client.start();
        client.blockUntilConnected();
        new ValuePeer(client.usingNamespace(arguments[1].substring(1))).serve();
    }
}
