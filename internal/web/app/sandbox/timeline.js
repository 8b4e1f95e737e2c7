// A sandbox's audit events, newest first, as they happen.
import { fill, h, keyed } from "../dom.js";
import { clock } from "../format.js";
import { follow, turns } from "../live.js";
import { segments } from "../parts/button.js";
import { searchBox } from "../parts/fields.js";
import { icon } from "../parts/icons.js";
import { empty, loading, problemBanner, prose } from "../parts/states.js";
import { describe } from "./events.js";
/** @import { AuditEvent } from "../types.js" */

/** The page keeps so many events, and draws so many of those that match. */
const [mostKept, mostShown] = [2000, 300];

/** @type {Record<string, { label: string, kind?: string, action?: string }>} */
const views = {
  all: { label: "All" },
  commands: { label: "Commands", kind: "command" },
  network: { label: "Network", kind: "network,approval,secret" },
  denied: { label: "Denied", kind: "network", action: "deny,revoke" },
  files: { label: "Files", kind: "file" },
  lifecycle: { label: "Lifecycle", kind: "lifecycle" },
};

/** @param {AuditEvent} event */
function row(event) {
  const { icon: picture, tone, verb, subject, aside } = describe(event);
  const time = new Date(event.time);
  const today = time.toDateString() === new Date().toDateString();
  const details = h("details", "", h("summary", "",
    h("time", { dateTime: event.time }, !today && `${time.toLocaleDateString([], { month: "short", day: "numeric" })} `, clock(time)),
    h("span", `picture ${tone}`, icon(picture)),
    h("span", "verb", verb),
    h("span", "subject mono", subject.slice(0, 300)),
    h("small", "", aside)));
  details.addEventListener("toggle", () => {
    const fields = { event: `${event.kind} ${event.action}`, time: event.time, ...event.fields, key: event.key };
    details.append(h("dl", "", Object.entries(fields).map(([name, value]) => value && [h("dt", "", name), h("dd", "mono", value)])));
  }, { once: true });
  return h("li", "", details);
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
export function timelineTab(signal, id) {
  const [list, standIn] = [h("ol", { className: "timeline", ariaLabel: "Events" }), h("div", "", loading())];
  /** @type {(seqs: number[]) => void} */
  const showRows = keyed(list, String, (seq) => row(/** @type {AuditEvent} */ (events.findLast((event) => event.seq === seq))));
  const problem = problemBanner();
  const nextView = turns(signal);
  /** @type {AuditEvent[]} */
  let events = [];
  let [wanted, timer] = ["", 0];

  function draw() {
    timer = 0;
    const matching = events.filter(({ action, fields = {} }) =>
      !wanted || [action, ...Object.values(fields)].some((text) => text.toLowerCase().includes(wanted)));
    showRows(matching.slice(-mostShown).map((event) => event.seq).reverse());
    const cut = matching.length > mostShown || events.length === mostKept;
    fill(standIn,
      matching.length === 0 && empty("pulse", wanted ? "No event matches" : "Nothing yet", "Commands, transfers and network decisions appear here as they happen."),
      cut && h("p", "note padded", prose(`Older events are left out. \`hutch audit ${id}\` prints them all.`)));
  }
  const drawSoon = () => (timer ||= setTimeout(draw, 200));

  /** @param {string} name */
  function open(name) {
    const { kind, action } = views[name];
    events = [];
    void follow(() => ({ sandboxID: id, kind, action, after: events.at(-1)?.seq, tail: mostKept }), nextView(), (fresh) => {
      events = [...events, ...fresh].slice(-mostKept);
      drawSoon();
    }, (error) => {
      problem.show(error);
      if (!error) drawSoon();
    });
  }

  open("all");
  const labels = Object.fromEntries(Object.entries(views).map(([name, { label }]) => [name, label]));
  return [
    h("div", "toolbar", segments("Kind of event", labels, "all", open), searchBox("Filter events", "", (text) => {
      wanted = text.toLowerCase();
      draw();
    })),
    problem.element,
    h("div", "card", list, standIn),
  ];
}
