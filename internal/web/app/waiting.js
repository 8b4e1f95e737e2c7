// The requests that wait for a person, loaded once for all that show them.
import { get } from "./api.js";
import { keepFresh } from "./live.js";
/** @import { Approval } from "./types.js" */

/** @type {Approval[] | undefined} */
let waiting;
/** @type {unknown} */
let failure;
const updates = new EventTarget();

/** @param {AbortSignal} signal */
export function watchWaiting(signal) {
  waiting = failure = undefined;
  void keepFresh(signal, { matters: (event) => event.kind === "approval", everyMs: 10_000, whileHidden: true }, async () => {
    waiting = await get("hutch/v1/approvals", signal);
  }, (error) => {
    failure = error;
    updates.dispatchEvent(new Event("change"));
  });
}

/**
 * Calls show with the list, now and at each change. It is undefined until loaded.
 * @param {AbortSignal} signal
 * @param {(waiting: Approval[] | undefined, error: unknown) => void} show
 */
export function onWaiting(signal, show) {
  show(waiting, failure);
  updates.addEventListener("change", () => show(waiting, failure), { signal });
}
