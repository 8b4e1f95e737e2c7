// The full terminal, in a frame that cannot reach this page or the network.
import { h } from "../dom.js";
/** @import { FromScreen, Screen } from "../types.js" */

/**
 * @param {(message: FromScreen) => void} onMessage
 * @returns {Screen}
 */
export function xtermScreen(onMessage) {
  const frame = h("iframe", { title: "Terminal", className: "screen" });
  frame.sandbox.add("allow-scripts");
  frame.src = "terminal";
  const { port1: port, port2 } = new MessageChannel();
  frame.addEventListener("load", () => frame.contentWindow?.postMessage(null, "*", [port2]), { once: true });
  /** @type {(() => void)[]} */
  const writes = [];
  return {
    element: frame,
    term: "xterm-256color",
    ready: new Promise((resolve, reject) => {
      setTimeout(reject, 60_000, new Error("The terminal did not load; reload the page."));
      port.onmessage = (/** @type {MessageEvent<FromScreen>} */ { data }) => {
        if (data.written) writes.shift()?.();
        if (data.size) resolve(data.size);
        onMessage(data);
      };
    }),
    write: (bytes) => new Promise((resolve) => {
      writes.push(resolve);
      port.postMessage(bytes);
    }),
    focus() {
      frame.focus();
      port.postMessage("focus");
    },
  };
}
