// Sets a task up once, forks the sandbox, and lets an agent try the task in each copy at the same time.
import { Agent, MaxTurnsExceededError, run, setTracingDisabled, tool } from "@openai/agents";
import { CommandExitError, type CommandResult, Sandbox } from "e2b";
import { z } from "zod";

if (!process.env.E2B_DOMAIN || !process.env.OPENAI_BASE_URL || !process.env.MODEL) {
  console.error('Run eval "$(hutch env)", and set OPENAI_BASE_URL, OPENAI_API_KEY and MODEL.');
  process.exit(2);
}
setTracingDisabled(true);

const attempts = 4;
const years: [year: number, leap: boolean][] = [[2023, false], [2024, true], [1900, false], [2000, true]];

async function sh(sandbox: Sandbox, command: string): Promise<CommandResult> {
  return sandbox.commands.run(command).catch((error: unknown) => {
    if (error instanceof CommandExitError) return error;
    throw error;
  });
}

// The answers stay out here, where no agent can edit them.
async function score(sandbox: Sandbox): Promise<number> {
  const { stdout } = await sh(sandbox, `python3 leap.py ${years.map(([year]) => year).join(" ")}`);
  const said = stdout.split("\n");
  return years.filter(([, leap], i) => said[i] === (leap ? "True" : "False")).length;
}

async function rollout(sandbox: Sandbox, attempt: number): Promise<number> {
  const bash = tool({
    name: "bash",
    description: "Run a command in the task's sandbox.",
    parameters: z.object({ command: z.string() }),
    execute: async ({ command }) => {
      const { exitCode, stdout, stderr } = await sh(sandbox, command);
      return `${stdout}${stderr}`.slice(-8000) + `[exit status ${exitCode}]`;
    },
  });
  const agent = new Agent({ name: "Solver", model: process.env.MODEL, tools: [bash] });
  await run(agent, `Attempt ${attempt}: leap.py should say which years are leap years. Fix it.`).catch((error: unknown) => {
    // Running out of turns is a result. Any other error is a fault, and must not pass for a low score.
    if (!(error instanceof MaxTurnsExceededError)) throw error;
  });
  return score(sandbox);
}

const timeoutMs = 15 * 60_000;
const original: Sandbox = await Sandbox.create({ allowInternetAccess: false, timeoutMs });
let forks: (Sandbox | Error)[] = [];
try {
  await original.files.write("leap.py", "import sys\n\nfor year in map(int, sys.argv[1:]):\n    print(False)\n");
  forks = await original.fork({ count: attempts, timeoutMs });
  const scores: number[] = await Promise.all(forks.map((fork, i) => (fork instanceof Error ? Promise.reject(fork) : rollout(fork, i + 1))));
  scores.forEach((points, i) => console.log(`attempt ${i + 1}: ${points} of ${years.length}`));
  console.log(`the original: ${await score(original)} of ${years.length}`);
  console.log(`the best is attempt ${scores.indexOf(Math.max(...scores)) + 1}`);
} finally {
  await Promise.all([original, ...forks].filter((made) => made instanceof Sandbox).map((made) => made.kill()));
}
