import java.util.ArrayList;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.imps.ProtectedUtils;
import org.apache.curator.framework.schema.Schema;
import org.apache.curator.framework.schema.SchemaSet;
import org.apache.curator.framework.schema.SchemaSetLoader;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.CreateMode;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.data.ACL;
import org.apache.zookeeper.data.Id;
import org.apache.zookeeper.server.auth.DigestAuthenticationProvider;

/** Java Curator's framework. Takes a connect string, a namespace and digest credentials. */
final class FrameworkPeer extends Peer {
    private FrameworkPeer(CuratorFramework client) {
        action("create", a -> client.create().creatingParentsIfNeeded().forPath(a[0], bytes(a[1])));
        action("create-null", a -> client.create().forPath(a[0], null));
        action("create-compressed", a -> client.create().compressed().forPath(a[0], bytes(a[1])));
        action("commit-compressed", a -> client.transaction()
                .forOperations(client.transactionOp().setData().compressed().forPath(a[0], bytes(a[1]))));
        query("create-protected", a -> client.create()
                .withProtection()
                .withMode(CreateMode.PERSISTENT_SEQUENTIAL)
                .forPath(a[0]));
        action("create-for", a -> {
            Id reader = new Id("digest", DigestAuthenticationProvider.generateDigest(a[2]));
            List<ACL> acl = new ArrayList<>(ZooDefs.Ids.CREATOR_ALL_ACL);
            acl.add(new ACL(ZooDefs.Perms.READ, reader));
            client.create().withACL(acl).forPath(a[0], bytes(a[1]));
        });
        query("get", a -> text(client.getData().forPath(a[0])));
        query("get-decompressed", a -> text(client.getData().decompressed().forPath(a[0])));
        action("set", a -> client.setData().forPath(a[0], bytes(a[1])));
        query("acl", a -> client.getACL().forPath(a[0]).stream()
                .map(entry -> entry.getPerms() + " " + entry.getId().getId().split(":")[0])
                .collect(Collectors.joining(",")));
        query("unprotected", a -> ProtectedUtils.normalize(a[0]));
        query("schema", a -> {
            SchemaSet schemas = new SchemaSetLoader(a[0], null).toSchemaSet(true);
            Schema schema = schemas.getSchema(a[1]);
            return schema.getName() + " " + schema.getEphemeral() + " " + schema.canBeDeleted();
        });
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.builder()
                .connectString(arguments[0])
                .namespace(arguments[1])
                .authorization("digest", bytes(arguments[2]))
                .retryPolicy(new RetryNTimes(10, 100))
                .build();
        client.start();
        client.blockUntilConnected();
        new FrameworkPeer(client).serve();
    }
}
