import java.time.Duration;
import java.util.List;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.retry.RetryNTimes;
import org.apache.curator.x.async.AsyncCuratorFramework;
import org.apache.curator.x.async.api.AsyncTransactionOp;
import org.apache.curator.x.async.migrations.Migration;
import org.apache.curator.x.async.migrations.MigrationManager;
import org.apache.curator.x.async.migrations.MigrationSet;
import org.apache.zookeeper.CreateMode;

/** Applies the first few of a list of migrations. Takes a connect string and a namespace. */
final class MigrationPeer extends Peer {
    private MigrationPeer(AsyncCuratorFramework client) {
        AsyncTransactionOp op = client.transactionOp();
        List<Migration> all = List.of(
                () -> List.of(
                        op.create().forPath("/a", new byte[0]),
                        op.create().forPath("/a/b,%}é", new byte[] {0, 10, 127, -128, -1})),
                () -> List.of(
                        op.check().withVersion(0).forPath("/a"),
                        op.setData().forPath("/a", bytes("one")),
                        op.create().withMode(CreateMode.PERSISTENT_SEQUENTIAL).forPath("/a/n-", bytes("x")),
                        op.create().withMode(CreateMode.CONTAINER).forPath("/box", bytes("x"))),
                () -> List.of(op.delete().forPath("/a/b,%}é")),
                () -> List.of(op.setData().withVersion(1).forPath("/a", bytes("two"))));
        MigrationManager manager =
                new MigrationManager(client, "/locks", "/done", Runnable::run, Duration.ofSeconds(60));
        action("migrate", a -> manager.migrate(MigrationSet.build("app", all.subList(0, Integer.parseInt(a[0]))))
                .toCompletableFuture()
                .get());
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.builder()
                .connectString(arguments[0])
                .namespace(arguments[1])
                .retryPolicy(new RetryNTimes(10, 100))
                .build();
        client.start();
        client.blockUntilConnected();
        new MigrationPeer(AsyncCuratorFramework.wrap(client)).serve();
    }
}
