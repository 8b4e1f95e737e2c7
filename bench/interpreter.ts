// Prints, in nanoseconds, the times of the code interpreter through the stock SDK,
// in turns with those of Jupyter on this machine.
import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "@e2b/code-interpreter";

const rounds = 11;
const cellsPerRound = 30;
// The first cells on either side still load things.
const unsettled = 10;
const poolRefill = 1500;

async function trivialCell(sandbox: Sandbox): Promise<void> {
  const { text, error } = await sandbox.runCode("1 + 1");
  if (text !== "2") throw new Error(`1 + 1 gave ${text} ${error?.value}`);
}

const times: Record<"first" | "cell" | "nativeFirst" | "nativeCell", number[]> = { first: [], cell: [], nativeFirst: [], nativeCell: [] };
for (let round = 0; round < rounds; round++) {
  await sleep(poolRefill);
  let start: bigint = process.hrtime.bigint();
  const sandbox: Sandbox = await Sandbox.create();
  await trivialCell(sandbox);
  const first = Number(process.hrtime.bigint() - start);

  await sleep(poolRefill);
  const cells: number[] = [];
  for (let i = 0; i < cellsPerRound; i++) {
    start = process.hrtime.bigint();
    await trivialCell(sandbox);
    cells.push(Number(process.hrtime.bigint() - start));
  }
  await sandbox.kill();
  await sleep(poolRefill / 3);

  const native: { start: number; cells: number[] } = JSON.parse(
    execFileSync("/usr/bin/python3", ["bench/jupyter.py", String(cellsPerRound)], { encoding: "utf8" }),
  );
  // The first round makes the template's snapshot, and fills the host's caches.
  if (round === 0) continue;
  times.first.push(first);
  times.cell.push(...cells.slice(unsettled));
  times.nativeFirst.push(native.start);
  times.nativeCell.push(...native.cells.slice(unsettled));
}
console.log(JSON.stringify(times));
