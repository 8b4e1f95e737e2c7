// E2B's domain mode: every URL is https, under E2B_DOMAIN.
import assert from "node:assert/strict";
import dns from "node:dns";
import { test } from "node:test";
import { Sandbox, SandboxNotRunningError } from "e2b";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]) delete process.env[name];
assert.match(process.env.E2B_DOMAIN, /^hutch\.test:\d+$/);

// Stands in for a wildcard DNS record.
const lookup = dns.lookup;
dns.lookup = (name, ...rest) => {
  assert.match(name, /\.hutch\.test$/);
  return lookup("127.0.0.1", ...rest);
};

test("commands, files, signed URLs and previews work over TLS", async (t) => {
  const sandbox = await Sandbox.create();
  t.after(() => sandbox.kill());
  await sandbox.files.write("page.html", "<h1>hello</h1>");
  assert.equal((await sandbox.commands.run("cat page.html")).stdout, "<h1>hello</h1>");

  const download = await fetch(await sandbox.downloadUrl("page.html"));
  assert.equal(await download.text(), "<h1>hello</h1>");
  assert.match(download.headers.get("content-disposition"), /^attachment/);

  let listening;
  const ready = new Promise((resolve) => (listening = resolve));
  const server = await sandbox.commands.run("python3 -u -m http.server 8000", { background: true, onStdout: listening });
  await ready;
  const preview = await fetch(`https://${sandbox.getHost(8000)}/page.html`);
  assert.equal(await preview.text(), "<h1>hello</h1>");
  assert.equal(preview.headers.get("content-disposition"), null);

  await sandbox.kill();
  await assert.rejects(server.wait(), SandboxNotRunningError);
});

test("a command's open stream does not wake a sandbox that pauses", async (t) => {
  const sandbox = await Sandbox.create({ lifecycle: { onTimeout: "pause", autoResume: true } });
  t.after(() => sandbox.kill());
  const command = await sandbox.commands.run("sleep 600", { background: true, timeoutMs: 0 });
  await sandbox.pause();
  await assert.rejects(command.wait(), /paused/);
  assert.equal((await sandbox.getInfo()).state, "paused");
});
