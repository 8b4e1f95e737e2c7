// Runs xterm.js in a frame without an origin. The dashboard sends it a port, over
// which output comes in, and keys, sizes and acknowledgements go out.

/** @param {MessagePort} port */
function showTerminal(port) {
  /** @type {typeof import("@xterm/xterm").Terminal} */
  const Emulator = Reflect.get(window, "Terminal");
  /** @type {typeof import("@xterm/addon-fit")} */
  const fitting = Reflect.get(window, "FitAddon");
  /** @param {import("../app/types.js").FromScreen} message */
  const send = (message) => port.postMessage(message);

  const terminal = new Emulator({
    fontFamily: 'ui-monospace, "SF Mono", "Cascadia Mono", "JetBrains Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
    fontSize: 13,
    lineHeight: 1.2,
    scrollback: 10000,
    minimumContrastRatio: 4.5,
    logLevel: "off",
    linkHandler: { activate() {} },
    theme: {
      background: "#16140f", foreground: "#e9e4da", cursor: "#f59a4a", selectionBackground: "#5a4a33",
      red: "#f2776b", green: "#8fce7d", yellow: "#e9c46a", blue: "#7db3f0", magenta: "#d3a0e8", cyan: "#72cfc9",
      brightRed: "#ff968b", brightGreen: "#a6e394", brightYellow: "#f6d88c", brightBlue: "#9cc7fa", brightMagenta: "#e4bcf4", brightCyan: "#95e4df",
    },
  });
  const fit = new fitting.FitAddon();
  terminal.loadAddon(fit);
  terminal.open(document.body);

  terminal.onData((text) => send({ input: new TextEncoder().encode(text) }));
  terminal.onBinary((text) => send({ input: Uint8Array.from(text, (byte) => byte.charCodeAt(0)) }));
  terminal.attachCustomKeyEventHandler((event) => {
    if (event.key === "Escape" && event.shiftKey) {
      event.preventDefault();
      if (event.type === "keydown") send({ leave: true });
      return false;
    }
    // With a selection, Ctrl-C is left to the browser, which copies.
    return !(event.ctrlKey && event.key === "c" && terminal.hasSelection());
  });
  document.addEventListener("copy", () => setTimeout(() => terminal.clearSelection()));

  const refit = () => innerHeight > 0 && fit.fit();
  refit();
  send({ size: { cols: terminal.cols, rows: terminal.rows } });
  terminal.onResize((size) => send({ size }));
  addEventListener("resize", refit);
  addEventListener("focus", () => terminal.focus());
  port.onmessage = ({ data }) => {
    if (data === "focus") terminal.focus();
    else terminal.write(data, () => send({ written: true }));
  };
}

addEventListener("message", (event) => {
  if (event.source === parent && event.ports[0]) showTerminal(event.ports[0]);
});
