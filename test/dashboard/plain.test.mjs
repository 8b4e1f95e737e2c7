// The dashboard of a program that was built without xterm.js.
import assert from "node:assert/strict";
import { test } from "node:test";
import { create, eventually, origin, signedIn } from "./browser.mjs";

test("the plain terminal runs and interrupts commands", async (t) => {
  assert.equal((await fetch(`${origin}/dashboard/terminal`)).status, 404);
  const [box, page] = await Promise.all([create(), signedIn(t)]);
  await page.go(`sandboxes/${box.sandboxId}/terminal`);
  await page.button("Open terminal").click();
  await page.button("Disconnect").waitFor();
  const shows = (pattern) => eventually(async () => assert.match(await page.getByRole("log").textContent(), pattern));
  await page.keyboard.type(String.raw`printf 'gone\r\033[31m<b>%s\033[0m\n' $((6*7))` + "\n");
  await shows(/\n<b>42\n/);
  await page.keyboard.type("sh -c 'echo asleep-$((1+1)); exec sleep 999'\n");
  await shows(/asleep-2/);
  await page.keyboard.press("Control+c");
  await shows(/asleep-2[^]*\$ $/);
  await page.keyboard.type("echo status-$?\n");
  await shows(/status-130/);
});
