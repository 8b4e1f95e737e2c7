// Numbers and times, as people read them.
import { h } from "./dom.js";
/** @import { Sandbox } from "./types.js" */

/** @param {number} count */
export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  const value = count / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${units[power]}`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** @param {Date} time */
export const clock = (time) => time.toLocaleTimeString([], { hourCycle: "h23" });

/** @param {Sandbox} sandbox */
export const templateOf = (sandbox) => sandbox.alias || sandbox.templateID;

/** @param {Sandbox} sandbox */
export const sizeOf = (sandbox) => `${plural(sandbox.cpuCount, "CPU")} · ${bytes(sandbox.memoryMB * 2 ** 20)}`;

/** @param {string} time */
function distance(time) {
  const ahead = Math.round((Date.parse(time) - Date.now()) / 1000);
  const seconds = Math.abs(ahead);
  if (seconds < 2) return "just now";
  const span = seconds < 100 ? `${seconds} s`
    : seconds < 100 * 60 ? `${Math.round(seconds / 60)} min`
    : seconds < 48 * 3600 ? `${Math.round(seconds / 3600)} h`
    : `${Math.round(seconds / 86400)} days`;
  return ahead > 0 ? `in ${span}` : `${span} ago`;
}

/**
 * Shows a time as a distance from now, which is kept current.
 * @param {string | undefined} time
 */
export function relative(time) {
  if (!time || !(Date.parse(time) > 0)) return "–";
  return h("time", { className: "relative", dateTime: time, title: new Date(time).toLocaleString() }, distance(time));
}

setInterval(() => {
  if (document.hidden) return;
  for (const element of document.querySelectorAll("time")) {
    const text = element.className === "relative" && distance(element.dateTime);
    if (text && element.textContent !== text) element.textContent = text;
  }
}, 1000);
