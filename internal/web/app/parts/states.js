// What stands in for content that is loading, absent or out of reach.
import { fill, h } from "../dom.js";
import { icon } from "./icons.js";
/** @import { Child } from "../types.js" */

/**
 * Sets as code what a sentence has in backticks.
 * @param {string} text
 */
export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", "", part) : part));

/** @param {unknown} error */
export function explain(error) {
  const message = error instanceof Error ? error.message : String(error);
  return prose(message.charAt(0).toUpperCase() + message.slice(1));
}

export const loading = () => h("div", { className: "loading", role: "status", ariaLabel: "Loading" }, h("i"), h("i"), h("i"));

/**
 * @param {import("./icons.js").IconName} picture
 * @param {string} title
 * @param {Child} text
 * @param {Child[]} more
 */
export const empty = (picture, title, text, ...more) => h("div", "empty",
  h("span", "picture", icon(picture)), h("h2", "", title), h("p", "", typeof text === "string" ? prose(text) : text), more);

/** Returns a place for an error, which is hidden while there is none. */
export function problemBanner() {
  const element = h("div", { className: "problem", role: "alert", hidden: true });
  let shown = "";
  /** @param {unknown} [error] */
  const show = (error) => {
    element.hidden = !error;
    if (error && String(error) !== shown) fill(element, icon("alert"), h("span", "", explain(error)));
    shown = String(error);
  };
  return { element, show };
}
