// The pages that need no session.
import { fill, h } from "../dom.js";
import { field, secretInput } from "../parts/fields.js";
import { brand } from "../parts/icons.js";
import { empty, explain, problemBanner } from "../parts/states.js";
import { signInWithKey } from "../session.js";

/**
 * @param {() => void} onSignedIn
 * @param {unknown} reason
 */
export function signInPage(onSignedIn, reason) {
  const problem = problemBanner();
  const key = secretInput("e2b_…");
  const form = h("form", "card",
    h("h1", "", "Sign in"),
    problem.element,
    h("p", "", "Run this on the server's machine, and open the link that it prints:"),
    h("pre", "command", "hutch dashboard"),
    h("p", "or", "or"),
    field("API key", key, "It is traded for a 12-hour session, and not stored."),
    h("button", "button primary", "Sign in"));
  form.onsubmit = (event) => {
    event.preventDefault();
    signInWithKey(key.value).then(() => onSignedIn(), problem.show);
  };
  problem.show(reason);
  document.title = "Sign in · hutch";
  fill(document.body, h("main", "gate", brand(), form));
  key.focus();
}

/** @param {unknown} error */
export const unreachablePage = (error) =>
  h("main", "gate", brand(), h("div", "card", empty("alert", "Waiting for the server", explain(error))));
