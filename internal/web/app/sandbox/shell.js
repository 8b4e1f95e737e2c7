// A shell in a sandbox. It outlives its connection, and this browser tab
// remembers it, so that a reload or another page does not lose it.
import { hasStatus } from "../api.js";
import { enter } from "./guest.js";
/** @import { Screen, Size } from "../types.js" */

const [mostPerCall, mostWaiting] = [32 << 10, 4 << 20];

/** @param {string} id */
const storedAs = (id) => `hutch.shell.${id}`;

/** @param {string} id */
export const hasShell = (id) => sessionStorage.getItem(storedAs(id)) !== null;

export class Shell {
  /** @type {Awaited<ReturnType<typeof enter>> | undefined} */
  #guest;
  /** @type {number[]} */
  #typed = [];
  #sending = false;
  /** How much output the screen has, and how much an earlier screen had. */
  #offset = 0;
  #replayUntil = 0;
  #size = { cols: 80, rows: 24 };
  #process = { tag: "" };
  #id;
  #screen;
  #onError;

  /**
   * @param {string} id
   * @param {Screen} screen
   * @param {(error: unknown) => void} onError Is told when input is lost.
   */
  constructor(id, screen, onError) {
    this.#id = id;
    this.#screen = screen;
    this.#onError = onError;
  }

  /**
   * Shows the shell's output until it exits, and returns how it did.
   * @param {AbortSignal} signal
   * @param {() => void} onAttached
   * @returns {Promise<string>}
   */
  async attach(signal, onAttached) {
    const guest = await enter(this.#id, signal);
    const kept = JSON.parse(sessionStorage.getItem(storedAs(this.#id)) ?? "null");
    this.#process = { tag: kept?.tag ?? `dashboard-${crypto.getRandomValues(new Uint32Array(2)).join("")}` };
    if (!kept) this.#offset = 0;
    this.#replayUntil = kept?.offset ?? 0;
    try {
      const events = await (kept
        ? guest.stream("process.Process/Connect", { process: this.#process, offset: String(this.#offset) })
        : guest.stream("process.Process/Start", {
          ...this.#process,
          process: { cmd: "/bin/bash", args: ["-l"], envs: { TERM: this.#screen.term, LANG: "C.UTF-8" } },
          pty: { size: this.#size },
        }));
      for await (const { start, data, end } of events) {
        if (start && this.#guest !== guest) {
          this.#guest = guest;
          this.resize(this.#size);
          onAttached();
        }
        if (data?.pty) {
          await this.#screen.write(Uint8Array.from(atob(data.pty), (char) => char.charCodeAt(0)));
          this.#offset = Number(data.offset) || this.#offset;
        }
        signal.throwIfAborted();
        if (end) return this.#forget(String(end.status ?? "exit status 0").slice(0, 100));
        sessionStorage.setItem(storedAs(this.#id), JSON.stringify({ ...this.#process, offset: Math.max(this.#offset, this.#replayUntil) }));
        void this.#send();
      }
      throw new Error("The connection ended.");
    } catch (error) {
      if (kept && hasStatus(error, 404)) return this.#forget("it is no longer there");
      throw error;
    } finally {
      if (this.#guest === guest) [this.#guest, this.#typed] = [undefined, []];
    }
  }

  /** @param {string} outcome */
  #forget(outcome) {
    sessionStorage.removeItem(storedAs(this.#id));
    return outcome;
  }

  /** @param {Uint8Array} input */
  type(input) {
    // A screen answers the queries in output that is replayed, which were answered before.
    if (!this.#guest || (this.#offset < this.#replayUntil && input[0] === 0x1b)) return;
    if (this.#typed.length + input.length > mostWaiting) return this.#onError(new Error("That is too much to paste; upload it as a file."));
    for (const byte of input) this.#typed.push(byte);
    void this.#send();
  }

  /** Sends one call at a time, so that keys stay in order. */
  async #send() {
    if (this.#sending) return;
    this.#sending = true;
    try {
      while (this.#guest && this.#typed.length > 0) {
        const pty = btoa(String.fromCharCode(...this.#typed.splice(0, mostPerCall)));
        await this.#guest.call("process.Process/SendInput", { process: this.#process, input: { pty } });
      }
    } catch (error) {
      this.#typed = [];
      if (this.#guest && !hasStatus(error, 404)) this.#onError(error);
    }
    this.#sending = false;
  }

  /** @param {Size} size */
  resize(size) {
    this.#size = size;
    // If this fails, so does the stream, which says why.
    this.#guest?.call("process.Process/Update", { process: this.#process, pty: { size } }).catch(() => {});
  }
}
