import java.io.*;
import java.lang.reflect.Field;
import java.nio.charset.StandardCharsets;
import java.security.SecureRandom;
import java.util.*;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Collectors;
import jdk.jshell.*;

/** Runs Java cells in JShell for hutch_bridge.py, which describes the orders and reports. */
public class Worker {
    private final JShell shell = JShell.builder().executionEngine("local").build();
    private final InputStream orders;
    private final OutputStream reports;
    /** The map behind System.getenv. */
    private final Map<String, String> env;
    private final Map<String, String> saved = new HashMap<>();
    private volatile boolean interrupted;

    @SuppressWarnings("unchecked")
    private Worker(String orders, String reports) throws Exception {
        this.orders = new BufferedInputStream(new FileInputStream("/proc/self/fd/" + orders));
        this.reports = new FileOutputStream("/proc/self/fd/" + reports);
        env = (Map<String, String>) field("java.util.Collections$UnmodifiableMap", "m").get(System.getenv());
        env.remove("HUTCH_KERNEL_DIR");
        env.forEach(System::setProperty);
    }

    public static void main(String[] args) throws Exception {
        new Worker(args[0], args[1]).serve();
    }

    private static Field field(String owner, String name) throws ReflectiveOperationException {
        Field field = Class.forName(owner).getDeclaredField(name);
        field.setAccessible(true);
        return field;
    }

    private void serve() throws Exception {
        sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> {
            interrupted = true;
            shell.stop();
        });
        for (String name : "io math net nio.file time util util.concurrent util.function util.regex util.stream".split(" ")) {
            shell.eval("import java." + name + ".*;");
        }
        while (true) {
            report("done", "", "", "");
            String order;
            do {
                order = read();
                obey(order, read(), read());
            } while (!order.equals("run"));
        }
    }

    private void obey(String order, String name, String value) throws Exception {
        switch (order) {
            case "set" -> set(name, value);
            case "unset" -> set(name, null);
            case "once" -> {
                saved.put(name, env.get(name));
                set(name, value);
            }
            case "seed" -> reseed();
            default -> {
                run(value);
                saved.forEach(this::set);
                saved.clear();
            }
        }
    }

    /** E2B's users read variables as system properties, so each is both. */
    private void set(String name, String value) {
        if (value == null) {
            env.remove(name);
            System.clearProperty(name);
        } else {
            env.put(name, value);
            System.setProperty(name, value);
        }
    }

    private void reseed() throws ReflectiveOperationException {
        SecureRandom source = new SecureRandom();
        ((Random) field("java.lang.Math$RandomNumberGeneratorHolder", "randomNumberGenerator").get(null)).setSeed(source.nextLong());
        ((AtomicLong) field("java.util.concurrent.ThreadLocalRandom", "seeder").get(null)).set(source.nextLong());
        field("java.util.Collections", "r").set(null, null);
    }

    private void run(String code) throws IOException {
        interrupted = false;
        String result = null;
        while (!code.isBlank()) {
            SourceCodeAnalysis.CompletionInfo next = shell.sourceCodeAnalysis().analyzeCompletion(code);
            if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
            boolean complete = next.completeness().isComplete();
            result = null;
            for (SnippetEvent event : shell.eval(complete ? next.source() : code)) {
                if (event.causeSnippet() != null) continue;
                if (failed(event)) return;
                Snippet.SubKind kind = event.snippet().subKind();
                if (kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND || event.snippet().kind() == Snippet.Kind.EXPRESSION
                        && kind != Snippet.SubKind.ASSIGNMENT_SUBKIND) {
                    result = event.value();
                }
            }
            code = complete ? next.remaining() : "";
        }
        if (result != null && !result.isEmpty() && !result.equals("null")) report("result", result, "", "");
    }

    /** Reports what went wrong with a snippet, if anything did. */
    private boolean failed(SnippetEvent event) throws IOException {
        if (interrupted) {
            report("error", "Interrupted", "the cell was interrupted", "");
        } else if (event.status() == Snippet.Status.REJECTED) {
            String problems = shell.diagnostics(event.snippet()).map(d -> d.getMessage(Locale.ROOT)).collect(Collectors.joining("\n"));
            report("error", "CompilationError", problems, event.snippet().source().strip() + "\n" + problems);
        } else if (event.exception() != null) {
            JShellException thrown = event.exception();
            String name = thrown instanceof EvalException e ? e.getExceptionClassName() : thrown.getClass().getSimpleName();
            String message = Objects.toString(thrown.getMessage(), "");
            String frames = Arrays.stream(thrown.getStackTrace()).map(frame -> "\n\tat " + frame).collect(Collectors.joining());
            report("error", name, message, name + ": " + message + frames);
        } else {
            return false;
        }
        return true;
    }

    private String read() throws IOException {
        ByteArrayOutputStream field = new ByteArrayOutputStream();
        for (int b; (b = orders.read()) != 0; field.write(b)) {
            if (b < 0) System.exit(0);
        }
        return field.toString(StandardCharsets.UTF_8);
    }

    private void report(String... fields) throws IOException {
        System.out.flush();
        System.err.flush();
        StringBuilder text = new StringBuilder();
        for (String field : fields) text.append(field.replace('\0', '\ufffd')).append('\0');
        reports.write(text.toString().getBytes(StandardCharsets.UTF_8));
    }
}
