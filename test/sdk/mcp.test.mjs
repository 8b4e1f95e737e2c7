// The official client, on both transports. HUTCH is the program, for stdio.
import assert from "node:assert/strict";
import http from "node:http";
import { after, before, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { Sandbox } from "e2b";

const overStdio = (...flags) => new StdioClientTransport({ command: process.env.HUTCH, args: ["mcp", ...flags], env: process.env });
const overHttp = (query = "") =>
  new StreamableHTTPClientTransport(new URL(`${process.env.E2B_API_URL}/mcp${query}`), {
    requestInit: { headers: { Authorization: `Bearer ${process.env.E2B_API_KEY}` } },
  });

async function open(transport, options) {
  const client = new Client({ name: "test", version: "1" }, options);
  await client.connect(transport, { timeout: 120_000 });
  const call = async (name, args = {}, more = {}) => {
    const { content, isError } = await client.callTool({ name, arguments: args }, { timeout: 120_000, ...more });
    const text = content.map((block) => block.text ?? "").join("");
    return { text, failed: isError === true, images: content.filter((block) => block.type === "image") };
  };
  const expecting = (failed) => async (name, args) => {
    const result = await call(name, args);
    assert.equal(result.failed, failed, result.text);
    return result.text;
  };
  const ok = expecting(false);
  const close = async () => {
    await transport.terminateSession?.();
    await client.close();
  };
  return { client, call, ok, fails: expecting(true), sh: (command) => ok("run_command", { command }), close };
}

async function until(condition) {
  for (const deadline = Date.now() + 120_000; !(await condition()); await sleep(50)) {
    assert.ok(Date.now() < deadline, `still not: ${condition}`);
  }
}

// Node need not resolve names under localhost.
const browse = (url, host = url.host) =>
  new Promise((resolve, reject) => {
    http.get({ host: "127.0.0.1", port: url.port, path: url.pathname, headers: { host } }, async (reply) => {
      resolve({ status: reply.statusCode, body: Buffer.concat(await reply.toArray()).toString() });
    }).on("error", reject);
  });

const pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
const isChart = ({ mimeType, data }) => mimeType === "image/png" && Buffer.from(data, "base64").readUInt32BE(16) > 300;

const transports = {
  stdio: () => overStdio("--template", "base", "--allow", "One.test"),
  http: () => overHttp("?template=base&allow=One.test"),
};

for (const [name, transport] of Object.entries(transports)) {
  describe(name, () => {
    let s;
    // A client that prefers the newest revision gets it on stdio, and falls back over HTTP.
    before(async () => (s = await open(transport(), { versionNegotiation: { mode: "auto", probe: { timeoutMs: 120_000 } } })));
    after(() => s.close());

    test("describes ten tools and the network", async () => {
      const { tools } = await s.client.listTools();
      assert.equal(tools.length, 10);
      for (const tool of tools) {
        for (const part of [tool, ...Object.values(tool.inputSchema.properties ?? {})]) assert.ok(part.description, tool.name);
      }
      assert.match(s.client.getInstructions(), /can reach only One.test\./);
      assert.equal(s.client.getNegotiatedProtocolVersion() >= "2026-07-28", name === "stdio");
    });

    test("first calls that race share one sandbox", async () => {
      const ids = await Promise.all([1, 2, 3].map(() => s.sh("echo $E2B_SANDBOX_ID")));
      assert.equal(new Set(ids).size, 1);
    });

    test("a command gives its output in order, and its status", async () => {
      assert.equal(await s.fails("run_command", { command: "echo a; echo b >&2; pwd; exit 3", cwd: "/tmp" }), "a\nb\n/tmp\n[hutch: exit status 3]");
      assert.equal(await s.sh("cat; sleep 600 &"), "[hutch: no output]");
      assert.match(await s.fails("run_command", { command: "if" }), /syntax error/);
      assert.match(await s.fails("run_command", { command: "true", cwd: "/nowhere" }), /nowhere/);
      assert.match(await s.fails("run_command", { command: "true", allow: "a.test" }), /allow/);
      assert.match(await s.fails("run_command", { command: "true", timeout_seconds: 1e6 }), /from 1 to 3600/);
    });

    test("long output is cut where it shows", async () => {
      const text = await s.sh("seq 300000");
      assert.match(text, /^1\n2\n[^[]+\[hutch: \d+ of 1988895 bytes were cut here[^\]]+\]\n[^[]+\n300000\n$/);
      assert.ok(text.length < 25_000);
    });

    test("a cancellation and a timeout each stop the command and its children", async () => {
      const count = async () => (await s.sh("pgrep -cfx 'sleep 777' || true")).trim();
      const command = "trap '' TERM INT; sleep 777 & sleep 777";
      const abort = new AbortController();
      const cancelled = assert.rejects(s.call("run_command", { command, timeout_seconds: 600 }, { signal: abort.signal }));
      await until(async () => (await count()) === "2");
      abort.abort();
      await cancelled;
      await until(async () => (await count()) === "0");

      assert.match(await s.fails("run_command", { command, timeout_seconds: 1 }), /killed after 1s/);
      assert.equal(await count(), "0");
    });

    test("files are written, edited, read and listed", async () => {
      await s.ok("write_file", { path: "app/src/a b.txt", content: "one\ntwo\n" });
      await Promise.all(["one", "two"].map((word) => s.ok("edit_file", { path: "app/src/a b.txt", old_text: word, new_text: word.toUpperCase() })));
      assert.equal(await s.ok("read_file", { path: "/home/user/app/src/a b.txt" }), "ONE\nTWO\n");
      await s.sh("cd app; mkdir -p .git/objects; ln -s src link; echo >>src/a\\ b.txt; mkdir /tmp/many; cd /tmp/many; touch {1..600}");
      assert.equal(await s.ok("list_files", { path: "app", depth: 5 }), "In /home/user/app:\n.git/\nlink -> /home/user/app/src\nsrc/\nsrc/a b.txt (9 bytes)");
      assert.match(await s.ok("list_files", { path: "/tmp/many" }), /cut after 500 entries/);
      for (const tool of ["read_file", "list_files"]) assert.match(await s.fails(tool, { path: "missing" }), /missing/);
      assert.match(await s.fails("read_file", { path: "/bin/bash" }), /binary/);
    });

    test("with no interpreter, code runs and its images come back", async () => {
      assert.match(await s.ok("run_code", { code: "x = 6\nprint('a')\nx * 7" }), /^a\n42\n.*variables do not/);
      assert.match(await s.fails("run_code", { code: "\n1 / 0" }), /^Traceback.*\n.*line 2[^]*ZeroDivisionError/);
      assert.match(await s.fails("run_code", { code: "1", language: "r" }), /code-interpreter-v1/);
      const drawn = await s.call("run_code", { language: "javascript", code: `require("fs").writeFileSync("dot.png", "${pixel}", "base64")` });
      assert.deepEqual(drawn.images, [{ type: "image", mimeType: "image/png", data: pixel }], drawn.text);
      assert.deepEqual((await s.call("read_file", { path: "dot.png" })).images, drawn.images);
      const shown = `class Dot:\n  def _repr_png_(self): return open("dot.png", "rb").read()\nDot()`;
      assert.deepEqual((await s.call("run_code", { code: shown })).images, drawn.images);
      assert.deepEqual((await s.call("run_code", { language: "bash", code: "ls dot.png" })).images, []);
    });

    test("a server is previewed, and comes back with a rollback", async () => {
      assert.match(await s.fails("rollback"), /no snapshot/);
      assert.match(await s.fails("preview_url", { port: 49983 }), /hutch's own/);
      const [address, closed] = (await s.ok("preview_url", { port: 8000 })).split("\n");
      assert.match(closed, /nothing listens/);
      const started = await s.ok("run_command", { command: "echo first >page; python3 -m http.server 8000", background: true });
      const page = new URL("page", address);
      await until(async () => (await browse(page)).body === "first\n");
      assert.equal(await s.ok("preview_url", { port: 8000 }), address);
      if (name === "stdio") assert.equal((await browse(new URL("/health", address), `localhost:${page.port}`)).status, 403);

      await s.ok("snapshot", { name: "Served" });
      await s.sh(`echo second >page; ${started.match(/`(.*)`/)[1]}`);
      await until(async () => (await browse(page)).status === 502);
      assert.match(await s.fails("rollback", { name: "base" }), /it has served/);
      await s.ok("rollback");
      if (process.env.HUTCH_TEST_TIER === "container") {
        assert.match(await s.sh("cat page"), /first/); // its processes do not come back
      } else {
        assert.equal((await browse(page)).body, "first\n");
      }
      assert.match(await s.ok("read_file", { path: started.match(/\/tmp\/\S+log/)[0] }), /GET \/page/);
    });

    test("after the end, the next call gets a fresh sandbox", async () => {
      const old = await s.sh("echo $E2B_SANDBOX_ID");
      await s.ok("end_sandbox");
      assert.notEqual(await s.sh("echo $E2B_SANDBOX_ID"), old);
      await s.fails("read_file", { path: "page" });
      assert.match(await s.fails("rollback"), /no snapshot/);
    });
  });
}

describe("the code interpreter, which is the default once it is built", () => {
  test("keeps variables, returns charts and is interrupted, while a long call reports progress", async (t) => {
    const s = await open(overHttp());
    t.after(s.close);
    await s.ok("run_code", { code: "x = 41" });
    let heard = false;
    const long = s.call("run_command", { command: "until [ -e done ]; do sleep 0.5; done", timeout_seconds: 600 }, { onprogress: () => (heard = true), timeout: 600_000 });
    assert.match(await s.fails("run_code", { code: "import time; time.sleep(600)", timeout_seconds: 1 }), /interrupted after 1s/);
    assert.equal(await s.ok("run_code", { code: "x + 1" }), "42\n");
    assert.match(await s.fails("run_code", { code: "1 / 0" }), /ZeroDivisionError/);
    assert.match(await s.fails("run_code", { code: "1", language: "cobol" }), /choose python/);
    const code = "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.savefig('a.png'); plt.show()\nplt.bar([1], [2]); plt.show()\nplt.pie([1, 2])";
    assert.deepEqual((await s.call("run_code", { code, timeout_seconds: 100 })).images.map(isChart), [true, true, true]);

    // Only this template has matplotlib, so the stand-in for an interpreter is tried here.
    await s.ok("write_file", { path: "/tmp/cell.py", content: process.env.CELL_PY });
    await s.ok("write_file", { path: "/tmp/chart", content: code });
    const drawn = await s.call("run_code", { language: "bash", code: 'python3 -c "$(cat /tmp/cell.py)" /tmp/chart', timeout_seconds: 100 });
    assert.deepEqual(drawn.images.map(isChart), [true, true, true], drawn.text);

    await until(() => heard);
    await s.sh("touch done");
    assert.equal((await long).failed, false);
  });

  test("on stdio too", async (t) => {
    const s = await open(overStdio());
    t.after(s.close);
    assert.equal(await s.ok("run_code", { code: "6 * 7" }), "42\n");
  });
});

test("E2B's own mcp option is refused by name", async () => {
  await assert.rejects(Sandbox.create({ mcp: { any: {} } }), /the option mcp is not supported/);
});
