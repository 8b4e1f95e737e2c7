// The list of sandboxes. The server filters and pages it.
import { get, getPage } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, relative, sizeOf, templateOf } from "../format.js";
import { keepFresh } from "../live.js";
import { button, iconButton, segments } from "../parts/button.js";
import { searchBox } from "../parts/fields.js";
import { heading, sandboxLink, stateBadge, tags } from "../parts/labels.js";
import { empty } from "../parts/states.js";
import { listing, pageSize } from "../parts/table.js";
import { askToCreate, askToKill, pause, resume } from "../sandbox/actions.js";
import { may, me } from "../session.js";
import { onWaiting } from "../waiting.js";
/** @import { AuditEvent, QuotaStatus, Sandbox } from "../types.js" */

const states = { "": "Active", running: "Running", paused: "Paused", ended: "Ended" };

/** @param {AuditEvent} event */
const matters = (event) => event.kind === "lifecycle";

/** @param {Sandbox} sandbox */
function rowActions({ sandboxID: id, state }) {
  return may("use") && state !== "ended" && [
    state === "running" ? iconButton("pause", `Pause ${id}`, () => pause(id)) : iconButton("play", `Resume ${id}`, () => resume(id)),
    iconButton("trash", `Kill ${id}`, () => askToKill(id)),
  ];
}

/** @type {import("../parts/table.js").Column<Sandbox>[]} */
const columns = [
  { title: "Sandbox", look: "lead", cell: (each) => sandboxLink(each.sandboxID) },
  { title: "State", cell: stateBadge },
  { title: "Template", look: "wide clip", cell: templateOf },
  { title: "Metadata", look: "wider grow", cell: (each) => tags(each.metadata ?? {}, 4) },
  { title: "Size", look: "widest dim", cell: sizeOf },
  { title: "Started", look: "wide dim when", cell: (each) => relative(each.startedAt) },
  { title: "Ends", look: "wide dim when", cell: (each) => (each.state === "paused" && !each.drained ? "–" : relative(each.endAt)) },
  { title: "", look: "controls", cell: rowActions },
];

/** @param {AbortSignal} signal */
function totals(signal) {
  const [running, cpus, memory, waiting] = [0, 1, 2, 3].map(() => h("strong", "", "–"));
  /**
   * @param {HTMLElement} element
   * @param {number} used
   * @param {number | undefined} quota
   */
  const show = (element, used, quota, format = (/** @type {number} */ n) => n.toLocaleString()) =>
    fill(element, format(used), quota ? h("small", "", ` of ${format(quota)}`) : "");
  void keepFresh(signal, { matters }, async () => {
    /** @type {QuotaStatus} */
    const { quota, used } = await get(`hutch/v1/projects/${me().project}/quota`, signal);
    show(running, used.sandboxes, quota.sandboxes);
    show(cpus, used.cpus, quota.cpus);
    show(memory, used.memoryBytes, quota.memoryBytes, bytes);
  }, (error) => error && [running, cpus, memory].forEach((element) => fill(element, "–")));
  const approvals = h("a", { href: "#/approvals" }, h("span", "", "Waiting for approval"), waiting);
  onWaiting(signal, (requests) => {
    fill(waiting, requests?.length ?? "–");
    approvals.classList.toggle("urgent", Boolean(requests?.length));
  });
  return h("div", "card totals",
    h("div", "", h("span", "", "Running"), running),
    h("div", "", h("span", "", "CPUs allotted"), cpus),
    h("div", "", h("span", "", "Memory allotted"), memory),
    approvals);
}

/**
 * Reads KEY=VALUE as a match on metadata, and anything else as text to look for.
 * @param {string} text
 */
function searchQuery(text) {
  const pair = text.match(/^([^=]+)=(.+)$/)?.slice(1);
  return pair ? { metadata: pair.map((part) => encodeURIComponent(encodeURIComponent(part))).join("=") } : { search: text };
}

/** @param {AbortSignal} signal */
export function sandboxesPage(signal) {
  const filter = new URLSearchParams(location.hash.split("?")[1]);
  const chosen = (/** @type {string} */ name) => filter.get(name) ?? "";
  const list = listing(signal, {
    columns,
    matters,
    keyOf: (each) => each.sandboxID,
    load: (turn, nextToken) => getPage("hutch/v1/sandboxes", turn, { state: chosen("state"), limit: pageSize, nextToken, ...searchQuery(chosen("q")) }),
    whenEmpty: () => (chosen("q") ? empty("search", "No sandbox matches", "Search by part of an id, a template or metadata, or by `key=value`.")
      : chosen("state") ? empty("box", `No ${chosen("state")} sandboxes`, "They appear here as it happens.")
      : empty("box", "No sandboxes yet", "They appear here as they start. Make one with `hutch create`, or point an E2B SDK at this server:",
        h("pre", "command", 'eval "$(hutch env)"'))),
  });
  /** @param {string} name */
  const narrowBy = (name) => (/** @type {string} */ value) => {
    if (value) filter.set(name, value);
    else filter.delete(name);
    history.replaceState(null, "", `#/sandboxes${filter.size ? `?${filter}` : ""}`);
    list.restart();
  };
  return [
    heading("Sandboxes", "Every computer in this project, newest first.",
      may("use") && button("New sandbox", () => askToCreate(), { icon: "plus", look: "primary", key: "c" })),
    totals(signal),
    h("div", "toolbar", segments("State", states, chosen("state"), narrowBy("state")), searchBox("Search sandboxes", chosen("q"), narrowBy("q"))),
    list.element,
  ];
}
