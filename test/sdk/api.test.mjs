import assert from "node:assert/strict";
import { test } from "node:test";
import * as newest from "e2b";
import * as older from "e2b-2.45";

for (const [version, sdk] of Object.entries({ newest, older })) {
  const { Sandbox } = sdk;

  test(`${version}: create, run, connect by id, kill`, async () => {
    const box = await Sandbox.create({ metadata: { "hutch.cpus": "1", "hutch.memory": "512m" } });
    assert.equal((await box.commands.run("echo hi")).stdout, "hi\n");
    const again = await Sandbox.connect(box.sandboxId);
    assert.equal((await again.commands.run("echo $E2B_SANDBOX_ID")).stdout, `${box.sandboxId}\n`);

    const info = await box.getInfo();
    assert.deepEqual([info.state, info.cpuCount, info.memoryMB], ["running", 1, 512]);
    const [sample] = await box.getMetrics();
    assert.equal(sample.memTotal, 512 << 20);

    assert.equal(await Sandbox.kill(box.sandboxId), true);
    assert.equal(await Sandbox.kill(box.sandboxId), false);
    await assert.rejects(Sandbox.connect(box.sandboxId), sdk.SandboxNotFoundError);
  });

  test(`${version}: a timeout of zero or less makes no sandbox`, async () => {
    for (const timeoutMs of [0, -1000]) {
      await assert.rejects(Sandbox.create({ timeoutMs }), /timeout/i);
    }
    assert.deepEqual(await Sandbox.list().nextItems(), []);
  });

  test(`${version}: a wrong key is an authentication error`, async () => {
    await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), sdk.AuthenticationError);
  });
}

test("listing filters by any metadata, and pages in both orders", async () => {
  const { Sandbox } = newest;
  const metadata = { "a b+": "c&d=% é" };
  const boxes = [await Sandbox.create({ metadata }), await Sandbox.create(), await Sandbox.create({ metadata })];
  const ids = [boxes[0].sandboxId, boxes[2].sandboxId];
  for (const [order, want] of [["asc", ids], ["desc", ids.toReversed()]]) {
    const pages = Sandbox.list({ query: { metadata, state: ["running", "paused"] }, limit: 1, order });
    const seen = [];
    while (pages.hasNext) seen.push((await pages.nextItems()).map((s) => s.sandboxId));
    assert.deepEqual(seen, want.map((id) => [id]));
  }
  await Promise.all(boxes.map((box) => box.kill()));
});

test("secrets have versions and never show their values", async () => {
  const { Secret } = newest;
  const made = await Secret.create("Token", "first", { metadata: { team: "a" } });
  assert.equal(made.name, "token");
  await assert.rejects(Secret.create("token", "again"), /exists already/);
  const updated = await Secret.update(made.secretId, "second");
  assert.deepEqual([updated.version, updated.metadata], [2, { team: "a" }]);
  await Secret.create("another", "third");

  const pages = Secret.list({ limit: 1 });
  const seen = [];
  while (pages.hasNext) seen.push(...(await pages.nextItems()));
  assert.deepEqual(seen.map((s) => s.name), ["another", "token"]);
  assert.doesNotMatch(JSON.stringify(seen), /first|second|third/);

  assert.equal(await Secret.destroy("token"), true);
  assert.equal(await Secret.destroy("token"), false);
  await assert.rejects(Secret.getInfo("token"), newest.SecretNotFoundError);
});
