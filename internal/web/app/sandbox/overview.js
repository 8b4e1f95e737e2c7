// A sandbox's use of CPU and memory, and its contract. The host knows both, so
// the guest is not disturbed.
import { get, hasStatus } from "../api.js";
import { h, keyed } from "../dom.js";
import { bytes, plural } from "../format.js";
import { keepFresh } from "../live.js";
import { icon } from "../parts/icons.js";
import { plot } from "../parts/plot.js";
import { problemBanner } from "../parts/states.js";
/** @import { Inspection, Metric, Sandbox } from "../types.js" */

/** @type {Record<string, [import("../parts/icons.js").IconName, string]>} */
const topics = {
  isolation: ["shield", "Isolation"], limits: ["gauge", "Limits"], sees: ["eye", "What it sees"], reaches: ["globe", "What it reaches"],
  reachable: ["inbound", "What reaches it"], credentials: ["key", "Credentials"], pause: ["pause", "What survives"], ends: ["clock", "When it ends"],
};

/** @param {Inspection["contract"][number]} clause */
function clauseRow({ topic, statements }) {
  const [picture, title] = topics[topic] ?? ["file", topic];
  return h("div", "", h("dt", "", icon(picture), title),
    h("dd", "", statements.map((statement) => h("p", statement.startsWith("Not enforced") ? "caution" : "", statement))));
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
function usage(signal, id) {
  const cpu = plot("CPU", "cpu", (percent) => `${Number(percent.toFixed(percent < 20 ? 1 : 0))}%`);
  const memory = plot("Memory", "memory", bytes);
  const plots = h("div", "plots", cpu.element, memory.element);
  const problem = problemBanner();
  /** @type {Metric[]} */
  let samples = [];
  void keepFresh(signal, { everyMs: 3000 }, async () => {
    const last = samples.at(-1)?.timestampUnix;
    /** @type {Metric[]} */
    const fresh = await get(`sandboxes/${id}/metrics`, signal, { start: last && last + 1 });
    samples = [...samples, ...fresh].slice(-1200);
    const latest = samples.at(-1);
    plots.hidden = !latest;
    if (!latest) return;
    cpu.show(samples.map((each) => ({ at: each.timestampUnix, value: each.cpuUsedPct })), 100, `of ${plural(latest.cpuCount, "CPU")}`);
    memory.show(samples.map((each) => ({ at: each.timestampUnix, value: each.memUsed })), latest.memTotal, `of ${bytes(latest.memTotal)}`);
  }, (error) => problem.show(hasStatus(error, 404) ? undefined : error));
  return [problem.element, plots];
}

/**
 * @param {AbortSignal} signal
 * @param {Sandbox} sandbox
 */
export function overviewTab(signal, { sandboxID, state }) {
  const clauses = h("dl", "contract");
  return {
    element: [
      state !== "ended" && usage(signal, sandboxID),
      h("section", "card", h("header", "bar", h("h2", "", "Contract"), h("small", "", "As the host enforces it")), clauses),
    ],
    showContract: keyed(clauses, ({ topic }) => topic, clauseRow),
  };
}
