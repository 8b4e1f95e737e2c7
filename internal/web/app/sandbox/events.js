// Audit events in a few words each.
import { bytes } from "../format.js";
/** @import { AuditEvent } from "../types.js" */

/** @typedef {{ icon: import("../parts/icons.js").IconName, tone: string, verb: string, subject: string, aside: string }} Description */

/** @param {Record<string, string>} fields */
export function targetOf({ method, host = "", port, protocol, path = "" }) {
  const usual = !port || (protocol === "http" && port === "80") || (protocol === "https" && port === "443");
  return `${method ? `${method} ` : ""}${host}${usual ? "" : `:${port}`}${path}`;
}

/** @type {Record<string, [verb: string, tone?: string, icon?: Description["icon"]]>} */
const actions = {
  "command start": ["Ran"], "command execute": ["Ran code"],
  "file upload": ["Uploaded", "", "upload"], "file download": ["Downloaded", "", "download"],
  "network allow": ["Allowed", "good"], "network deny": ["Denied", "bad", "ban"], "network lookup": ["Looked up", "", "search"],
  "network revoke": ["Cut off", "bad", "ban"], "network fail": ["Failed", "warn", "alert"],
  "approval request": ["Asked", "warn"], "approval approve": ["Approved", "good"], "approval deny": ["Refused", "bad"],
  "approval expire": ["Unanswered", "bad"], "approval withdraw": ["Withdrawn"], "approval settle": ["Settled"],
  "secret use": ["Used secret", "info"],
  "lifecycle create": ["Created", "info"], "lifecycle pause": ["Paused", "info", "pause"], "lifecycle resume": ["Resumed", "info", "play"],
  "lifecycle end": ["Ended", "info"], "lifecycle timeout": ["New deadline", "info", "clock"], "lifecycle network": ["New rules", "info", "globe"],
  "lifecycle snapshot": ["Saved", "info", "camera"], "lifecycle fork": ["Forked", "info"], "lifecycle rollback": ["Rolled back", "info", "refresh"],
};

/** @type {Record<string, Description["icon"]>} */
const kindIcons = { command: "terminal", file: "file", network: "globe", approval: "shield", secret: "lock" };

/**
 * @param {AuditEvent} event
 * @returns {Description}
 */
export function describe({ kind, action, fields: f = {} }) {
  if (action === "dropped" || action === "trimmed") {
    return { icon: "alert", tone: "warn", verb: "Gap", subject: `${f.count} ${kind} ${f.action ?? ""} events were ${action}`, aside: "" };
  }
  const [verb, tone = "", icon = kindIcons[kind] ?? "box"] = actions[`${kind} ${action}`] ?? [action];
  const look = { icon, tone, verb };
  switch (kind) {
    case "command":
      return { ...look, subject: f.command ?? "", aside: f.terminal ? "on a terminal" : f.user ? `as ${f.user}` : "" };
    case "file":
      return { ...look, subject: f.path ?? "", aside: f.status ? `status ${f.status}` : f.bytes ? bytes(Number(f.bytes)) : "" };
    case "network":
    case "approval":
      return { ...look, subject: targetOf(f), aside: f.error ?? f.rule ?? f.reason ?? (f.always === "true" ? "always" : "") };
    case "secret":
      return { ...look, subject: f.secret ?? "", aside: f.host ? `sent to ${f.host}` : "" };
    default:
      return { ...look, subject: f.snapshot ?? f.parent ?? f.deadline ?? f.count ?? "", aside: f.reason ?? f.tier ?? "" };
  }
}
