// Tables, and lists from the server that keep themselves current.
import { fill, h, keyed } from "../dom.js";
import { keepFresh, turns } from "../live.js";
import { button } from "./button.js";
import { loading, problemBanner } from "./states.js";
/** @import { AuditEvent, Child } from "../types.js" */

export const pageSize = 50;

/**
 * A column that is "wide", "wider" or "widest" is left out of a window that is not.
 * @template T
 * @typedef {{ title: string, cell: (item: T) => Child, look?: string }} Column
 */

/**
 * @template T
 * @param {Column<T>[]} columns
 * @param {(item: T) => string} keyOf
 */
export function table(columns, keyOf) {
  const body = h("tbody");
  const heading = columns.map(({ title, look = "" }) => h("th", { className: look, scope: "col" }, title || h("span", "unseen", "Actions")));
  return {
    element: h("table", "", h("thead", "", h("tr", "", heading)), body),
    show: keyed(body, keyOf, (item) => h("tr", "", columns.map(({ cell, look }) => h("td", look, cell(item))))),
  };
}

/**
 * Shows one page at a time, so that its cost does not grow with the list.
 * @template T
 * @param {AbortSignal} signal
 * @param {object} options
 * @param {Column<T>[]} options.columns
 * @param {(item: T) => string} options.keyOf
 * @param {(signal: AbortSignal, cursor: string) => Promise<{ items: T[], next: string }>} options.load
 * @param {() => Child} options.whenEmpty
 * @param {(event: AuditEvent) => boolean} [options.matters]
 * @param {number} [options.everyMs]
 */
export function listing(signal, { columns, keyOf, load, whenEmpty, matters, everyMs }) {
  const rows = table(columns, keyOf);
  const problem = problemBanner();
  const standIn = h("div", "", loading());
  const place = h("span");
  const nextTurn = turns(signal);
  let cursors = [""];
  let next = "";
  const back = button("Previous", () => open(cursors.slice(0, -1)));
  const forth = button("Next", () => open([...cursors, next]));
  const pager = h("footer", { className: "pager", hidden: true }, place, back, forth);
  rows.element.hidden = true;

  /** @param {string[]} trail The cursor of each page up to the one to show. */
  function open(trail) {
    const turn = nextTurn();
    let wasEmpty = false;
    void keepFresh(turn, { matters, everyMs }, async () => {
      const page = await load(turn, trail.at(-1) ?? "");
      const isEmpty = page.items.length === 0;
      if (isEmpty && trail.length > 1) return open(trail.slice(0, -1));
      [cursors, next] = [trail, page.next];
      rows.show(page.items);
      rows.element.hidden = isEmpty;
      if (!isEmpty || !wasEmpty) fill(standIn, isEmpty && whenEmpty());
      wasEmpty = isEmpty;
      pager.hidden = trail.length === 1 && !next;
      back.ariaDisabled = trail.length === 1 ? "true" : null;
      forth.ariaDisabled = next ? null : "true";
      fill(place, `Page ${trail.length}`);
    }, problem.show);
  }

  open(cursors);
  return { element: [problem.element, h("div", "card", rows.element, standIn, pager)], restart: () => open([""]) };
}
