// Loads data once, forks the interpreter, and tries a different fix in each fork.
// Every fix overwrites the data, and none sees another's damage.
import { type Execution, Sandbox } from "@e2b/code-interpreter";

if (!process.env.E2B_DOMAIN) {
  console.error('Point the SDK at your server first: eval "$(hutch env)"');
  process.exit(2);
}

const load = `
import pandas as pd

orders = pd.DataFrame({"amount": ["250.00", "1,200.50", "99.50", "n/a"]})

def check() -> str:
    total = orders["amount"].astype(float).sum()
    assert total == 1550, f"the total is {total}, not 1550"
    return f"the total is {total}"
`;

const fixes: [name: string, code: string][] = [
  ["drop what is not a number", `orders["amount"] = pd.to_numeric(orders["amount"], errors="coerce")`],
  ["remove commas", `orders["amount"] = orders["amount"].str.replace(",", "")`],
  ["do both", `orders["amount"] = pd.to_numeric(orders["amount"].str.replace(",", ""), errors="coerce")`],
];

async function verdict(sandbox: Sandbox, code: string): Promise<string> {
  const { error, text }: Execution = await sandbox.runCode(`${code}\ncheck()`);
  return error ? `fails (${error.value})` : `passes (${text})`;
}

const original: Sandbox = await Sandbox.create();
let forks: (Sandbox | Error)[] = [];
try {
  await original.runCode(load);
  forks = await original.fork({ count: fixes.length });
  const lines: string[] = await Promise.all(
    forks.map(async (fork, i) => {
      if (fork instanceof Error) throw fork;
      const [name, code] = fixes[i];
      return `${name}: ${await verdict(fork, code)}`;
    }),
  );
  console.log([...lines, `the original: ${await verdict(original, "")}`].join("\n"));
} finally {
  await Promise.all([original, ...forks].filter((made) => made instanceof Sandbox).map((made) => made.kill()));
}
