// One SWE-bench-shaped rollout: start a task's image with no network, apply a
// patch in /testbed as root, and run the tests. A fault of the sandbox is kept
// apart from a failed test, so that it is retried and not scored.
import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { CommandExitError, Sandbox } from "e2b";

const minute = 60_000;
const testLimit = 30 * minute;

interface Verdict {
  text: string;
  status: number;
}

// The first create of a large image is answered before its pull has ended.
async function create(image: string): Promise<Sandbox> {
  for (;;) {
    try {
      return await Sandbox.create(image, { allowInternetAccess: false, timeoutMs: testLimit + 5 * minute });
    } catch (error) {
      if (!String(error).includes("is being pulled")) throw error;
      await sleep(5000);
    }
  }
}

// Only a command that ran to its end has an exit code. All else is thrown.
async function exitCode(sandbox: Sandbox, command: string): Promise<number> {
  const show = (text: string): void => void process.stderr.write(text);
  try {
    await sandbox.commands.run(command, { user: "root", cwd: "/testbed", timeoutMs: testLimit, onStdout: show, onStderr: show });
    return 0;
  } catch (error) {
    if (error instanceof CommandExitError && (await sandbox.isRunning())) return error.exitCode;
    throw error;
  }
}

async function rollout(image: string, patch: string, tests: string): Promise<Verdict> {
  const sandbox: Sandbox = await create(image);
  try {
    await sandbox.files.write("/tmp/fix.patch", patch, { user: "root" });
    if ((await exitCode(sandbox, "git apply /tmp/fix.patch")) !== 0) {
      return { text: "unresolved: the patch does not apply", status: 1 };
    }
    const code: number = await exitCode(sandbox, tests);
    return code === 0 ? { text: "resolved", status: 0 } : { text: `unresolved: the tests failed with ${code}`, status: 1 };
  } finally {
    // Its timeout ends a sandbox that cannot be reached.
    await sandbox.kill().catch((): boolean => false);
  }
}

const [image, patchFile, tests] = process.argv.slice(2);
if (!process.env.E2B_DOMAIN || !image || !patchFile || !tests) {
  console.error(`usage: eval "$(hutch env)"; npm start -- docker://IMAGE PATCH_FILE 'TEST COMMAND'`);
  process.exit(2);
}

const verdict: Verdict = await rollout(image, await readFile(patchFile, "utf8"), tests).catch(
  (error: unknown): Verdict => ({ text: `sandbox fault: ${error}`, status: 3 }),
);
console.log(verdict.text);
process.exitCode = verdict.status;
