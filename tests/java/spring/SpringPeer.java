import java.util.HashMap;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.retry.RetryNTimes;
import org.apache.curator.x.discovery.ServiceDiscovery;
import org.apache.curator.x.discovery.ServiceDiscoveryBuilder;
import org.springframework.cloud.client.ServiceInstance;
import org.springframework.cloud.loadbalancer.support.ServiceInstanceListSuppliers;
import org.springframework.cloud.zookeeper.discovery.ZookeeperDiscoveryClient;
import org.springframework.cloud.zookeeper.discovery.ZookeeperInstance;
import org.springframework.cloud.zookeeper.discovery.ZookeeperServiceInstanceListSupplier;
import org.springframework.cloud.zookeeper.discovery.dependency.ZookeeperDependencies;
import org.springframework.cloud.zookeeper.serviceregistry.ServiceInstanceRegistration;
import org.springframework.cloud.zookeeper.serviceregistry.ZookeeperRegistration;
import org.springframework.cloud.zookeeper.serviceregistry.ZookeeperServiceRegistry;

/** Spring Cloud Zookeeper's registry, and what its balancer chooses from. Takes a connect string and a namespace. */
final class SpringPeer extends Peer {
    private ZookeeperRegistration registration;

    private SpringPeer(ServiceDiscovery<ZookeeperInstance> discovery) {
        ZookeeperServiceRegistry registry = new ZookeeperServiceRegistry(discovery);
        ZookeeperDiscoveryClient client = new ZookeeperDiscoveryClient(discovery, null, null);

        action("register", a -> {
            registration = ServiceInstanceRegistration.builder().defaultUriSpec().name(a[0]).address("spring")
                    .port(8080).payload(new ZookeeperInstance("1", a[0], new HashMap<>())).build();
            registry.register(registration);
        });
        action("status", a -> registry.setStatus(registration, a[0]));
        query("balanced", a -> {
            var all = ServiceInstanceListSuppliers.from(a[0], client.getInstances(a[0]).toArray(ServiceInstance[]::new));
            var up = new ZookeeperServiceInstanceListSupplier(all, new ZookeeperDependencies());
            return up.get().blockFirst().stream().map(ServiceInstance::getUri).toList();
        });
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.builder().connectString(arguments[0])
                .namespace(arguments[1]).retryPolicy(new RetryNTimes(10, 100)).build();
        client.start();
        client.blockUntilConnected();
        var discovery = ServiceDiscoveryBuilder.builder(ZookeeperInstance.class).client(client).basePath("/services").build();
        discovery.start();
        new SpringPeer(discovery).serve();
    }
}
