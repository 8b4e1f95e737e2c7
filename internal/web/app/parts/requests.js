// Cards for the requests that wait for a person.
import { call } from "../api.js";
import { fill, h, keyed } from "../dom.js";
import { plural, relative } from "../format.js";
import { changed } from "../live.js";
import { may } from "../session.js";
import { button } from "./button.js";
import { icon } from "./icons.js";
import { sandboxLink } from "./labels.js";
import { toast } from "./toast.js";
/** @import { Approval } from "../types.js" */

// A guest decides when cards come and go, and could slip one under a click that
// was meant for another. So a card that has just appeared or moved takes none.
const settleMs = 800;

/** @param {Approval} request */
function answers({ approvalID, host, entry }) {
  /**
   * @param {string} label
   * @param {"allow" | "deny"} decision
   * @param {"once" | "sandbox"} scope
   * @param {"primary" | "danger" | "quiet"} [look]
   */
  const answer = (label, decision, scope, look) => {
    const element = button(label, async () => {
      await call("POST", `hutch/v1/approvals/${approvalID}`, { body: { decision, scope } }).finally(changed);
      toast(`${decision === "allow" ? "Allowed" : "Denied"} ${scope === "once" ? `one request to ${host}` : `${entry} for the sandbox's life`}`);
    }, { look });
    if (scope === "sandbox") element.title = `${entry}, for the rest of this sandbox's life`;
    return element;
  };
  return [
    answer("Always deny", "deny", "sandbox", "quiet"), answer("Deny", "deny", "once", "danger"),
    answer("Always allow", "allow", "sandbox"), answer("Allow", "allow", "once", "primary"),
  ];
}

/** @param {Approval} request */
const card = (request) => h("li", "request",
  h("span", "picture", icon("globe")),
  h("div", "what",
    h("div", "target mono", h("span", "method", request.method || request.protocol.toUpperCase()), " ", h("strong", "", `${request.host}:${request.port}`)),
    request.path && h("div", "path mono", request.path),
    h("small", "", sandboxLink(request.sandboxID), ` · ${request.protocol} · expires `, relative(request.expiresAt))),
  h("div", "actions", may("admin") ? answers(request) : h("small", "", "An admin key can decide this.")));

/** @param {number} most How many to show at once. */
export function requestCards(most) {
  const list = h("ul", { className: "requests", ariaLabel: "Waiting requests" });
  const rest = h("p", "note");
  const showCards = keyed(list, (request) => request.approvalID, card);
  /** @type {WeakMap<Element, { top: number, timer: number }>} */
  const places = new WeakMap();

  function holdMoved() {
    for (const element of list.children) {
      const [top, was] = [Math.round(element.getBoundingClientRect().top + scrollY), places.get(element)];
      if (was?.top === top) continue;
      /** @param {string | null} held */
      const hold = (held) => element.querySelectorAll("button").forEach((each) => (each.ariaDisabled = held));
      hold("true");
      clearTimeout(was?.timer);
      places.set(element, { top, timer: setTimeout(hold, settleMs, null) });
    }
  }

  const element = h("div", { hidden: true }, list, rest);
  return {
    element,
    /** @param {Approval[]} waiting */
    show(waiting) {
      element.hidden = waiting.length === 0;
      showCards(waiting.slice(0, most));
      fill(rest, waiting.length > most && `${plural(waiting.length - most, "more request")} behind these.`);
      queueMicrotask(holdMoved);
    },
  };
}
