// An agent of OpenAI's Agents SDK mends a script. The SDK's own E2B client gives it the sandbox.
import { run, setTracingDisabled } from "@openai/agents";
import { file, Manifest, SandboxAgent } from "@openai/agents/sandbox";
import { E2BSandboxClient } from "@openai/agents-extensions/sandbox/e2b";

if (!process.env.E2B_DOMAIN || !process.env.OPENAI_BASE_URL || !process.env.MODEL) {
  console.error('Run eval "$(hutch env)", and set OPENAI_BASE_URL, OPENAI_API_KEY and MODEL.');
  process.exit(2);
}
// Traces would go to OpenAI, whichever server has the model.
setTracingDisabled(true);

const manifest = new Manifest({
  entries: { "mean.py": file({ content: "values = [3, 4, 8]\nprint(sum(values) / 2)\n" }) },
});
const agent = new SandboxAgent({
  name: "Mender",
  model: process.env.MODEL,
  instructions: "Work in the sandbox, and run what you change.",
});

const session = await new E2BSandboxClient({ allowInternetAccess: false }).create(manifest);
try {
  const result = await run(agent, "mean.py prints the wrong mean. Fix it.", { sandbox: { session } });
  console.log(result.finalOutput);
  process.stdout.write(await session.readFile({ path: "mean.py" }));
} finally {
  await session.close();
}
