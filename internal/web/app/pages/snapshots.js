// Saved sandboxes.
import { call, getPage } from "../api.js";
import { h } from "../dom.js";
import { bytes, relative } from "../format.js";
import { button, iconButton } from "../parts/button.js";
import { confirmLoss } from "../parts/dialog.js";
import { heading, sandboxLink } from "../parts/labels.js";
import { empty } from "../parts/states.js";
import { listing, pageSize } from "../parts/table.js";
import { askToCreate } from "../sandbox/actions.js";
import { may } from "../session.js";
/** @import { Snapshot } from "../types.js" */

/** @param {Snapshot} snapshot */
const nameOf = ({ names, snapshotID }) => (names[0] ?? snapshotID).replace(/^[^/]*\//, "");

/** @param {Snapshot} snapshot */
const askToDelete = (snapshot) => confirmLoss(`Delete ${nameOf(snapshot)}?`, "No more sandboxes can be made from it, or rolled back to it.", "Delete",
  () => call("DELETE", `templates/${encodeURIComponent(snapshot.snapshotID)}`));

/** @type {import("../parts/table.js").Column<Snapshot>[]} */
const columns = [
  { title: "Snapshot", look: "grow", cell: (each) => h("strong", "", nameOf(each)) },
  { title: "Of", look: "wider", cell: ({ sandboxID }) => sandboxLink(sandboxID) },
  { title: "Holds", look: "wide dim", cell: ({ memory }) => (memory ? "Files and memory" : "Files") },
  { title: "Size", look: "dim", cell: ({ sizeBytes }) => bytes(sizeBytes) },
  { title: "Taken", look: "wide dim when", cell: ({ createdAt }) => relative(createdAt) },
  {
    title: "",
    look: "controls",
    cell: (each) => may("use") && [
      button("Start", () => askToCreate(each.snapshotID), { icon: "play", look: "quiet" }),
      iconButton("trash", `Delete ${nameOf(each)}`, () => askToDelete(each)),
    ],
  },
];

/** @param {AbortSignal} signal */
export const snapshotsPage = (signal) => [
  heading("Snapshots", "Saved sandboxes, from which new ones start where they left off."),
  listing(signal, {
    columns,
    keyOf: ({ snapshotID }) => snapshotID,
    load: (turn, nextToken) => getPage("snapshots", turn, { limit: pageSize, nextToken }),
    matters: ({ action }) => action.endsWith("snapshot"),
    whenEmpty: () => empty("camera", "No snapshots yet", "Take one on a running sandbox's page, or with `hutch snapshot create`."),
  }).element,
];
