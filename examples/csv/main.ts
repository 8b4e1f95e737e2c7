// Uploads a CSV to a sandbox, runs Python on it and downloads the result.
// Nothing here knows of hutch: the SDK finds it through the variables that
// `hutch env` prints.
import { readFile, writeFile } from "node:fs/promises";
import { Sandbox } from "e2b";

function beside(name: string): Promise<string> {
  return readFile(new URL(name, import.meta.url), "utf8");
}

if (!process.env.E2B_DOMAIN) {
  console.error('Point the SDK at your server first: eval "$(hutch env)"');
  process.exit(2);
}

const sandbox: Sandbox = await Sandbox.create();
try {
  await sandbox.files.write("sales.csv", await beside("sales.csv"));
  await sandbox.files.write("totals.py", await beside("totals.py"));
  await sandbox.commands.run("python totals.py sales.csv totals.csv");

  const totals: string = await sandbox.files.read("totals.csv");
  await writeFile("totals.csv", totals);
  process.stdout.write(totals);
} finally {
  await sandbox.kill();
}
