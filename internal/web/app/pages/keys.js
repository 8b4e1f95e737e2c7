// The project's API keys.
import { call, getPage } from "../api.js";
import { h } from "../dom.js";
import { relative } from "../format.js";
import { button, copyButton } from "../parts/button.js";
import { confirmLoss, showDialog } from "../parts/dialog.js";
import { field, select, textInput } from "../parts/fields.js";
import { badge, heading } from "../parts/labels.js";
import { empty } from "../parts/states.js";
import { listing } from "../parts/table.js";
import { may, me } from "../session.js";
/** @import { Key } from "../types.js" */

function askToCreate() {
  const name = textInput({ placeholder: "Who or what will hold it" });
  const role = select([["read", "read: looks, and changes nothing"], ["use", "use: makes and uses sandboxes"], ["admin", "admin: also manages keys and approvals"]], "use");
  let key = "";
  const dialog = showDialog("New key", [field("Name", name), field("Role", role)], {
    label: "Create",
    async run() {
      ({ key } = await (await call("POST", "hutch/v1/keys", { body: { name: name.value.trim(), role: role.value } })).json());
    },
  });
  dialog.addEventListener("close", () => key && showDialog("Copy the key now", [
    h("p", "", "Only its hash is stored, so it cannot be shown again."),
    h("div", "revealed", h("code", "", key), copyButton(key, "the key")),
  ]));
}

/** @param {Key} key */
const askToRevoke = ({ keyID, name }) => confirmLoss(`Revoke ${name || keyID}?`,
  `It stops working at once, and its sandboxes stay.${keyID === me().keyID ? " You signed in with it, and will be signed out." : ""}`,
  "Revoke", () => call("DELETE", `hutch/v1/keys/${keyID}`));

/** @type {import("../parts/table.js").Column<Key>[]} */
const columns = [
  { title: "Name", look: "grow", cell: ({ name, keyID }) => [h("strong", "", name || "Unnamed"), keyID === me().keyID && h("small", "", " · yours")] },
  { title: "Role", cell: ({ role, operator }) => badge(operator ? "operator" : role, role === "admin" ? "warn" : role === "use" ? "info" : "") },
  { title: "Key", look: "wide dim mono", cell: ({ hint }) => `e2b_…${hint}` },
  { title: "Id", look: "wider dim mono", cell: ({ keyID }) => keyID },
  { title: "Created", look: "wide dim when", cell: ({ createdAt }) => relative(createdAt) },
  { title: "", look: "controls", cell: (key) => (me().operator || !key.operator) && button("Revoke", () => askToRevoke(key), { look: "quiet" }) },
];

/** @param {AbortSignal} signal */
export function keysPage(signal) {
  const top = heading("Keys", "Who can call this project's API, and in what role.",
    may("admin") && button("New key", askToCreate, { icon: "plus", look: "primary", key: "c" }));
  if (!may("admin")) return [top, h("div", "card", empty("key", "Keys are for admins", `You signed in with a \`${me().role}\` key, which cannot list them.`))];
  return [top, listing(signal, {
    columns,
    keyOf: ({ keyID }) => keyID,
    load: (turn) => getPage("hutch/v1/keys", turn),
    matters: ({ action }) => action.endsWith(" key"),
    whenEmpty: () => empty("key", "No keys", "Make one with `hutch key create`."),
  }).element];
}
