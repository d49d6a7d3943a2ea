import java.lang.reflect.Method;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.zookeeper.AddWatchMode;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.KeeperException;
import org.apache.zookeeper.Op;
import org.apache.zookeeper.OpResult;
import org.apache.zookeeper.Watcher;
import org.apache.zookeeper.Watcher.WatcherType;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.ZooKeeper;
import org.apache.zookeeper.data.ACL;
import org.apache.zookeeper.data.Stat;

/** Uses each operation of ZooKeeper's own client. The test cuts the link at each look at /cut. */
public final class Tour {
    private static final List<ACL> OPEN = ZooDefs.Ids.OPEN_ACL_UNSAFE;

    public static void main(String[] args) throws Exception {
        BlockingQueue<String> events = new LinkedBlockingQueue<>();
        Watcher watcher = event -> {
            if (event.getType() == Watcher.Event.EventType.NodeDataChanged) {
                events.add(event.getPath());
            }
        };
        ZooKeeper zk = new ZooKeeper(args[0], 60_000, watcher);
        zk.addAuthInfo("digest", new byte[] {'a', ':', 'b'});
        same("/a", zk.create("/a", null, OPEN, CreateMode.PERSISTENT));
        zk.create("/a/box", new byte[1], OPEN, CreateMode.CONTAINER);
        zk.create("/a/", new byte[1], OPEN, CreateMode.EPHEMERAL_SEQUENTIAL, new Stat());
        zk.create("/a/ttl", null, OPEN, CreateMode.PERSISTENT_WITH_TTL, new Stat(), 600_000);
        same(1, zk.setData("/a", new byte[2], 0).getVersion());
        same(2, zk.getData("/a", true, null).length);
        same(zk.getChildren("/a", true).size(), zk.getChildren("/a", false, new Stat()).size());
        same(null, zk.exists("/none", true));
        zk.setACL("/a", zk.getACL("/a", new Stat()), -1);
        zk.sync("/a", (code, path, context) -> {}, null);
        same(3, zk.getAllChildrenNumber("/a"));
        same(1, zk.getEphemerals(args[0].substring(args[0].indexOf('/'))).size());
        // The client of 3.6 lacks this call.
        for (Method method : ZooKeeper.class.getMethods()) {
            if (method.getName().equals("whoAmI")) {
                same(2, ((List<?>) method.invoke(zk)).size());
            }
        }

        List<OpResult> results = zk.multi(List.of(
                Op.create("/b", null, OPEN, CreateMode.CONTAINER),
                Op.setData("/b", null, 0),
                Op.check("/b", 1),
                Op.delete("/b", -1)));
        same(true, ((OpResult.CreateResult) results.get(0)).getPath().endsWith("/b"));
        same(3, zk.multi(List.of(Op.getData("/a"), Op.getChildren("/a"), Op.getData("/b"))).size());
        try {
            zk.multi(List.of(Op.check("/a", -1), Op.delete("/b", -1), Op.check("/a", -1)));
            throw new AssertionError("the multi was committed");
        } catch (KeeperException.NoNodeException expected) {
            same(3, expected.getResults().size());
        }

        reconnect(zk);
        zk.addWatch("/a", AddWatchMode.PERSISTENT);
        zk.addWatch("/a", AddWatchMode.PERSISTENT_RECURSIVE);
        reconnect(zk);
        zk.removeWatches("/none", watcher, WatcherType.Any, false);
        zk.setData("/a/ttl", null, -1);
        same("/a/ttl", events.take());
        zk.getData("/a/box", true, null);
        for (WatcherType type : WatcherType.values()) {
            zk.removeAllWatches(type == WatcherType.Any ? "/a/box" : "/a", type, false);
        }
        zk.delete("/a/box", 0);
        zk.close();
    }

    private static void reconnect(ZooKeeper zk) throws Exception {
        same(false, isAnswered(zk, "/cut"));
        // The client also fails what is queued while it cleans up after the old connection.
        while (!isAnswered(zk, "/a")) {
            Thread.sleep(10);
        }
    }

    private static boolean isAnswered(ZooKeeper zk, String path) throws Exception {
        try {
            zk.exists(path, false);
            return true;
        } catch (KeeperException.ConnectionLossException lost) {
            return false;
        }
    }

    private static void same(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
