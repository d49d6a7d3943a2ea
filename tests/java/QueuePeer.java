import java.io.Closeable;
import java.util.Arrays;
import java.util.Iterator;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.queue.DistributedDelayQueue;
import org.apache.curator.framework.recipes.queue.DistributedIdQueue;
import org.apache.curator.framework.recipes.queue.DistributedPriorityQueue;
import org.apache.curator.framework.recipes.queue.DistributedQueue;
import org.apache.curator.framework.recipes.queue.MultiItem;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueConsumer;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.recipes.queue.QueueSharder;
import org.apache.curator.framework.recipes.queue.QueueSharderPolicies;
import org.apache.curator.framework.recipes.queue.SimpleDistributedQueue;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.RetryNTimes;

/** One of Java Curator's queues at a time. Takes a connect string and a namespace. */
final class QueuePeer extends Peer implements QueueConsumer<String>, QueueSerializer<String> {
    /** The consumer holds an item with this text until the command "finish". */
    private static final String SLOW = "slow";

    private final BlockingQueue<String> consumed = new LinkedBlockingQueue<>();
    private final Semaphore finished = new Semaphore(0);
    private Closeable open = () -> {};

    private QueuePeer(CuratorFramework client) {
        // Takes the kind, the path, "consumer" or "producer", and perhaps a lock path.
        action("open", a -> {
            open.close();
            QueueBuilder<String> builder = QueueBuilder.builder(client, a[2].equals("consumer") ? this : null, this, a[1])
                    .putInBackground(false);
            start(a[0], a.length > 3 ? builder.lockPath(a[3]) : builder);
        });
        // Takes the path, and "consumer" or "producer". The sharder adds a shard at two items.
        action("shard", a -> {
            open.close();
            QueueConsumer<String> consumer = a[1].equals("consumer") ? this : null;
            QueueSharder<String, DistributedQueue<String>> sharder = new QueueSharder<>(client,
                    (unused, path) -> QueueBuilder.builder(client, consumer, this, path).putInBackground(false).buildQueue(),
                    a[0], a[0] + "-leader",
                    QueueSharderPolicies.builder().newQueueThreshold(2).maxQueues(2).thresholdCheckMs(50).build());
            action("put", items -> sharder.getQueue().putMulti(items(items)));
            sharder.start();
            open = sharder;
        });
        query("session-id", a -> client.getZookeeperClient().getZooKeeper().getSessionId());
        query("session-password", a -> Arrays.toString(client.getZookeeperClient().getZooKeeper().getSessionPasswd()));
        query("next", a -> consumed.take());
        query("poll", a -> consumed.poll());
        action("finish", a -> finished.release());
        action("offer", a -> new SimpleDistributedQueue(client, a[0]).offer(bytes(a[1])));
        query("take", a -> text(new SimpleDistributedQueue(client, a[0]).take()));
    }

    /** Defines "put", which takes a label and any number of items for one node. */
    private void start(String kind, QueueBuilder<String> builder) throws Exception {
        switch (kind) {
            case "fifo" -> {
                DistributedQueue<String> queue = builder.buildQueue();
                action("put", a -> queue.putMulti(items(a)));
                queue.start();
                open = queue;
            }
            case "priority" -> {
                DistributedPriorityQueue<String> queue = builder.buildPriorityQueue(0);
                action("put", a -> queue.putMulti(items(a), Integer.parseInt(a[0])));
                queue.start();
                open = queue;
            }
            case "delay" -> {
                DistributedDelayQueue<String> queue = builder.buildDelayQueue();
                action("put", a -> queue.putMulti(items(a), Long.parseLong(a[0])));
                queue.start();
                open = queue;
            }
            case "id" -> {
                DistributedIdQueue<String> queue = builder.buildIdQueue();
                action("put", a -> queue.put(a[1], a[0]));
                query("remove", a -> queue.remove(a[0]));
                queue.start();
                open = queue;
            }
            default -> throw new IllegalArgumentException(kind);
        }
    }

    private static MultiItem<String> items(String[] arguments) {
        Iterator<String> items = Arrays.stream(arguments).skip(1).iterator();
        return () -> items.hasNext() ? items.next() : null;
    }

    @Override
    public void consumeMessage(String item) throws InterruptedException {
        consumed.add(item);
        if (item.equals(SLOW)) {
            finished.acquire();
        }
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
        CuratorFramework client = CuratorFrameworkFactory.newClient(arguments[0], new RetryNTimes(10, 100));
        client.start();
        client.blockUntilConnected();
        new QueuePeer(client.usingNamespace(arguments[1].substring(1))).serve();
    }
}
