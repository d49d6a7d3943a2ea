import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/**
 * The command loop of a Java program that a Rust test drives through {@code JavaPeer}.
 *
 * <p>A subclass registers its commands and calls {@link #serve}. A request is a line of words
 * separated by tabs; its answer is {@code ok} or {@code err}, a tab and a text. Commands run in order
 * on one thread, so a lock that one takes another can release.
 */
abstract class Peer {
    /** A command whose result, as text, is the answer. */
    interface Query {
        Object run(String[] arguments) throws Exception;
    }

    /** A command with an empty answer. */
    interface Action {
        void run(String[] arguments) throws Exception;
    }

    private static final PrintStream ANSWERS =
            new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);

    static {
        System.setOut(System.err);
    }

    private final Map<String, Query> commands = new HashMap<>();

    final void query(String name, Query query) {
        commands.put(name, query);
    }

    final void action(String name, Action action) {
        query(name, arguments -> {
            action.run(arguments);
            return "";
        });
    }

    static byte[] bytes(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }

    static String text(byte[] bytes) {
        return new String(bytes, StandardCharsets.UTF_8);
    }

    /** Says that the peer is ready, and runs commands until its input ends. */
    final void serve() throws IOException {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        answer("ok", "ready");
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = Arrays.stream(line.split("\t", -1)).map(Peer::unescape).toArray(String[]::new);
            try {
                Query command = commands.get(words[0]);
                if (command == null) {
                    throw new IllegalArgumentException("no command " + words[0]);
                }
                answer("ok", command.run(Arrays.copyOfRange(words, 1, words.length)));
            } catch (Exception | AssertionError | LinkageError failure) {
                failure.printStackTrace();
                answer("err", failure);
            }
        }
        System.exit(0);
    }

    private static void answer(String verdict, Object value) {
        String escaped = String.valueOf(value).replace("%", "%25").replace("\n", "%0A").replace("\r", "%0D");
        ANSWERS.println(verdict + "\t" + escaped);
    }

    private static String unescape(String word) {
        return word.replace("%0D", "\r").replace("%0A", "\n").replace("%09", "\t").replace("%25", "%");
    }
}
