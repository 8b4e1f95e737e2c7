// Prints, in nanoseconds, the times of a no-op command through the stock SDK
// and of `bash -c true` started inside the same sandbox.
import { Sandbox } from "e2b";

const blocks = 11;
const perBlock = 20;

// posix_spawn is the cheapest way to start a process, so the baseline is not padded.
const timeInside = `
import os, time
for _ in range(${perBlock}):
    start = time.perf_counter_ns()
    os.waitpid(os.posix_spawn("/bin/bash", ["bash", "-c", "true"], os.environ), 0)
    print(time.perf_counter_ns() - start)
`;

const sandbox: Sandbox = await Sandbox.create();
await sandbox.files.write("time.py", timeInside);
const sdk: number[] = [];
const inside: number[] = [];
for (let block = 0; block < blocks; block++) {
  for (let i = 0; i < perBlock; i++) {
    const start: bigint = process.hrtime.bigint();
    await sandbox.commands.run("true");
    sdk.push(Number(process.hrtime.bigint() - start));
  }
  const { stdout } = await sandbox.commands.run("python time.py");
  inside.push(...stdout.trim().split("\n").map(Number));
}
await sandbox.kill();
// The first block warms both sides up.
console.log(JSON.stringify({ sdk: sdk.slice(perBlock), inside: inside.slice(perBlock) }));
