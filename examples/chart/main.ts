// Uploads a CSV, has Python plot it, and gets back both the picture and its data.
import { readFile, writeFile } from "node:fs/promises";
import { type Execution, type LineChart, Sandbox } from "@e2b/code-interpreter";

if (!process.env.E2B_DOMAIN) {
  console.error('Point the SDK at your server first: eval "$(hutch env)"');
  process.exit(2);
}

const plot = `
import matplotlib.pyplot as plt
import pandas as pd

weather = pd.read_csv("weather.csv")
for place in ("coast", "inland"):
    plt.plot(weather["month"], weather[place], marker="o", label=place)
plt.title("Mean temperature")
plt.ylabel("Temperature (°C)")
plt.legend()
plt.show()
`;

const sandbox: Sandbox = await Sandbox.create();
try {
  await sandbox.files.write("weather.csv", await readFile(new URL("weather.csv", import.meta.url), "utf8"));
  const execution: Execution = await sandbox.runCode(plot);
  const [figure] = execution.results;
  if (!figure?.png) throw new Error(execution.error?.traceback ?? "the cell drew nothing");
  await writeFile("chart.png", Buffer.from(figure.png, "base64"));

  const chart = figure.chart as LineChart;
  console.log(`chart.png: ${chart.title}, a ${chart.type} chart`);
  for (const { label, points } of chart.elements) {
    console.log(`${label} peaks at ${Math.max(...points.map(([, y]: unknown[]) => Number(y)))} ${chart.y_unit}`);
  }
} finally {
  await sandbox.kill();
}
