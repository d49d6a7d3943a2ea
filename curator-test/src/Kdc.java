import java.io.File;
import org.apache.kerby.kerberos.kerb.server.SimpleKdcServer;

/** Arguments: a realm, a port and principals. The keytab of the n-th is written to n.keytab. */
public final class Kdc {
    public static void main(String[] arguments) throws Exception {
        SimpleKdcServer kdc = new SimpleKdcServer();
        File folder = new File("kerby");
        folder.mkdir();
        kdc.setWorkDir(folder);
        kdc.setKdcRealm(arguments[0]);
        kdc.setKdcHost("127.0.0.1");
        kdc.setKdcTcpPort(Integer.parseInt(arguments[1]));
        kdc.setAllowUdp(false);
        kdc.init();
        for (int index = 2; index < arguments.length; index++) {
            String principal = arguments[index] + "@" + arguments[0];
            kdc.createPrincipal(principal);
            kdc.exportPrincipal(principal, new File((index - 2) + ".keytab"));
        }
        kdc.start();
        Thread.currentThread().join();
    }
}
