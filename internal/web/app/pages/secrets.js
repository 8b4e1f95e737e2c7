// Secrets' names. No route returns a value.
import { call, getPage } from "../api.js";
import { h } from "../dom.js";
import { relative } from "../format.js";
import { button, iconButton } from "../parts/button.js";
import { confirmLoss, showDialog } from "../parts/dialog.js";
import { field, secretInput, textInput } from "../parts/fields.js";
import { heading } from "../parts/labels.js";
import { empty } from "../parts/states.js";
import { listing, pageSize } from "../parts/table.js";
import { may } from "../session.js";
/** @import { Secret } from "../types.js" */

function askToAdd() {
  const [name, value] = [textInput({ required: true }), secretInput()];
  showDialog("New secret", [field("Name", name), field("Value", value, "It is stored encrypted, and cannot be shown again.")], {
    label: "Save",
    run: () => call("POST", "secrets", { body: { name: name.value.trim(), value: value.value.trim() } }),
  });
}

/** @param {Secret} secret */
function askToReplace({ name, secretID }) {
  const value = secretInput();
  showDialog(`Replace ${name}`, field("Value", value, "Running sandboxes use it from their next request."), {
    label: "Save",
    run: () => call("POST", `secrets/${secretID}`, { body: { value: value.value.trim() } }),
  });
}

/** @param {Secret} secret */
const askToDelete = ({ name, secretID }) =>
  confirmLoss(`Delete ${name}?`, "Requests that need it will be denied, in running sandboxes too.", "Delete", () => call("DELETE", `secrets/${secretID}`));

/** @type {import("../parts/table.js").Column<Secret>[]} */
const columns = [
  { title: "Name", look: "grow", cell: ({ name }) => h("strong", "mono", name) },
  { title: "Version", look: "wide dim", cell: ({ currentVersion }) => currentVersion },
  { title: "Updated", look: "wide dim when", cell: ({ updatedAt }) => relative(updatedAt) },
  {
    title: "",
    look: "controls",
    cell: (each) => may("use") && [button("Replace", () => askToReplace(each), { look: "quiet" }), iconButton("trash", `Delete ${each.name}`, () => askToDelete(each))],
  },
];

/** @param {AbortSignal} signal */
export const secretsPage = (signal) => [
  heading("Secrets", "The gateway puts these into requests. Their values never enter a sandbox, or this page.",
    may("use") && button("New secret", askToAdd, { icon: "plus", look: "primary", key: "c" })),
  listing(signal, {
    columns,
    keyOf: ({ secretID }) => secretID,
    load: (turn, nextToken) => getPage("secrets", turn, { limit: pageSize, nextToken }),
    everyMs: 5000,
    whenEmpty: () => empty("lock", "No secrets yet", "Store one here or with `hutch secret set`, and a sandbox can use it without seeing it."),
  }).element,
];
