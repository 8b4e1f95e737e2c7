// What a guest writes or serves stays out of the dashboard, and looking leaves a guest alone.
import assert from "node:assert/strict";
import { test } from "node:test";
import { api, create, eventually, openTerminal, origin, signedIn, stateOf } from "./browser.mjs";

const markup = "<img src=x onerror=alert(1)><b id=planted>";
const box = await create({ [markup]: markup, "hutch.egress": "ask" });
const id = box.sandboxId;
const dashboard = `${origin}/dashboard/`;

test("a guest's text stays text", async (t) => {
  const page = await signedIn(t);
  const staysText = async (text) => {
    await page.see(text);
    assert.equal(await page.locator("#planted, img").count(), 0);
  };
  await staysText(markup);
  await box.files.write([
    { path: `${markup}.html`, data: `${markup}<script>alert(2)</script>` },
    { path: "drawing.png", data: '<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"/>' },
    { path: "report\u202efdp.sh", data: "" },
    { path: "escapes", data: `\x1b]0;title\x07\x1b]8;;javascript:alert(4)\x07link\x1b]8;;\x07 \x1b[38;2;1;200;3m${markup}\x1b[0m\n` },
  ]);
  await page.go(`sandboxes/${id}/files`);
  await staysText("report\\u{202e}fdp.sh");
  await page.button(`${markup}.html`).click();
  await staysText("<script>alert(2)</script>");
  await page.button("user").click();
  await page.button("drawing.png").click();
  await staysText('onload="alert(3)"');

  // This clicks Allow as soon as it appears, as if aiming at what was there before.
  await page.evaluate(() => new MutationObserver((_, observer) => {
    const allow = document.querySelector(".request .primary");
    if (!allow) return;
    observer.disconnect();
    setTimeout(() => allow.click());
  }).observe(document.body, { childList: true, subtree: true }));
  await box.commands.run(`curl -g --path-as-is 'http://mock.test/<b/id=planted>' >/dev/null 2>&1 & # ${markup}`);
  await page.go(`sandboxes/${id}/timeline`);
  await page.locator(".request", { hasText: "id=planted" }).waitFor();
  await page.locator("summary", { hasText: markup }).first().click();
  await staysText(`# ${markup}`);
  await page.button("Deny").click();
  await page.see("Denied one request");

  const shows = await openTerminal(page, id);
  await page.keyboard.type("cat escapes\n");
  await shows(`link ${markup}`);
  assert.equal(await page.title(), `${id} · hutch`);
  const reach = await page.frames()[1].evaluate(() => [() => localStorage.length, () => parent.document.title].map((look) => {
    try {
      return look();
    } catch (error) {
      return error.name;
    }
  }));
  assert.deepEqual(reach, ["SecurityError", "SecurityError"]);
});

test("a guest's bytes do not run on the dashboard's origin, nor its pages get the session", async (t) => {
  const page = await signedIn(t);
  await box.files.write([{ path: "guest.js", data: "globalThis.ran = true" }, { path: "guest.html", data: "<script>localStorage.ran = 1</script>" }]);
  const script = await box.downloadUrl("guest.js");
  assert.ok(script.startsWith(origin));
  const outcome = await page.evaluate(async (url) => {
    const attempts = [() => import(url), () => navigator.serviceWorker.register(url), async () => (document.body.innerHTML = "<b>")];
    return [await (await fetch(url)).text(), ...(await Promise.allSettled(attempts.map((attempt) => attempt()))).map(({ status }) => status), globalThis.ran];
  }, script);
  assert.deepEqual(outcome, ["globalThis.ran = true", "rejected", "rejected", "rejected", undefined]);

  const [other, html] = await Promise.all([page.context().newPage(), box.downloadUrl("guest.html")]);
  await Promise.all([other.waitForEvent("download"), assert.rejects(other.goto(html), /Download is starting/)]);
  assert.equal(await page.evaluate(() => localStorage.ran), undefined);

  await box.files.write("dashboard/index.html", "the guest's own page");
  await box.commands.run("python3 -m http.server 8000 >/dev/null 2>&1 &");
  await eventually(async () => {
    await other.goto(`http://${box.getHost(8000)}/dashboard/`);
    assert.equal(await other.textContent("body"), "the guest's own page");
  });
  const seen = await other.evaluate(async (url) => {
    await Promise.all([url, `${url}terminal`].map((src) => new Promise((resolve) =>
      document.body.append(Object.assign(document.createElement("iframe"), { src, onload: resolve })))));
    return [localStorage.length, document.cookie, await fetch(url).then(() => "read", () => "refused")];
  }, dashboard);
  assert.deepEqual(seen, [0, "", "refused"]);
  assert.equal(other.frames().length, 3);
  for (const frame of other.frames().slice(1)) assert.match(await frame.textContent("h1"), /another origin cannot call/);
  assert.match((await fetch(dashboard)).headers.get("Content-Security-Policy"), /frame-ancestors 'none'/);
  // The browser has reported the attempts above.
  assert.match(page.faults.splice(0).join(), /script-src/);
});

test("looking neither keeps a sandbox awake nor wakes it", async (t) => {
  const page = await signedIn(t);
  const { sandboxID: idle } = await api("POST", "/v2/sandboxes", { templateID: "base", metadata: { "hutch.idle": "4" } });
  const entered = () => page.requested.filter((url) => /\/(files\?|process\.|filesystem\.)/.test(url));
  await page.go(`sandboxes/${idle}`);
  await page.see("Asleep");
  for (const [tab, text] of [["terminal", "This sandbox is paused"], ["timeline", "Created"], ["files", "This sandbox is paused"], ["", "Contract"]]) {
    await page.go(`sandboxes/${idle}/${tab}`);
    await page.see(text);
  }
  assert.equal(await stateOf(idle), "paused");
  await page.go(`sandboxes/${id}/terminal`);
  await page.button("Open terminal").waitFor();
  assert.deepEqual(entered(), []);

  const streams = [];
  page.on("requestfailed", (request) => streams.push(request.url()));
  await openTerminal(page, id);
  await page.go(`sandboxes/${id}`);
  await eventually(() => assert.ok(streams.some((url) => url.endsWith("/Start")), "leaving the tab did not end its connection"));
});
