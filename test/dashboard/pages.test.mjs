// The dashboard, as a person uses it.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";
import { adminKey, api, create, eventually, focusTerminal, newPage, openTerminal, origin, signedIn, stateOf } from "./browser.mjs";

const box = await create({ task: "Fix-The-Parser", "hutch.egress": "ask" });
const id = box.sandboxId;

test("a link signs in once, and signing out ends the session", async (t) => {
  const page = await newPage(t);
  await page.goto(process.env.LINK);
  await page.see(id);
  assert.equal(page.url(), `${origin}/dashboard/#/sandboxes`);
  assert.deepEqual(await page.context().cookies(), []);
  const stored = await page.evaluate(() => Object.values(localStorage).sort().reverse());
  assert.match(stored.join(), /^hss_\w+,default$/);
  const status = async () => (await fetch(`${origin}/hutch/v1/whoami`, { headers: { "X-API-Key": stored[0] } })).status;
  assert.equal(await status(), 200);

  await page.button("Sign out").click();
  await page.see("API key");
  assert.equal(await status(), 401);
  await page.goto(process.env.LINK);
  await page.see("has been used or has expired");
  await page.getByLabel("API key").fill(`e2b_${"0".repeat(40)}`);
  await page.button("Sign in").click();
  await page.see("unknown or revoked");
  await page.getByLabel("API key").fill(` export E2B_API_KEY='${adminKey}'`);
  await page.button("Sign in").click();
  await page.see(id);
  assert.ok(!(await page.evaluate(() => JSON.stringify([localStorage, sessionStorage]))).includes(adminKey));
});

test("a link for another project asks first, even once the session has ended", async (t) => {
  await api("POST", "/hutch/v1/projects", { name: "theirs" });
  const { key } = await api("POST", "/hutch/v1/keys", { project: "theirs" });
  const page = await signedIn(t);
  const follow = async () => {
    const { code } = await (await fetch(`${origin}/hutch/v1/sign-in-codes`, { method: "POST", headers: { "X-API-Key": key } })).json();
    await page.goto(`${origin}/dashboard/#code=${code}`);
    await page.see("Switch to another project?");
  };
  const session = () => page.evaluate(() => localStorage.getItem("hutch.session"));
  const own = await session();
  await follow();
  await page.confirm("Cancel");
  await page.see(id);
  assert.equal(await session(), own);

  await page.goto("about:blank", { waitUntil: "commit" });
  await fetch(`${origin}/hutch/v1/session`, { method: "DELETE", headers: { "X-API-Key": own } });
  await follow();
  assert.equal(await session(), null);
  await page.confirm("Switch");
  await page.locator(".who", { hasText: "theirs" }).waitFor();
});

test("an admin's day", async (t) => {
  const page = await signedIn(t);

  await t.test("the overview has the whole contract, and plots", async () => {
    await page.getByRole("link", { name: id }).click();
    const { contract } = await api("GET", `/hutch/v1/sandboxes/${id}`);
    await eventually(async () => assert.deepEqual(await page.locator(".contract p").allTextContents(), contract.flatMap((clause) => clause.statements)));
    await page.getByRole("img", { name: /^CPU: [\d.]+% of \d+ CPU/ }).waitFor();
    await page.getByRole("img", { name: /^Memory: [\d.]+ MiB of/ }).waitFor();
  });

  await t.test("a terminal takes typing and a new size, and survives a reload", async () => {
    const shows = await openTerminal(page, id);
    await page.keyboard.type("kept=$((6*7)); echo é-$kept\n");
    await shows("é-42");
    const columns = async () => Number((await box.commands.run("stty -F /dev/pts/0 size")).stdout.split(" ")[1]);
    await eventually(async () => assert.notEqual(await columns(), 80));
    const before = await columns();
    await page.setViewportSize({ width: 1100, height: 720 });
    await eventually(async () => assert.ok(await columns() < before));
    await page.keyboard.press("Shift+Escape");
    await page.button("Disconnect").and(page.locator(":focus")).waitFor();

    await page.reload();
    await shows("é-42");
    await focusTerminal(page);
    await page.keyboard.type("echo again-$kept; exit 3\n");
    await shows("again-42");
    await page.see("exit status 3");
  });

  await t.test("files are browsed, viewed, uploaded and downloaded", async () => {
    await box.files.write("a dir/notes #1.txt", "\ufefffirst\r\nsecond\r\n");
    await page.getByRole("link", { name: "Files" }).click();
    await page.button("a dir").click();
    await page.button("notes #1.txt").waitFor();
    const buffer = Buffer.from(Array.from({ length: 700_000 }, (_, i) => i % 251));
    const upload = (file) => page.locator("[type=file]").setInputFiles({ mimeType: "application/octet-stream", ...file });
    await upload({ name: "ü+data.bin", buffer });
    const [download] = await Promise.all([page.waitForEvent("download"), page.button("Download ü+data.bin").click()]);
    assert.ok(buffer.equals(await readFile(await download.path())));

    await upload({ name: "notes #1.txt", buffer: Buffer.from("replaced") });
    await page.confirm("Cancel");
    await page.button("notes #1.txt").click();
    assert.equal(await page.locator(".source pre").last().textContent(), "first\nsecond");

    await page.button("a dir").click();
    await page.button("Upload").waitFor();
    await upload({ name: "shot.png", buffer: await page.screenshot({ clip: { x: 0, y: 0, width: 30, height: 20 } }) });
    await page.button("shot.png").click();
    await page.getByRole("img", { name: "An image of 30 by 20" }).waitFor();

    await page.button("a dir").click();
    await page.button("Upload").waitFor();
    await page.locator(".files").evaluate((card) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File(["by hand"], "dropped"));
      card.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    });
    await page.button("dropped").waitFor();
    assert.equal(await box.files.read("a dir/dropped"), "by hand");
  });

  await t.test("requests are allowed and denied, and the timeline has it all", async () => {
    await page.go("approvals");
    for (const [answer, path, reply] of [["Allow", "/yes", /from the mock/], ["Deny", "/no", /403$/]]) {
      const running = box.commands.run(`curl -s -w '%{http_code}' http://mock.test${path}`, { timeoutMs: 0 });
      const card = page.locator(".request", { hasText: path });
      await card.waitFor();
      assert.match(await page.title(), /^\(1\)/);
      await card.getByRole("button", { name: answer, exact: true }).click();
      assert.match((await running).stdout, reply);
    }
    await page.see("Nothing is waiting");
    await page.go(`sandboxes/${id}/timeline`);
    for (const text of [/Allowed.*mock.test\/yes/, /Ran.*curl -s/, /Uploaded.*data.bin/]) await page.locator("summary", { hasText: text }).first().waitFor();
    await box.commands.run("echo live-event");
    await page.see("echo live-event");
    await page.button("Denied").click();
    await eventually(async () => assert.match((await page.locator("summary").allTextContents()).join("\n"), /^.*Denied.*mock.test\/no.*$/));
  });

  await t.test("an answer for the sandbox's life, and a new timeout, reach its contract", async () => {
    await page.go(`sandboxes/${id}`);
    for (const [answer, host, stated] of [["Always allow", "a.mock.test", "Approved"], ["Always deny", "b.mock.test", "Refused"]]) {
      const running = box.commands.run(`curl -s http://${host}`, { timeoutMs: 0 });
      await page.locator(".request", { hasText: host }).getByRole("button", { name: answer }).click();
      await running;
      await page.see(new RegExp(`${stated} for its life: .*${host}`));
    }
    await page.button("Timeout").click();
    await page.getByLabel("Time from now").selectOption("4 hours");
    await page.confirm("Set");
    await page.see("in 4 h");
  });

  await t.test("templates, snapshots, secrets and keys are listed and managed", async () => {
    await page.go(`sandboxes/${id}`);
    await page.button("Snapshot").click();
    await page.getByLabel("Name").fill("before");
    await page.confirm("Save");
    await page.see("Saved to");
    await page.go("snapshots");
    await page.getByRole("button", { name: "Delete before" }).click();
    await page.confirm("Delete");
    await page.see("No snapshots yet");

    await page.go("templates");
    await page.getByRole("row", { name: /^base Ready/ }).waitFor();

    await Promise.all(Array.from({ length: 60 }, (_, i) => api("POST", "/secrets", { name: `s${100 + i}`, value: "unseen-value" })));
    await page.go("secrets");
    await page.see("s100");
    assert.equal(await page.locator("tbody tr").count(), 50);
    await page.button("Next").click();
    await page.button("New secret").click();
    await page.getByLabel("Name").fill("token");
    await page.getByLabel("Value").fill("unseen-value");
    await page.confirm("Save");
    await page.button("Delete token").waitFor();
    assert.equal(await page.locator("tbody tr").count(), 11);
    assert.ok(!(await page.content()).includes("unseen-value"));

    await page.go("keys");
    await page.button("New key").click();
    await page.getByLabel("Name").fill("ci");
    await page.confirm("Create");
    const key = await page.locator(".revealed code").textContent();
    await page.confirm("Close");
    await page.getByRole("row", { name: new RegExp(`^ci use e2b_…${key.slice(-4)}`) }).waitFor();
  });

  await t.test("a storm of events costs a few loads of one page", async () => {
    await page.go("sandboxes");
    await page.see(id);
    const [before, began] = [page.requested.length, Date.now()];
    for (let i = 0; i < 100; i++) await api("POST", `/sandboxes/${id}/timeout`, { timeout: 1000 + i });
    await api("POST", `/sandboxes/${id}/timeout`, { timeout: 3 * 3600 });
    await page.see("in 3 h");
    const loads = page.requested.slice(before).filter((url) => url.includes("/sandboxes?"));
    assert.ok(loads.length <= 2 + (Date.now() - began) / 500 && loads.every((url) => url.includes("limit=50")), loads.join("\n"));
  });

  await t.test("a missing sandbox and a lost server are explained", async () => {
    await page.go("sandboxes/nosuchid");
    await page.see("There is no such sandbox");
    await page.context().setOffline(true);
    await page.go("templates");
    await page.see("The server cannot be reached");
    await page.context().setOffline(false);
    await page.getByRole("row", { name: /^base Ready/ }).waitFor();
    await page.getByRole("alert").waitFor({ state: "hidden" });
  });

  await t.test("no page is wider than a phone", async () => {
    await page.setViewportSize({ width: 375, height: 700 });
    for (const route of ["approvals", "templates", "secrets", "keys", "sandboxes", `sandboxes/${id}`, `sandboxes/${id}/timeline`]) {
      await page.go(route);
      await eventually(async () => assert.ok(await page.evaluate(() => !document.querySelector(".loading") && document.documentElement.scrollWidth <= innerWidth
        && [...document.querySelectorAll(".card")].every((card) => card.scrollWidth <= card.clientWidth)), route));
    }
  });
});

test("the keyboard alone makes, finds, pauses, resumes and kills a sandbox", async (t) => {
  const page = await signedIn(t, { colorScheme: "dark" });
  const { keyboard } = page;
  const tabTo = async (name) => {
    await page.button(name).first().waitFor();
    for (let i = 0; i < 40 && (await page.button(name).and(page.locator(":focus")).count()) === 0; i++) await keyboard.press("Tab");
    await keyboard.press("Enter");
  };
  const background = () => page.evaluate(() => getComputedStyle(document.documentElement).backgroundColor);
  const dark = await background();
  await tabTo("Switch between light and dark");
  assert.notEqual(await background(), dark);

  await keyboard.type("c\n");
  await page.see("Contract");
  const made = await page.getByRole("heading", { level: 1 }).textContent();
  await keyboard.type("gs");
  await page.see(id);
  const listed = (ids) => eventually(async () => assert.deepEqual(await page.locator("td.lead").allTextContents(), ids));
  for (const [search, found] of [["the-parser", [id]], ["task=Fix", []], ["task=Fix-The-Parser", [id]], [made.slice(3, 12), [made]]]) {
    await keyboard.press("/");
    await keyboard.press("Control+a");
    await keyboard.type(search);
    await listed(found);
  }
  await keyboard.type("\n\n");
  await tabTo("Pause");
  await page.button("Resume").and(page.locator(":focus")).waitFor();
  assert.equal(await stateOf(made), "paused");
  await keyboard.press("Enter");
  await page.button("Pause").waitFor();
  await keyboard.press("4");
  await page.see("Resumed");
  await tabTo("Kill");
  await keyboard.press("Enter"); // Cancel has the focus.
  assert.equal(await stateOf(made), "running");
  await tabTo("Kill");
  await keyboard.press("Tab");
  await keyboard.press("Enter");
  await page.locator(".badge", { hasText: "Killed" }).waitFor();
  assert.equal(await stateOf(made), "ended");
});

test("a read key only looks, and revoking it signs its browser out", async (t) => {
  const { key, keyID } = await api("POST", "/hutch/v1/keys", { role: "read" });
  const page = await signedIn(t, { key });
  await page.go(`sandboxes/${id}/terminal`);
  await page.see("Your key can only look");
  assert.equal(await page.button("Kill").count(), 0);
  const answers = await page.evaluate(async (path) => {
    const headers = { "X-API-Key": localStorage.getItem("hutch.session") };
    return [(await fetch(path, { method: "DELETE", headers })).status, (await (await fetch(path, { headers })).json()).envdAccessToken];
  }, `/sandboxes/${id}`);
  assert.deepEqual(answers, [403, undefined]);
  await api("DELETE", `/hutch/v1/keys/${keyID}`);
  await page.see("Your session has ended");
});
