// What sandboxes can be made from.
import { getPage } from "../api.js";
import { h } from "../dom.js";
import { bytes, relative } from "../format.js";
import { button } from "../parts/button.js";
import { badge, heading } from "../parts/labels.js";
import { empty, prose } from "../parts/states.js";
import { listing } from "../parts/table.js";
import { askToCreate } from "../sandbox/actions.js";
import { may } from "../session.js";
/** @import { Template } from "../types.js" */

/** @type {Record<string, Parameters<typeof badge>>} */
const statuses = { ready: ["Ready", "good"], outdated: ["Outdated", "warn"], building: ["Building", "info"], failed: ["Failed", "bad"], "not built": ["Not built"] };

/** @param {Template} template */
const note = ({ name, status, reason }) => reason || (status === "not built" && prose(`Prepare it with \`hutch template pull ${name}\``));

/** @type {import("../parts/table.js").Column<Template>[]} */
const columns = [
  { title: "Template", look: "name", cell: ({ name }) => h("strong", "", name) },
  { title: "Status", cell: ({ status }) => badge(...(statuses[status] ?? [status])) },
  { title: "Note", look: "wide grow dim wrap", cell: note },
  { title: "Size", look: "wide dim", cell: ({ sizeBytes }) => (sizeBytes ? bytes(sizeBytes) : "–") },
  { title: "Built", look: "wide dim when", cell: ({ builtAt }) => relative(builtAt) },
  {
    title: "",
    look: "controls",
    cell: ({ name, status }) => may("use") && ["ready", "outdated"].includes(status) && button("Start", () => askToCreate(name), { icon: "play", look: "quiet" }),
  },
];

/** @param {AbortSignal} signal */
export const templatesPage = (signal) => [
  heading("Templates", "What sandboxes are made from. Add your own with `hutch template build`."),
  listing(signal, {
    columns,
    keyOf: ({ name }) => name,
    load: (turn) => getPage("hutch/v1/templates", turn),
    everyMs: 5000,
    whenEmpty: () => empty("layers", "No templates", "Build one from a Dockerfile with `hutch template build`."),
  }).element,
];
