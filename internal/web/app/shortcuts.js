// Keys that move about. None of them changes anything by itself.
import { h } from "./dom.js";
import { showDialog } from "./parts/dialog.js";

/** @typedef {readonly { path: string, title: string, key: string }[]} Sections */

/** @param {Sections} sections */
export function showShortcuts(sections) {
  const rows = [
    ...sections.map(({ key, title }) => [`g ${key}`, title]),
    ["/", "Search or filter"],
    ["j k", "Next and previous row; Enter opens it"],
    ["1 2 3 4", "A sandbox's tabs"],
    ["c", "Create"],
    ["Shift+Esc", "Leave the terminal"],
    ["?", "This list"],
  ];
  showDialog("Keyboard shortcuts", h("dl", "shortcuts", rows.map(([keys, meaning]) =>
    h("div", "", h("dd", "", meaning), h("dt", "", keys.split(" ").map((key) => h("kbd", "", key)))))));
}

/** @param {number} by */
function moveRow(by) {
  const rows = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("main :is(tbody tr, .timeline > li)")]
    .map((row) => row.querySelector("a, button, summary")).filter(Boolean));
  const at = rows.findIndex((row) => row.closest("tr, li")?.contains(document.activeElement));
  rows[at < 0 ? 0 : at + by]?.focus();
}

/**
 * @param {AbortSignal} signal
 * @param {Sections} sections
 */
export function listenForShortcuts(signal, sections) {
  let previous = "";
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (target instanceof Element && target.matches("input, textarea, select")) {
      if (target.matches("[type=search]") && (key === "ArrowDown" || key === "Enter")) {
        event.preventDefault();
        moveRow(1);
      }
      return;
    }
    const section = previous === "g" && sections.find((each) => each.key === key);
    previous = key;
    const control = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("main [aria-keyshortcuts]")])
      .find((each) => each.ariaKeyShortcuts === key);
    if (section) location.hash = `#/${section.path}`;
    else if (key === "j" || key === "k") moveRow(key === "j" ? 1 : -1);
    else if (key === "?") showShortcuts(sections);
    else if (control) {
      control.focus();
      control.click();
    } else return;
    event.preventDefault();
  }, { signal });
}
