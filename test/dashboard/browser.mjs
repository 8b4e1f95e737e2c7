// One headless Chromium, whose pages must load nothing from outside and throw nothing.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "e2b";
import { chromium } from "playwright-core";

export const { E2B_API_URL: origin, E2B_API_KEY: adminKey } = process.env;
const patience = 90_000;

const executablePath = process.env.PATH.split(":").flatMap((dir) => [`${dir}/chromium`, `${dir}/chromium-browser`]).find(existsSync);
assert.ok(executablePath, "chromium is not on PATH; `make test` installs it");
const browser = await chromium.launch({ executablePath, timeout: patience, args: ["--disable-gpu", "--disable-quic"] });
after(() => browser.close());

export async function api(method, path, body) {
  const reply = await fetch(origin + path, { method, headers: { "X-API-Key": adminKey }, body: body && JSON.stringify(body) });
  const text = await reply.text();
  assert.ok(reply.ok, text);
  return text && JSON.parse(text);
}

export async function eventually(check) {
  for (const deadline = Date.now() + patience; ; await sleep(100)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

export const create = (metadata = {}) => Sandbox.create({ metadata, timeoutMs: 1_800_000 });

export const stateOf = async (id) => (await api("GET", `/hutch/v1/sandboxes/${id}`)).sandbox.state;

/** Opens a page in a profile of its own. It is closed and judged when t ends. */
export async function newPage(t, options = {}) {
  const context = await browser.newContext(options);
  context.setDefaultTimeout(patience);
  const page = await context.newPage();
  const [requests, faults] = [[], []];
  page.on("request", (request) => requests.push(request.url()));
  page.on("requestfailed", (request) => {
    const why = request.failure()?.errorText;
    if (why !== "net::ERR_ABORTED") t.diagnostic(`${request.url()}: ${why}`);
  });
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());
  page.on("console", (message) => /Content.Security.Policy|Trusted/i.test(message.text()) && faults.push(message.text()));
  t.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
    assert.ok(requests.length > 0);
    assert.deepEqual(requests.filter((url) => !url.startsWith(`${origin}/`) || /e2b_|hss_/.test(url)), []);
  });
  return Object.assign(page, {
    requested: requests,
    faults,
    go: (route) => page.evaluate((hash) => (location.hash = hash), `#/${route}`),
    see: (text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
    button: (name) => page.getByRole("button", { name, exact: true }),
    confirm: (name) => page.getByRole("dialog").getByRole("button", { name, exact: true }).click(),
  });
}

export async function signedIn(t, { key = adminKey, ...options } = {}) {
  const page = await newPage(t, options);
  await page.goto(origin);
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "Sandboxes", exact: true }).waitFor();
  return page;
}

/** Opens a sandbox's terminal, and returns a function that waits for text in it. */
export async function openTerminal(page, id) {
  await page.go(`sandboxes/${id}/terminal`);
  await page.button("Open terminal").click();
  await page.button("Disconnect").waitFor();
  const shows = (text) => page.frameLocator("iframe").locator(".xterm-rows").filter({ hasText: text }).waitFor();
  await shows("$");
  await terminalHasKeys(page);
  return shows;
}

/** Focus takes a while to cross into the terminal's frame, and until then keys are the page's shortcuts. */
async function terminalHasKeys(page, timeout = patience) {
  await page.frameLocator("iframe").locator("textarea:focus").waitFor({ state: "attached", timeout });
  await eventually(async () => assert.equal(await page.evaluate(() => document.activeElement.tagName), "IFRAME"));
}

/** Clicks until the terminal has the keys, since a click can miss a frame that has only just loaded. */
export const focusTerminal = (page) => eventually(async () => {
  await page.locator("iframe").click();
  await sleep(250); // so that a miss has taken the focus away
  await terminalHasKeys(page, 2000);
});
