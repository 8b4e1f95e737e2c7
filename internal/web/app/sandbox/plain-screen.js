// A terminal that takes a line at a time, for builds without xterm.js.
import { fill, h } from "../dom.js";
import { textInput } from "../parts/fields.js";
/** @import { FromScreen, Screen } from "../types.js" */

const mostKept = 100_000;

// oxlint-disable no-control-regex -- these are what it looks for
const sequences = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])|\x07/g;
const unfinished = /\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]{0,1000}\x1b?|[ -/]*)$/;
const erased = /[^\n\x08]\x08/g;
// oxlint-enable no-control-regex

/**
 * Applies carriage returns and backspaces, as progress bars use them.
 * @param {string} text
 */
const overwrite = (text) => text.replace(erased, "").split("\n").map((line, i, lines) => {
  const shown = line.split("\r").findLast(Boolean) ?? "";
  return i === lines.length - 1 && line.endsWith("\r") ? `${shown}\r` : shown;
}).join("\n");

/**
 * @param {(message: FromScreen) => void} onMessage
 * @returns {Screen}
 */
export function plainScreen(onMessage) {
  const output = h("pre", { role: "log", ariaLabel: "Output", tabIndex: 0 });
  const line = textInput({ ariaLabel: "Command", placeholder: "Type a line and press Enter. Ctrl-C interrupts." });
  const decoder = new TextDecoder();
  let [text, held] = ["", ""];
  line.onkeydown = (event) => {
    const control = event.ctrlKey && line.selectionStart === line.selectionEnd && { c: "\x03", d: `${line.value}\x04` }[event.key];
    const input = event.key === "Enter" && !event.isComposing ? `${line.value}\r` : control;
    if (!input) return;
    event.preventDefault();
    line.value = "";
    onMessage({ input: new TextEncoder().encode(input) });
  };
  return {
    element: h("div", "screen plain", output, line),
    term: "dumb",
    ready: Promise.resolve({ cols: 120, rows: 40 }),
    async write(bytes) {
      const fresh = (held + decoder.decode(bytes, { stream: true })).slice(-mostKept);
      held = fresh.slice(-1100).match(unfinished)?.[0] ?? "";
      text = overwrite(text + fresh.slice(0, fresh.length - held.length).replace(sequences, "")).slice(-mostKept);
      const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
      fill(output, text.replace(/\r$/, ""));
      if (atEnd) output.scrollTop = output.scrollHeight;
      await new Promise((resolve) => setTimeout(resolve)); // A flood must not freeze the page.
    },
    focus: () => line.focus(),
  };
}
