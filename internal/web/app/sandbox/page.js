// One sandbox: its heading, its waiting requests and its tabs.
import { get, hasStatus } from "../api.js";
import { fill, h, keyed } from "../dom.js";
import { relative, sizeOf, templateOf } from "../format.js";
import { keepFresh, turns } from "../live.js";
import { button, copyButton } from "../parts/button.js";
import { icon } from "../parts/icons.js";
import { stateBadge, tags } from "../parts/labels.js";
import { requestCards } from "../parts/requests.js";
import { empty, loading, problemBanner } from "../parts/states.js";
import { may } from "../session.js";
import { onWaiting } from "../waiting.js";
import { askForTimeout, askToKill, askToSnapshot, pause, resume } from "./actions.js";
import { filesTab } from "./files.js";
import { overviewTab } from "./overview.js";
import { terminalTab } from "./terminal.js";
import { timelineTab } from "./timeline.js";
/** @import { Inspection, Sandbox } from "../types.js" */

const tabs = /** @type {const} */ ([
  { path: "", title: "Overview", icon: "gauge" },
  { path: "terminal", title: "Terminal", icon: "terminal" },
  { path: "files", title: "Files", icon: "folder" },
  { path: "timeline", title: "Timeline", icon: "pulse" },
]);

/** @param {Sandbox} sandbox */
function actions({ sandboxID: id, state }) {
  if (!may("use") || state === "ended") return [];
  const kill = button("Kill", () => askToKill(id), { icon: "trash", look: "danger" });
  if (state === "paused") return [button("Resume", () => resume(id), { icon: "play", look: "primary" }), kill];
  return [
    button("Pause", () => pause(id), { icon: "pause" }),
    button("Snapshot", () => askToSnapshot(id), { icon: "camera" }),
    button("Timeout", () => askForTimeout(id), { icon: "clock" }),
    kill,
  ];
}

/** @param {Sandbox} sandbox */
function deadlineLabel({ state, drained, lifecycle }) {
  if (state === "ended") return "Ended";
  if (state === "paused" && !drained) return "Paused";
  return lifecycle?.onTimeout === "pause" ? "Pauses" : "Ends";
}

/** @param {Sandbox} sandbox */
function summary(sandbox) {
  const facts = {
    Template: templateOf(sandbox), Isolation: sandbox.isolation, Size: sizeOf(sandbox),
    Started: relative(sandbox.startedAt), [deadlineLabel(sandbox)]: relative(sandbox.endAt),
  };
  return h("header", "summary",
    h("div", "heading",
      h("div", "title", h("h1", "mono", sandbox.sandboxID), copyButton(sandbox.sandboxID, "the id"), stateBadge(sandbox)),
      h("div", "actions", actions(sandbox))),
    h("div", "facts", Object.entries(facts).map(([name, value]) => h("span", "", h("span", "", name), " ", value)), tags(sandbox.metadata ?? {}, 24)));
}

/**
 * Says why the terminal and the files cannot be used, if they cannot.
 * @param {Sandbox} sandbox
 */
function obstacle({ sandboxID, state }) {
  if (state === "ended") return empty("box", "This sandbox has ended", "Its files and processes are gone. Its contract and timeline are still here.");
  if (!may("use")) return empty("lock", "Your key can only look", "The terminal and files need a key with the role `use`.");
  return state === "paused" && empty("pause", "This sandbox is paused", "Looking at it does not wake it.",
    button("Resume it", () => resume(sandboxID), { icon: "play", look: "primary" }));
}

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
export function sandboxPage(signal, id) {
  const [top, body] = [h("div"), h("div", "stack", loading())];
  const problem = problemBanner();
  const showSummary = keyed(top, () => id, summary);
  const links = tabs.map((tab, i) =>
    h("a", { href: `#/sandboxes/${id}${tab.path && `/${tab.path}`}`, ariaKeyShortcuts: String(i + 1) }, icon(tab.icon), tab.title));
  const nav = h("nav", { className: "tabs", ariaLabel: "Sandbox", hidden: true }, links);
  const nextTab = turns(signal);
  /** @type {Inspection | undefined} */
  let inspection;
  /** @type {ReturnType<typeof overviewTab> | undefined} */
  let overview;
  let [shownTab, shownState] = [-1, ""];

  function showTab() {
    if (!inspection) return;
    const { sandbox } = inspection;
    const index = Math.max(tabs.findIndex((each) => each.path === location.hash.split("/")[3]), 0);
    const { path } = tabs[index];
    const opened = index !== shownTab;
    if (opened || (sandbox.state !== shownState && path !== "timeline")) {
      const tab = nextTab();
      const blocked = (path === "terminal" || path === "files") && obstacle(sandbox);
      links.forEach((link, i) => (link.ariaCurrent = i === index ? "page" : null));
      overview = path === "" ? overviewTab(tab, sandbox) : undefined;
      fill(body, blocked ? h("div", "card", blocked)
        : path === "terminal" ? terminalTab(tab, id, opened)
        : path === "files" ? filesTab(tab, id)
        : path === "timeline" ? timelineTab(tab, id)
        : overview?.element);
    }
    [shownTab, shownState] = [index, sandbox.state];
    overview?.showContract(inspection.contract);
  }

  void keepFresh(signal, { matters: (event) => event.sandbox === id, everyMs: 10_000 }, async () => {
    inspection = /** @type {Inspection} */ (await get(`hutch/v1/sandboxes/${id}`, signal));
    nav.hidden = false;
    showSummary([inspection.sandbox]);
    showTab();
  }, (error) => {
    const missing = hasStatus(error, 404) && !inspection;
    problem.show(missing ? undefined : error);
    if (missing) fill(body, h("div", "card", empty("search", "There is no such sandbox", `\`${id}\` is not in this project, or ended too long ago.`)));
  });
  addEventListener("hashchange", showTab, { signal });

  const requests = requestCards(3);
  onWaiting(signal, (waiting = []) => requests.show(waiting.filter((request) => request.sandboxID === id)));
  return [h("a", { className: "back", href: "#/sandboxes" }, "← Sandboxes"), top, problem.element, requests.element, nav, body];
}
