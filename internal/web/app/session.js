// Who is signed in. The server enforces roles; this only hides what would be refused.
import { call, get, hasStatus, token } from "./api.js";
/** @import { Key, Role } from "./types.js" */

/** @type {Key | undefined} */
let current;

export function me() {
  if (!current) throw new Error("Nobody is signed in");
  return current;
}

const roles = ["read", "use", "admin"];

/** @param {Role} role */
export const may = (role) => roles.indexOf(me().role) >= roles.indexOf(role);

/**
 * Takes up the stored session, and reports whether there is one.
 * @returns {Promise<boolean>}
 */
export async function resumeSession() {
  current = token.get() ? await get("hutch/v1/whoami") : undefined;
  return current !== undefined;
}

/** @param {string} code */
export async function signInWithCode(code) {
  const reply = await call("POST", "hutch/v1/session", { key: "", body: { code } });
  token.set((await reply.json()).token);
}

/**
 * Trades the key for a session, so that the key itself is not kept.
 * @param {string} text As it was pasted, perhaps with quotes or a variable's name.
 */
export async function signInWithKey(text) {
  const key = text.match(/e2b_[0-9a-f]{40}(?![0-9a-f])/)?.[0];
  if (!key) throw new Error("That is not an API key, which is e2b_ and 40 hex digits.");
  const reply = await call("POST", "hutch/v1/sign-in-codes", { key });
  await signInWithCode((await reply.json()).code);
}

/** Ends the session here, even if the server cannot be told. */
export async function signOut() {
  const key = token.get() ?? "";
  token.clear();
  await call("DELETE", "hutch/v1/session", { key }).catch((error) => {
    if (!hasStatus(error, 401)) throw error;
  });
}
