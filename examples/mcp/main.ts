// A small MCP client: it hands a model hutch's tools, and relays calls until the model answers.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { OPENAI_BASE_URL, OPENAI_API_KEY, MODEL, HUTCH_URL, HUTCH_API_KEY } = process.env;
if (!OPENAI_BASE_URL || !MODEL) {
  console.error("Set OPENAI_BASE_URL, OPENAI_API_KEY and MODEL.");
  process.exit(2);
}

type Message = {
  role: "system" | "user" | "assistant" | "tool";
  content: string | null;
  tool_call_id?: string;
  tool_calls?: { id: string; function: { name: string; arguments: string } }[];
};

async function ask(messages: Message[], tools: object[]): Promise<Message> {
  const reply = await fetch(`${OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${OPENAI_API_KEY}`, "Content-Type": "application/json" },
    body: JSON.stringify({ model: MODEL, messages, tools }),
  });
  if (!reply.ok) throw new Error(`the model answered ${reply.status}: ${await reply.text()}`);
  return ((await reply.json()) as { choices: { message: Message }[] }).choices[0].message;
}

async function solve(client: Client, task: string): Promise<string | null> {
  const tools = (await client.listTools()).tools.map(({ name, description, inputSchema }) => ({
    type: "function",
    function: { name, description, parameters: inputSchema },
  }));
  const messages: Message[] = [
    { role: "system", content: client.getInstructions() ?? "" },
    { role: "user", content: task },
  ];
  for (let turn = 0; turn < 20; turn++) {
    const message = await ask(messages, tools);
    if (!message.tool_calls?.length) return message.content;
    messages.push(message);
    for (const { id, function: call } of message.tool_calls) {
      // With a listener for progress, a long command keeps its call alive.
      const { content } = await client.callTool(
        { name: call.name, arguments: JSON.parse(call.arguments) },
        { onprogress: () => {}, resetTimeoutOnProgress: true },
      );
      const text = content.map((block) => (block.type === "text" ? block.text : `[${block.type}]`)).join("\n");
      console.log(`${call.name}: ${text.trim()}`);
      messages.push({ role: "tool", tool_call_id: id, content: text });
    }
  }
  throw new Error("the model gave no answer in 20 turns");
}

const transport = HUTCH_URL
  ? new StreamableHTTPClientTransport(new URL("/mcp", HUTCH_URL), { requestInit: { headers: { Authorization: `Bearer ${HUTCH_API_KEY}` } } })
  : new StdioClientTransport({ command: "hutch", args: ["mcp"] });
const client = new Client({ name: "example", version: "1" });
await client.connect(transport);
try {
  console.log(await solve(client, "How many primes are there below 1,000? Write a program and run it."));
} finally {
  if (transport instanceof StreamableHTTPClientTransport) await transport.terminateSession();
  await client.close();
}
