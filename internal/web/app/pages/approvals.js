// The requests that wait for a person, and how the last ones were settled.
import { call } from "../api.js";
import { h } from "../dom.js";
import { relative } from "../format.js";
import { badge, heading, sandboxLink } from "../parts/labels.js";
import { requestCards } from "../parts/requests.js";
import { empty, problemBanner } from "../parts/states.js";
import { listing } from "../parts/table.js";
import { targetOf } from "../sandbox/events.js";
import { onWaiting } from "../waiting.js";
/** @import { AuditEvent } from "../types.js" */

/** @type {Record<string, Parameters<typeof badge>>} */
const outcomes = { approve: ["Allowed", "good"], deny: ["Denied", "bad"], expire: ["Expired"], withdraw: ["Withdrawn"], settle: ["Settled by a rule"] };

/** @type {import("../parts/table.js").Column<AuditEvent>[]} */
const columns = [
  { title: "Outcome", cell: ({ action, fields }) => [badge(...outcomes[action]), fields?.always === "true" && h("small", "", " always")] },
  { title: "Request", look: "grow mono", cell: ({ fields = {} }) => targetOf(fields) },
  { title: "Sandbox", look: "wide", cell: ({ sandbox = "" }) => sandboxLink(sandbox) },
  { title: "When", look: "wide dim when", cell: ({ time }) => relative(time) },
];

/** @param {AbortSignal} signal */
async function loadSettled(signal) {
  const reply = await call("GET", "hutch/v1/audit", { signal, query: { kind: "approval", action: Object.keys(outcomes).join(), tail: 20 } });
  /** @type {AuditEvent[]} */
  const events = (await reply.text()).split("\n").filter(Boolean).map((line) => JSON.parse(line));
  return { items: events.filter((event) => event.action in outcomes).reverse(), next: "" };
}

/** @param {AbortSignal} signal */
export function approvalsPage(signal) {
  const cards = requestCards(50);
  const problem = problemBanner();
  const none = h("div", "card", empty("shield", "Nothing is waiting",
    "A sandbox made with `--egress ask` holds each request that its rules do not list, until you decide here."));
  onWaiting(signal, (waiting, error) => {
    none.hidden = waiting?.length !== 0;
    problem.show(error);
    cards.show(waiting ?? []);
  });
  const settled = listing(signal, {
    columns,
    keyOf: (event) => String(event.seq),
    load: loadSettled,
    matters: (event) => event.kind === "approval",
    whenEmpty: () => h("p", "note padded", "No request has been settled yet."),
  });
  return [
    heading("Approvals", "Requests that are held at the gateway, oldest first. “Always” lasts for that sandbox's life."),
    problem.element, cards.element, none, h("h2", "section", "Recently settled"), settled.element,
  ];
}
