// What a person can do to a sandbox.
import { call, get, hasStatus } from "../api.js";
import { h } from "../dom.js";
import { changed } from "../live.js";
import { confirmLoss, showDialog } from "../parts/dialog.js";
import { field, select, textInput } from "../parts/fields.js";
import { toast } from "../parts/toast.js";
/** @import { Template } from "../types.js" */

const hour = 3600;
const durations = () => select([["300", "5 minutes"], ["900", "15 minutes"], ["3600", "1 hour"], ["14400", "4 hours"], ["86400", "24 hours"]], String(hour));

/** @param {string} id */
export const pause = (id) => call("POST", `sandboxes/${id}/pause`).finally(changed);

/**
 * Gives it an hour, or the default on a server that allows less.
 * @param {string} id
 */
export function resume(id) {
  const connect = (/** @type {object} */ body) => call("POST", `v2/sandboxes/${id}/connect`, { body });
  return connect({ timeout: hour }).catch((error) => (hasStatus(error, 400) ? connect({}) : Promise.reject(error))).finally(changed);
}

/** @param {string} id */
export const askToKill = (id) => confirmLoss("Kill this sandbox?",
  `\`${id}\` will end, and its files will be deleted. Its snapshots, volumes and timeline stay.`, "Kill", async () => {
    await call("DELETE", `sandboxes/${id}`);
    toast(`Killed ${id}`);
  });

/** @param {string} id */
export function askForTimeout(id) {
  const timeout = durations();
  showDialog("Set the timeout", field("Time from now", timeout, "This replaces its deadline, even with an earlier one."), {
    label: "Set",
    run: () => call("POST", `sandboxes/${id}/timeout`, { body: { timeout: Number(timeout.value) } }),
  });
}

/** @param {string} id */
export function askToSnapshot(id) {
  const name = textInput({ placeholder: "Optional" });
  showDialog("Take a snapshot", field("Name", name, "Its files and memory are saved. It goes on running, but its open connections are cut."), {
    label: "Save",
    async run() {
      await call("POST", `sandboxes/${id}/snapshots`, { body: { name: name.value.trim() || undefined } });
      toast(["Saved to ", h("a", { href: "#/snapshots" }, "Snapshots")]);
    },
  });
}

/** @param {string} from A template or a snapshot. */
export function askToCreate(from = "base") {
  const known = h("datalist", { id: "templates" });
  const template = textInput({ value: from, required: true });
  template.setAttribute("list", known.id);
  get("hutch/v1/templates").then(
    (/** @type {Template[]} */ all) => known.append(...all.map(({ name }) => h("option", { value: name }))),
    () => known.remove(),
  );
  const timeout = durations();
  const egress = select([["", "The default"], ["ask", "Ask before each request"], ["closed", "Closed"], ["open", "Open to the internet"]]);
  showDialog("New sandbox", [field("Template", template, "A template, a snapshot or `docker://IMAGE`."), known, field("Lasts", timeout), field("Network", egress)], {
    label: "Create",
    async run() {
      const metadata = egress.value ? { "hutch.egress": egress.value } : undefined;
      const reply = await call("POST", "v2/sandboxes", { body: { templateID: template.value.trim(), timeout: Number(timeout.value), metadata } });
      location.hash = `#/sandboxes/${(await reply.json()).sandboxID}`;
    },
  });
}
