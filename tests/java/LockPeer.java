import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.leader.LeaderSelector;
import org.apache.curator.framework.recipes.leader.LeaderSelectorListenerAdapter;
import org.apache.curator.framework.recipes.leader.Participant;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.framework.recipes.locks.Revoker;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.retry.RetryNTimes;

/**
 * Contends for locks and leaderships with Java Curator. Takes a connect string.
 *
 * <p>A command named after a recipe chooses the one that {@code acquire} and {@code release} act on.
 */
final class LockPeer extends Peer {
    private static final String ID = "java";

    private interface Step {
        void run() throws Exception;
    }

    private interface Roll {
        Collection<Participant> call() throws Exception;
    }

    private final CuratorFramework client;
    private Step acquire;
    private Step release;
    private InterProcessLock lock;
    private InterProcessReadWriteLock readWrite;
    private CountDownLatch revoked;
    private Roll roll;
    private LeaderLatch started;

    private LockPeer(CuratorFramework client) {
        this.client = client;
        action("mutex", a -> use(new InterProcessMutex(client, a[0])));
        action("semaphore-mutex", a -> use(new InterProcessSemaphoreMutex(client, a[0])));
        action("multi", a -> use(new InterProcessMultiLock(client, Arrays.asList(a))));
        action("read", a -> use(new InterProcessReadWriteLock(client, a[0]).readLock()));
        action("write", a -> {
            readWrite = new InterProcessReadWriteLock(client, a[0]);
            use(readWrite.writeLock());
        });
        action("downgrade", a -> {
            readWrite.readLock().acquire();
            readWrite.writeLock().release();
            use(readWrite.readLock());
        });
        action("semaphore", a -> use(new InterProcessSemaphoreV2(client, a[0], Integer.parseInt(a[1])), a[2]));
        action("shared-semaphore", a -> {
            SharedCount limit = new SharedCount(client, a[1], 0);
            limit.start();
            use(new InterProcessSemaphoreV2(client, a[0], limit), a[2]);
        });
        action("revocable", a -> {
            InterProcessMutex mutex = new InterProcessMutex(client, a[0]);
            revoked = new CountDownLatch(1);
            mutex.makeRevocable(held -> revoked.countDown());
            use(mutex);
        });
        action("latch", a -> acquire = () -> latch(a[0]));
        action("start-latch", a -> {
            started = new LeaderLatch(client, a[0], ID);
            release = started::close;
            started.start();
        });
        query("leads", a -> leadsOnceSettled());
        action("selector", a -> acquire = () -> selector(a[0]));

        action("acquire", a -> acquire.run());
        action("release", a -> release.run());
        query("try", a -> lock.acquire(0, TimeUnit.MILLISECONDS));
        action("await-revocation", a -> revoked.await());
        action("revoke-holder", a -> Revoker.attemptRevoke(
                client, new InterProcessMutex(client, a[0]).getParticipantNodes().iterator().next()));
        query("participants", a -> roll.call().stream()
                .map(one -> (one.isLeader() ? "*" : "") + one.getId())
                .collect(Collectors.joining(",")));
    }

    private void use(InterProcessLock chosen) {
        lock = chosen;
        acquire = chosen::acquire;
        release = chosen::release;
    }

    private void use(InterProcessSemaphoreV2 semaphore, String permits) {
        List<Lease> leases = new ArrayList<>();
        acquire = () -> leases.addAll(semaphore.acquire(Integer.parseInt(permits)));
        release = () -> {
            semaphore.returnAll(leases);
            leases.clear();
        };
    }

    private void latch(String path) throws Exception {
        LeaderLatch latch = new LeaderLatch(client, path, ID);
        release = latch::close;
        roll = latch::getParticipants;
        latch.start();
        latch.await();
    }

    /**
     * Whether the started latch leads after it has handled every event so far. Events and callbacks run in order on one
     * thread, and the latch needs two round trips to react to an event, so five are enough.
     */
    private boolean leadsOnceSettled() throws Exception {
        for (int trips = 0; trips < 5; trips++) {
            CountDownLatch answered = new CountDownLatch(1);
            client.sync().inBackground((c, event) -> answered.countDown()).forPath("/");
            answered.await();
        }
        return started.hasLeadership();
    }

    private void selector(String path) throws Exception {
        CountDownLatch leading = new CountDownLatch(1);
        CountDownLatch done = new CountDownLatch(1);
        LeaderSelector selector = new LeaderSelector(client, path, new LeaderSelectorListenerAdapter() {
            @Override
            public void takeLeadership(CuratorFramework unused) throws Exception {
                leading.countDown();
                done.await();
            }
        });
        selector.setId(ID);
        release = done::countDown;
        roll = selector::getParticipants;
        selector.start();
        leading.await();
    }

    public static void main(String[] arguments) throws Exception {
        CuratorFramework client = CuratorFrameworkFactory.newClient(arguments[0], new RetryNTimes(10, 100));
        client.start();
        client.blockUntilConnected();
        new LockPeer(client).serve();
    }
}
