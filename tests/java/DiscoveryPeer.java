import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.nodes.GroupMember;
import org.apache.curator.framework.recipes.nodes.PersistentTtlNode;
import org.apache.curator.retry.RetryNTimes;
import org.apache.curator.x.discovery.ServiceDiscovery;
import org.apache.curator.x.discovery.ServiceDiscoveryBuilder;
import org.apache.curator.x.discovery.ServiceInstance;
import org.apache.curator.x.discovery.ServiceProvider;
import org.apache.curator.x.discovery.ServiceType;
import org.apache.curator.x.discovery.UriSpec;

/** Java Curator's service discovery, groups and TTL nodes. Takes a connect string and a namespace. */
final class DiscoveryPeer extends Peer {
    /** A payload of the user's own class. */
    public static final class Details {
        public String zone = "b";

        @Override
        public String toString() {
            return "zone " + zone;
        }
    }

    private final Map<String, ServiceInstance<Object>> registered = new HashMap<>();
    private ServiceProvider<Object> provider;
    private GroupMember member;
    private PersistentTtlNode ttlNode;

    private DiscoveryPeer(CuratorFramework client) throws Exception {
        ServiceDiscovery<Object> discovery = discovery(client, Object.class);
        ServiceDiscovery<Details> typed = discovery(client, Details.class);

        action("register", a -> {
            ServiceInstance<Object> instance = ServiceInstance.builder().name(a[0]).id(a[1])
                    .address("host").port(80).sslPort(443).registrationTimeUTC(1700000000000L)
                    .serviceType(ServiceType.valueOf(a[2])).payload(payload(a[1]))
                    .uriSpec(new UriSpec(a[3])).build();
            discovery.registerService(instance);
            registered.put(a[1], instance);
        });
        action("unregister", a -> discovery.unregisterService(registered.remove(a[0])));
        query("names", a -> discovery.queryForNames());
        query("describe", a -> describe(discovery.queryForInstance(a[0], a[1])));
        query("payload", a -> {
            Object payload = discovery.queryForInstance(a[0], a[1]).getPayload();
            return payload == null ? "null" : payload.getClass().getSimpleName() + " " + payload;
        });
        query("zone", a -> typed.queryForInstance(a[0], a[1]).getPayload().zone);
        action("provide", a -> {
            provider = discovery.serviceProviderBuilder().serviceName(a[0]).build();
            provider.start();
        });
        query("provided", a -> ids(provider.getAllInstances()));

        action("join", a -> {
            member = new GroupMember(client, a[0], a[1], bytes(a[2]));
            member.start();
            awaitCreateCallback(client, a[0] + "/" + a[1]);
        });
        action("set-member", a -> member.setThisData(bytes(a[0])));
        action("leave", a -> member.close());
        query("members", a -> {
            Map<String, String> members = new TreeMap<>();
            member.getCurrentMembers().forEach((id, data) -> members.put(id, text(data)));
            return members;
        });

        action("keep-ttl", a -> {
            ttlNode = new PersistentTtlNode(client, a[0], Long.parseLong(a[1]), bytes(a[2]));
            ttlNode.start();
            // If it were closed before the reply to its create arrives, it would delete the node.
            ttlNode.waitForInitialCreate(1, TimeUnit.MINUTES);
        });
        action("stop-ttl", a -> ttlNode.close());
    }

    /**
     * A member refuses new data until it has heard of its own node, and offers no way to wait for that. Callbacks run in
     * the order of their replies.
     */
    private static void awaitCreateCallback(CuratorFramework client, String node) throws Exception {
        while (client.checkExists().forPath(node) == null) {
            Thread.sleep(10);
        }
        CountDownLatch delivered = new CountDownLatch(1);
        client.sync().inBackground((c, event) -> delivered.countDown()).forPath(node);
        delivered.await();
    }

    private static <T> ServiceDiscovery<T> discovery(CuratorFramework client, Class<T> payload) throws Exception {
        ServiceDiscovery<T> discovery =
                ServiceDiscoveryBuilder.builder(payload).client(client).basePath("/services").build();
        discovery.start();
        return discovery;
    }

    private static Object payload(String kind) {
        return switch (kind) {
            case "details" -> new Details();
            case "text" -> "héllo";
            case "int" -> 7;
            case "long" -> 7_000_000_000L;
            case "list" -> new ArrayList<>(List.of("x", "y"));
            case "map" -> new HashMap<>(Map.of("k", List.of("v")));
            default -> null;
        };
    }

    private static String describe(ServiceInstance<?> it) {
        return List.of(it.getName(), it.getId(), it.getAddress(), it.getPort(), it.getSslPort(),
                it.getRegistrationTimeUTC(), it.getServiceType(), it.isEnabled(), it.buildUriSpec()).toString();
    }

    private static Collection<String> ids(Collection<ServiceInstance<Object>> instances) {
        return new TreeSet<>(instances.stream().map(ServiceInstance::getId).toList());
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.builder().connectString(arguments[0])
                .namespace(arguments[1]).retryPolicy(new RetryNTimes(10, 100)).build();
        client.start();
        client.blockUntilConnected();
        new DiscoveryPeer(client).serve();
    }
}
