// Files and watches in a real sandbox, through the stock SDK.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { FileNotFoundError, InvalidArgumentError, NotEnoughSpaceError, Sandbox } from "e2b";

const box = await Sandbox.create({ timeoutMs: 600_000, metadata: { "hutch.disk": "64MiB" } });
after(() => box.kill());
const sh = async (script, options) => (await box.commands.run(script, options)).stdout.trim();

test("every form of upload arrives whole, under any name", async () => {
  const data = "\uFEFFa,b\r\n" + "é".repeat(300_000);
  const bytes = Buffer.from(data);
  const forms = [{}, { useOctetStream: true }, { gzip: true }];
  for (const [i, options] of forms.entries()) {
    const paths = [`up/${i}/plain`, `up/${i}/a "b" 100%+é;.txt`, `/srv/up ${i}/new\nline`];
    await box.files.write(paths.map((path) => ({ path, data })), options);
    for (const path of paths) {
      assert.ok(bytes.equals(await box.files.read(path, { format: "bytes", gzip: options.gzip })), path);
    }
  }
});

test("files are made as root and given to the user", async () => {
  await box.files.write("/etc/made/here/file", "x");
  await box.files.write("mine", "x", { user: "root" });
  assert.equal(await box.files.makeDir("/workspace"), true);
  assert.equal(await box.files.makeDir("/workspace"), false);
  assert.equal(
    await sh("stat -c '%U %a' /etc /etc/made /etc/made/here/file /workspace /root/mine", { user: "root" }),
    "root 755\nuser 755\nuser 644\nuser 755\nroot 644",
  );
});

test("metadata is replaced by each upload and follows a rename", async () => {
  await box.files.write("tagged", "x", { metadata: { Author: "a", kind: "b" } });
  await box.files.write("tagged", "x", { metadata: { author: "c" } });
  assert.deepEqual((await box.files.rename("tagged", "moved/tagged")).metadata, { author: "c" });
});

test("a FIFO, a directory or a missing file fails at once", async () => {
  await sh("mkfifo fifo");
  await assert.rejects(box.files.read("fifo"), InvalidArgumentError);
  await assert.rejects(box.files.write("fifo", "x"), InvalidArgumentError);
  await assert.rejects(box.files.write("/etc", "x"), InvalidArgumentError);
  await assert.rejects(box.files.read("nosuch"), FileNotFoundError);
  assert.match(await box.files.read("/proc/meminfo"), /MemTotal/);
});

const uncapped = process.env.HUTCH_TEST_TIER === "container" && process.env.HUTCH_TEST_ROOTLESS === "true";

test("an upload that fills the disk says so and leaves nothing", { skip: uncapped }, async () => {
  for (const useOctetStream of [false, true]) {
    await assert.rejects(box.files.write("huge", new ArrayBuffer(96 << 20), { useOctetStream }), NotEnoughSpaceError);
    assert.equal(await box.files.exists("huge"), false);
  }
});

test("a recursive watch sees into directories as fast as they are made", async () => {
  await box.files.makeDir("watched");
  const seen = [];
  const handle = await box.files.watchDir("watched", (e) => void seen.push(`${e.type} ${e.name}`), { recursive: true });
  const sees = async (...events) => {
    for (const deadline = Date.now() + 60_000; !events.every((e) => seen.includes(e)); await sleep(10)) {
      assert.ok(Date.now() < deadline, `wanted ${events}, saw ${seen}`);
    }
  };
  await box.files.write("watched/a/b/c/file", "x");
  await sees("create a", "create a/b/c/file", "write a/b/c/file");
  await sh("mv watched/a watched/z");
  await sees("rename a", "create z");
  await sh("chmod 600 watched/z/b/c/file; rm watched/z/b/c/file");
  await sees("chmod z/b/c/file", "remove z/b/c/file");
  await handle.stop();
});
