import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.ZooDefs;

/** Shows that Java Curator runs against the test servers. Takes a connect string. */
final class CuratorSmoke extends Peer {
    private InterProcessMutex mutex;

    private CuratorSmoke(CuratorFramework client) {
        query("create", a -> client.create().forPath(a[0], bytes(a[1])));
        query("get", a -> text(client.getData().forPath(a[0])));
        query("create-ttl", a -> client.create().withTtl(1).withMode(CreateMode.PERSISTENT_WITH_TTL).forPath(a[0]));
        action("forbid", a -> client.setACL().withACL(ZooDefs.Ids.READ_ACL_UNSAFE).forPath(a[0]));
        action("set", a -> client.setData().forPath(a[0], bytes(a[1])));
        action("auth", a -> client.getZookeeperClient().getZooKeeper().addAuthInfo("digest", bytes(a[0])));
        query("remove-server", a -> text(client.reconfig().leaving(a[0]).forEnsemble()));
        action("lock", a -> {
            mutex = new InterProcessMutex(client, a[0]);
            mutex.acquire();
        });
        action("unlock", a -> mutex.release());
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.builder()
                .connectString(arguments[0])
                .ensembleTracker(false)
                .retryPolicy(new RetryNTimes(10, 100))
                .build();
        client.start();
        client.blockUntilConnected();
        new CuratorSmoke(client).serve();
    }
}
