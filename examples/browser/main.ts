// Serves a page inside a desktop sandbox that has no network, drives the
// sandbox's Chromium through it with Playwright, and saves a screenshot.
import { readFile, writeFile } from "node:fs/promises";
import { Sandbox } from "@e2b/desktop";
import { type Browser, chromium, type Page } from "playwright-core";

const server: string | undefined = process.env.E2B_SANDBOX_URL ?? process.env.E2B_API_URL;
if (!server) {
  console.error('Point the SDK at your server first: eval "$(hutch env)"');
  process.exit(2);
}

const desktop: Sandbox = await Sandbox.create({ allowInternetAccess: false, network: { allowPublicTraffic: false } });

async function startServer(command: string, port: number): Promise<void> {
  await desktop.commands.run(command, { background: true, timeoutMs: 0 });
  await desktop.commands.run(`curl --silent --retry 120 --retry-delay 1 --retry-connrefused 127.0.0.1:${port}`, { timeoutMs: 0 });
}

async function settledScreen(): Promise<Uint8Array> {
  let screen: Uint8Array = await desktop.screenshot();
  for (let tries = 0; tries < 10; tries++) {
    const previous: Uint8Array = screen;
    screen = await desktop.screenshot();
    if (Buffer.compare(previous, screen) === 0) break;
  }
  return screen;
}

try {
  await desktop.files.write("site/index.html", await readFile(new URL("index.html", import.meta.url), "utf8"));
  await startServer("python -m http.server 8000 --directory site", 8000);
  await startServer("chromium --remote-debugging-port=9222 about:blank", 9222);

  // These headers reach the same port as its preview URL does, and need no DNS.
  const browser: Browser = await chromium.connectOverCDP(server, {
    timeout: 120_000,
    headers: {
      "E2b-Sandbox-Id": desktop.sandboxId,
      "E2b-Sandbox-Port": "9222",
      "E2B-Traffic-Access-Token": desktop.trafficAccessToken ?? "",
    },
  });
  const page: Page = await browser.contexts()[0].newPage();
  page.setDefaultTimeout(120_000);
  await page.goto("http://localhost:8000");
  await page.getByLabel("Name").fill("hutch");
  await page.getByRole("button", { name: "Greet" }).click();
  console.log(await page.getByRole("status").textContent());

  // Let the page reach the screen.
  await desktop.commands.run("xdotool search --sync --onlyvisible --name Greeter");
  await page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))");
  await writeFile("screenshot.png", await settledScreen());
  await browser.close();
} finally {
  await desktop.kill();
}
