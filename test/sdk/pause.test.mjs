import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "e2b";

async function create(t, options) {
  const sandbox = await Sandbox.create(options);
  t.after(() => sandbox.kill());
  return sandbox;
}

async function untilPaused(sandbox) {
  for (let tries = 0; tries < 600; tries++) {
    // getInfo throws if the sandbox was deleted instead.
    if ((await sandbox.getInfo()).state === "paused") return;
    await sleep(100);
  }
  assert.fail("the sandbox never paused");
}

describe("pause", { concurrency: true }, () => {
  test("each round's write is there after the next", async (t) => {
    const sandbox = await create(t);
    for (let round = 1; round <= 5; round++) {
      await sandbox.commands.run(`echo ${round} >> rounds`);
      assert.equal(await sandbox.pause(), true);
      await sandbox.connect();
    }
    assert.equal(await sandbox.files.read("rounds"), "1\n2\n3\n4\n5\n");
  });

  test("pause on timeout holds for the second timeout too", async (t) => {
    const sandbox = await create(t, { timeoutMs: 5000, lifecycle: { onTimeout: "pause" } });
    await sandbox.files.write("kept", "yes");
    await untilPaused(sandbox);
    await sandbox.connect({ timeoutMs: 5000 });
    assert.equal((await sandbox.getInfo()).state, "running");
    await untilPaused(sandbox);
    await sandbox.connect();
    assert.equal(await sandbox.files.read("kept"), "yes");
  });

  test("a files-only pause on timeout keeps files and drops processes", async (t) => {
    const sandbox = await create(t, { lifecycle: { onTimeout: { action: "pause", keepMemory: false } } });
    await sandbox.files.write("kept", "yes");
    const sleeper = await sandbox.commands.run("sleep 999", { background: true, timeoutMs: 0 });
    await sleeper.disconnect();
    await sandbox.setTimeout(1000);
    await untilPaused(sandbox);
    await sandbox.connect();
    assert.equal(await sandbox.files.read("kept"), "yes");
    assert.equal((await sandbox.commands.run("pgrep -x sleep || true")).stdout, "");
  });
});
