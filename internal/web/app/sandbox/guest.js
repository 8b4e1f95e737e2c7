// Calls the daemon inside a sandbox. It gets the sandbox's token and never the
// session's, and whatever it answers is bounded.
import { get, Refusal, send } from "../api.js";
import { bytes } from "../format.js";
import { changed } from "../live.js";
/** @import { Query } from "../api.js" */
/** @import { ProcessEvent, Sandbox } from "../types.js" */

const [mostReply, mostFrame] = [32 << 20, 8 << 20];
const frameHeader = 5;

/**
 * Reads a reply's first bytes. The blob has a type that no browser renders.
 * @param {Response} reply
 * @param {number} most
 */
export async function readAtMost(reply, most) {
  let left = most;
  const bounded = reply.body?.pipeThrough(new TransformStream({
    transform(/** @type {Uint8Array} */ chunk, stream) {
      stream.enqueue(chunk.subarray(0, left));
      if ((left -= chunk.length) < 0) stream.terminate();
    },
  }));
  const blob = await new Response(bounded).blob();
  return { blob: blob.slice(0, blob.size, "application/octet-stream"), whole: left >= 0 };
}

/** @param {Response} reply */
async function readJSON(reply) {
  const { blob, whole } = await readAtMost(reply, mostReply);
  if (!whole) throw new Error(`The sandbox's answer is over ${bytes(mostReply)}.`);
  return JSON.parse(await blob.text());
}

/**
 * Reads a Connect stream: frames of a flag byte, a length and a message.
 * @param {Response} reply
 * @returns {AsyncGenerator<ProcessEvent>}
 */
async function* readEvents(reply) {
  const reader = reply.body?.getReader();
  let held = new Uint8Array();
  for (let chunk; (chunk = (await reader?.read())?.value);) {
    const joined = new Uint8Array(held.length + chunk.length);
    joined.set(held);
    joined.set(chunk, held.length);
    for (held = joined; held.length >= frameHeader;) {
      const end = frameHeader + new DataView(held.buffer, held.byteOffset).getUint32(1);
      if (end > mostFrame) throw new Error(`The sandbox sent a message of over ${bytes(mostFrame)}.`);
      if (held.length < end) break;
      const { event, error } = JSON.parse(new TextDecoder().decode(held.subarray(frameHeader, end)));
      if (error) throw new Refusal(error.code === "not_found" ? 404 : 502, error);
      if (event) yield event;
      held = held.subarray(end);
    }
  }
}

/**
 * Opens a way into a running sandbox. It refuses a paused one, which a request would wake.
 * @param {string} id
 * @param {AbortSignal} [signal]
 */
export async function enter(id, signal) {
  /** @type {Sandbox} */
  const { state, envdAccessToken = "" } = await get(`sandboxes/${id}`, signal);
  if (state !== "running") {
    changed();
    throw new Error("The sandbox is paused; resume it first.");
  }

  /**
   * @param {string} path
   * @param {Query} query
   * @param {[type: string, body: BodyInit]} [content]
   */
  async function request(path, query, content) {
    const headers = new Headers({ "E2b-Sandbox-Id": id, "E2b-Sandbox-Port": "49983", "X-Access-Token": envdAccessToken });
    if (content) headers.set("Content-Type", content[0]);
    const reply = await send(path, query, { method: content ? "POST" : "GET", headers, body: content?.[1], signal });
    if (!reply.ok) throw new Refusal(reply.status, await readJSON(reply).catch(() => undefined));
    return reply;
  }

  return {
    /** @param {string} path */
    download: (path) => request("files", { path }),
    /**
     * @param {string} path
     * @param {Blob} file
     */
    upload: async (path, file) => readJSON(await request("files", { path }, ["application/octet-stream", file])),
    /**
     * @template T
     * @param {string} procedure
     * @param {object} message
     * @returns {Promise<T>}
     */
    call: async (procedure, message) => readJSON(await request(procedure, {}, ["application/json", JSON.stringify(message)])),
    /**
     * @param {string} procedure
     * @param {object} message
     */
    async stream(procedure, message) {
      const body = new TextEncoder().encode(JSON.stringify(message));
      const header = new DataView(new ArrayBuffer(frameHeader));
      header.setUint32(1, body.length);
      return readEvents(await request(procedure, {}, ["application/connect+json", new Blob([header, body])]));
    },
  };
}
