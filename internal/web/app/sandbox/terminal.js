// The terminal tab. A connection keeps a sandbox from going idle, so there is one
// only after a click, and only while the terminal is in view.
import { fill, h } from "../dom.js";
import { turns } from "../live.js";
import { button } from "../parts/button.js";
import { empty, explain, prose } from "../parts/states.js";
import { toastError } from "../parts/toast.js";
import { plainScreen } from "./plain-screen.js";
import { hasShell, Shell } from "./shell.js";
import { xtermScreen } from "./xterm-screen.js";
/** @import { Child } from "../types.js" */

const hiddenGraceMs = 30_000;
const hasXterm = "xterm" in document.documentElement.dataset;

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
function connectedTerminal(signal, id) {
  const [status, controls] = [h("span", { role: "status" }), h("span", "actions")];
  const screen = (hasXterm ? xtermScreen : plainScreen)(({ input, size, leave }) => {
    if (input) shell.type(input);
    if (size) shell.resize(size);
    if (leave) controls.querySelector("button")?.focus();
  });
  const shell = new Shell(id, screen, toastError);
  const nextTurn = turns(signal);
  const sized = screen.ready.then((size) => shell.resize(size));
  let [attached, away, timer] = [false, false, 0];

  /**
   * @param {Child} text
   * @param {string} label
   * @param {() => void} action
   */
  function report(text, label, action) {
    const hadFocus = controls.contains(document.activeElement);
    attached = action === disconnect;
    status.className = attached ? "connection" : "connection off";
    fill(status, text);
    fill(controls, button(label, action, { look: "quiet" }));
    if (hadFocus) controls.querySelector("button")?.focus();
  }

  function disconnect() {
    nextTurn();
    report("Disconnected; the shell is still running", "Reconnect", connect);
  }

  async function connect() {
    const turn = nextTurn();
    fill(status, "Connecting…");
    try {
      await sized;
      const outcome = await shell.attach(turn, () => {
        report("Connected", "Disconnect", disconnect);
        screen.focus();
      });
      report(`The shell has ended: ${outcome}`, "New shell", connect);
    } catch (error) {
      if (turn.aborted) return;
      nextTurn();
      report(explain(error), "Reconnect", connect);
    }
  }

  document.addEventListener("visibilitychange", () => {
    clearTimeout(timer);
    if (document.hidden) {
      timer = setTimeout(() => (away = attached) && disconnect(), hiddenGraceMs);
    } else if (away) {
      away = false;
      void connect();
    }
  }, { signal });
  void connect();
  const hint = hasXterm ? [h("kbd", "", "Shift+Esc"), " leaves the terminal"] : prose("Plain mode; `make build` with npm gives a full terminal");
  return h("section", "terminal", h("header", "", status, h("small", "", hint), controls), screen.element);
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 * @param {boolean} chosen The user has just come to this tab.
 */
export function terminalTab(signal, id, chosen) {
  if (chosen && hasShell(id)) return connectedTerminal(signal, id);
  /** @type {HTMLElement} */
  const offer = h("div", "card", empty("terminal", hasShell(id) ? "Return to your shell" : "A shell in this sandbox",
    "While it is connected, the sandbox does not go idle.",
    button("Open terminal", () => offer.replaceWith(connectedTerminal(signal, id)), { look: "primary", key: "c" })));
  return offer;
}
