// Keeps pages current by following the audit log, which touches no sandbox.
import { call } from "./api.js";
/** @import { AuditEvent } from "./types.js" */

/**
 * Resolves after a time, or at once when signal ends.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export const delay = (ms, signal) => new Promise((resolve) => {
  const finish = () => {
    clearTimeout(timer);
    signal.removeEventListener("abort", finish);
    resolve();
  };
  const timer = setTimeout(finish, signal.aborted ? 0 : ms);
  signal.addEventListener("abort", finish);
});

/**
 * @param {Response} reply
 * @returns {AsyncGenerator<AuditEvent[]>}
 */
async function* batches(reply) {
  const reader = reply.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; (chunk = (await reader?.read())?.value) !== undefined;) {
    const lines = (rest + chunk).split("\n");
    rest = lines.pop() ?? "";
    if (lines.length > 0) yield lines.map((line) => JSON.parse(line));
  }
}

/**
 * Follows the log until signal ends. A browser allows six connections to a
 * server, so a hidden page lets go of its own.
 * @param {() => import("./api.js").Query} query Is asked at each connection.
 * @param {AbortSignal} signal
 * @param {(events: AuditEvent[]) => void} onEvents
 * @param {(error?: unknown) => void} onConnection
 */
export async function follow(query, signal, onEvents, onConnection) {
  while (!signal.aborted) {
    const turn = new AbortController();
    const during = AbortSignal.any([signal, turn.signal]);
    document.addEventListener("visibilitychange", () => turn.abort(), { signal: during });
    try {
      if (!document.hidden) {
        const reply = await call("GET", "hutch/v1/audit", { query: { ...query(), follow: "true" }, signal: during });
        onConnection();
        for await (const events of batches(reply)) onEvents(events);
      }
    } catch (error) {
      if (!during.aborted) onConnection(error);
    }
    await delay(document.hidden ? 60_000 : 1500, during);
    turn.abort();
  }
}

/** @type {Set<(events?: AuditEvent[]) => void>} */
const watchers = new Set();

/**
 * Has pages reload what events concern, or with none, everything.
 * @param {AuditEvent[]} [events]
 */
export function changed(events) {
  for (const watcher of watchers) watcher(events);
}

/**
 * Follows the project's changes for the pages.
 * @param {AbortSignal} signal
 * @param {(connected: boolean) => void} onState
 */
export function watchProject(signal, onState) {
  void follow(() => ({ kind: "lifecycle,approval,admin", tail: 0 }), signal, changed, (error) => {
    onState(!error);
    if (!error) changed();
  });
}

/** The least time between two loads, however many events come. */
const restMs = 700;

/**
 * Runs load now, after each event that matters, and every so often, one at a time.
 * @param {AbortSignal} signal
 * @param {{ matters?: (event: AuditEvent) => boolean, everyMs?: number, whileHidden?: boolean }} when
 * @param {() => Promise<void>} load
 * @param {(error?: unknown) => void} onOutcome
 */
export async function keepFresh(signal, { matters, everyMs = 30_000, whileHidden }, load, onOutcome) {
  let stale = new AbortController();
  /** @param {AuditEvent[]} [events] */
  const watcher = (events) => {
    if (!events || (matters && events.some(matters))) stale.abort();
  };
  watchers.add(watcher);
  for (let first = true; !signal.aborted; first = false) {
    stale = new AbortController();
    let error;
    if (first || whileHidden || !document.hidden) {
      error = await load().catch((/** @type {unknown} */ cause) => cause);
      if (!signal.aborted) onOutcome(error);
    }
    await delay(restMs, signal);
    await delay((error ? Math.min(everyMs, 5000) : everyMs) - restMs, AbortSignal.any([signal, stale.signal]));
  }
  watchers.delete(watcher);
}

/**
 * Returns a function that gives a new signal, and ends the one that it gave before.
 * @param {AbortSignal} [within]
 */
export function turns(within) {
  let turn = new AbortController();
  return () => {
    turn.abort();
    turn = new AbortController();
    return within ? AbortSignal.any([within, turn.signal]) : turn.signal;
  };
}
