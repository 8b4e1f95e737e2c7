// Calls the control API. The session's token travels in a header and never in a
// cookie, which a browser would also send to other ports and accept from previews.

const storedAs = "hutch.session";

export const token = {
  get: () => localStorage.getItem(storedAs),
  /** @param {string} text */
  set: (text) => localStorage.setItem(storedAs, text),
  clear: () => localStorage.removeItem(storedAs),
};

/** Fires "ended" when the server no longer takes the token. */
export const sessionEvents = new EventTarget();

/** A reply other than a success. Its message may hold a guest's text. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {unknown} body
   */
  constructor(status, body) {
    const message = body instanceof Object && "message" in body && body.message;
    super(typeof message === "string" && message ? message.slice(0, 1000) : `The server answered with status ${status}`);
    this.status = status;
  }
}

/**
 * @param {unknown} error
 * @param {number} status
 */
export const hasStatus = (error, status) => error instanceof Refusal && error.status === status;

/** @typedef {Record<string, string | number | undefined>} Query */

/**
 * Sends a request to the server that served this page.
 * @param {string} path Without its first slash.
 * @param {Query} query Empty values are left out.
 * @param {RequestInit} options
 */
export async function send(path, query, options) {
  const url = new URL(`../${path}`, location.href);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined && value !== "") url.searchParams.set(name, String(value));
  }
  try {
    return await fetch(url, { ...options, credentials: "omit", redirect: "error", cache: "no-store" });
  } catch (cause) {
    options.signal?.throwIfAborted();
    throw new Error("The server cannot be reached. Check that `hutch serve` is running.", { cause });
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @param {{ query?: Query, body?: object, signal?: AbortSignal, key?: string }} options key replaces the token.
 */
export async function call(method, path, { query = {}, body, signal, key } = {}) {
  const credential = key ?? token.get() ?? "";
  const headers = { "X-API-Key": credential, "Content-Type": "application/json" };
  const reply = await send(path, query, { method, headers, signal, body: body && JSON.stringify(body) });
  if (reply.ok) return reply;
  if (reply.status === 401 && key === undefined && credential === (token.get() ?? "")) sessionEvents.dispatchEvent(new Event("ended"));
  throw new Refusal(reply.status, await reply.json().catch(() => undefined));
}

/**
 * @template T
 * @param {string} path
 * @param {AbortSignal} [signal]
 * @param {Query} [query]
 * @returns {Promise<T>}
 */
export const get = async (path, signal, query) => (await call("GET", path, { signal, query })).json();

/**
 * Reads a page of a list; next is the cursor of the one after it, if any.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Query} [query]
 * @returns {Promise<{ items: T[], next: string }>}
 */
export async function getPage(path, signal, query) {
  const reply = await call("GET", path, { signal, query });
  return { items: await reply.json(), next: reply.headers.get("X-Next-Token") ?? "" };
}
