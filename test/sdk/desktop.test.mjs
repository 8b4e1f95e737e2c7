// The stock desktop SDK and Playwright, on one sandbox with a closed network.
import assert from "node:assert/strict";
import dns from "node:dns";
import { once } from "node:events";
import http from "node:http";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "@e2b/desktop";
import { chromium } from "playwright-core";

// Stands in for a resolver that knows *.localhost.
for (const resolver of [dns, dns.promises]) {
  const { lookup } = resolver;
  resolver.lookup = (name, ...rest) => lookup(name.endsWith(".localhost") ? "127.0.0.1" : name, ...rest);
}

async function eventually(check) {
  for (const deadline = Date.now() + 120_000; ; await sleep(400)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

const desktop = await Sandbox.create({ resolution: [1280, 800], allowInternetAccess: false, timeoutMs: 600_000 });
after(() => desktop.kill());

const focusOn = (title) => eventually(async () => assert.match(await desktop.getWindowTitle(await desktop.getCurrentWindowId()), title));

let page;
async function connect() {
  const browser = await eventually(() => chromium.connectOverCDP(`http://${desktop.getHost(9222)}`));
  page = await eventually(() => browser.contexts()[0].pages()[0] ?? assert.fail("no tab yet"));
}

async function networkEvents() {
  const url = `${process.env.E2B_API_URL}/hutch/v1/audit?kind=network&sandboxID=${desktop.sandboxId}`;
  const reply = await fetch(url, { headers: { "X-API-Key": process.env.E2B_API_KEY } });
  assert.equal(reply.status, 200);
  return reply.text();
}

test("the screen has the size that was asked for", async () => {
  assert.deepEqual(await desktop.getScreenSize(), { width: 1280, height: 800 });
  const png = Buffer.from(await desktop.screenshot());
  assert.deepEqual([png.toString("latin1", 1, 4), png.readUInt32BE(16), png.readUInt32BE(20)], ["PNG", 1280, 800]);
});

test("Playwright drives Chromium through a preview URL, and the page gets the mouse", async () => {
  await desktop.commands.run("chromium --remote-debugging-port=9222 about:blank", { background: true, timeoutMs: 0 });
  await connect();
  await page.setContent(`<title>Pad</title><script>
    seen = [];
    for (const type of ["mousedown", "mouseup", "dblclick", "wheel"])
      addEventListener(type, (e) => seen.push([type, e.button, e.screenX, e.screenY].join(" ")));
    oncontextmenu = () => false;
  </script>`);
  await focusOn(/^Pad/);
  // A busy machine can stretch two clicks too far apart.
  await eventually(async () => {
    await desktop.leftClick(250, 400);
    await desktop.doubleClick(300, 400);
    assert.ok(await page.evaluate('seen.includes("dblclick 0 300 400")'));
  });
  await desktop.rightClick(350, 400);
  await desktop.middleClick(400, 400);
  await desktop.drag([450, 400], [500, 500]);
  await desktop.scroll("down");
  assert.deepEqual(await desktop.getCursorPosition(), { x: 500, y: 500 });
  await eventually(async () => {
    const seen = await page.evaluate("seen");
    for (const event of ["mousedown 0 250 400", "mousedown 2 350 400", "mousedown 1 400 400", "mousedown 0 450 400", "mouseup 0 500 500", "wheel 0 500 500"])
      assert.ok(seen.includes(event), `no ${event} in ${seen}`);
  });
});

test("launch starts an application, which gets the keys", async () => {
  await desktop.launch("xfce4-terminal");
  await focusOn(/Terminal/);
  assert.deepEqual(await desktop.getApplicationWindows("xfce4-terminal"), [await desktop.getCurrentWindowId()]);
  await desktop.write("echo 'A&b' >~/typed");
  await desktop.press("enter");
  await eventually(async () => assert.equal(await desktop.files.read("typed"), "A&b\n"));
  await desktop.press(["ctrl", "d"]);
  await focusOn(/^Pad/);
});

test("open picks the application for a file or a URL", async () => {
  await desktop.files.write("index.js", "console.log(1);\n");
  await desktop.open("/home/user/index.js");
  await focusOn(/index\.js - Mousepad/);

  await desktop.files.write("site/index.html", '<title>Opened</title><form><input name="email"><input type="password"></form>');
  await desktop.commands.run("python -m http.server 8000 -d site", { background: true, timeoutMs: 0 });
  await eventually(() => desktop.commands.run("curl --silent 127.0.0.1:8000"));
  await desktop.open("http://localhost:8000");
  await focusOn(/^Opened/);

  await desktop.files.write("launched.html", "<title>Launched</title>");
  await desktop.launch("google-chrome", "/home/user/launched.html");
  await focusOn(/^Launched/);
});

test("the stream answers through its preview URL, until it is stopped", async () => {
  await desktop.stream.start({ requireAuth: true });
  const url = new URL(desktop.stream.getUrl({ authKey: desktop.stream.getAuthKey() }).replace("https:", "http:"));
  assert.match(await (await fetch(url)).text(), /<title>noVNC/);

  const headers = { Connection: "Upgrade", Upgrade: "websocket", Origin: url.origin, "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "A".repeat(22) + "==" };
  const [, socket, early] = await once(http.get(new URL("/websockify", url), { headers }), "upgrade");
  const [greeting] = early.length > 0 ? [early] : await once(socket, "data");
  assert.match(greeting.toString("latin1"), /RFB 003\.008/);
  socket.destroy();

  await desktop.stream.stop();
  await eventually(async () => assert.equal((await fetch(url)).status, 502));
});

test("the desktop and its browser outlast a pause", async () => {
  await page.bringToFront();
  await page.evaluate('document.title = "Kept"');
  await desktop.pause();
  await desktop.connect();
  await connect();
  await focusOn(/^Kept/);
});

test("nothing has tried the network, and Chromium trusts the gateway", async () => {
  assert.equal(await networkEvents(), "");
  // The gateway denies with a certificate for no name. Chromium reports an unknown issuer ahead of that.
  await assert.rejects(page.goto("https://denied.test/", { timeout: 120_000 }), /ERR_CERT_COMMON_NAME_INVALID/);
  await eventually(async () => assert.match(await networkEvents(), /denied\.test/));
});
