// Small pieces that several pages show alike.
import { h, visible } from "../dom.js";
import { prose } from "./states.js";
/** @import { Child, Sandbox } from "../types.js" */

/**
 * @param {string} text
 * @param {"good" | "warn" | "bad" | "info" | ""} tone
 */
export const badge = (text, tone = "") => h("span", `badge ${tone}`, text);

/** @param {Sandbox} sandbox */
export function stateBadge({ state, drained, endReason = "" }) {
  if (state === "running") return badge("Running", "good");
  if (state === "paused") return drained ? badge("Asleep", "info") : badge("Paused", "warn");
  if (endReason === "crash") return badge("Crashed", "bad");
  if (endReason === "out of memory") return badge("Out of memory", "bad");
  return badge({ killed: "Killed", timeout: "Timed out" }[endReason] ?? "Ended");
}

/** @param {string} id */
export const sandboxLink = (id) => h("a", { className: "mono", href: `#/sandboxes/${id}` }, id);

/**
 * @param {Record<string, string>} metadata
 * @param {number} most
 */
export function tags(metadata, most) {
  const pairs = Object.entries(metadata).sort(([a], [b]) => Number(a.startsWith("hutch.")) - Number(b.startsWith("hutch.")));
  return h("span", "tags",
    pairs.slice(0, most).map(([name, value]) =>
      h("span", { className: "tag", title: visible(`${name}=${value}`.slice(0, 1000)) }, h("span", "", name.slice(0, 100)), " ", value.slice(0, 200))),
    pairs.length > most && h("span", "tag more", `+${pairs.length - most}`));
}

/**
 * @param {string} title
 * @param {string} summary
 * @param {Child[]} actions
 */
export const heading = (title, summary, ...actions) =>
  h("header", "heading", h("div", "", h("h1", "", title), h("p", "", prose(summary))), h("div", "actions", actions));
