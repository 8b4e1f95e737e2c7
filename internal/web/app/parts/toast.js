// Short notices of what an action did.
import { h } from "../dom.js";
import { icon } from "./icons.js";
import { explain } from "./states.js";
/** @import { Child } from "../types.js" */

export const toasts = h("div", { className: "toasts", ariaLive: "polite" });

/**
 * @param {Child} text
 * @param {boolean} failed
 */
export function toast(text, failed = false) {
  const notice = h("div", { className: failed ? "toast bad" : "toast good", onclick: () => notice.remove() },
    icon(failed ? "alert" : "check"), h("span", "", text));
  toasts.append(notice);
  if (toasts.childElementCount > 3) toasts.firstElementChild?.remove();
  setTimeout(() => notice.remove(), failed ? 12_000 : 4000);
}

/** @param {unknown} error */
export function toastError(error) {
  if (!(error instanceof DOMException && error.name === "AbortError")) toast(explain(error), true);
}
