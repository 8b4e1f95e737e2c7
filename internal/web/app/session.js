// Who is signed in. The server enforces roles; this only hides what would be refused.
import { call, get, hasStatus, token } from "./api.js";
/** @import { Key, Role } from "./types.js" */

/** @type {Key | undefined} */
let current;

/** Where the project's name is stored. It outlasts the session. */
const lastProject = "hutch.project";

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
  if (current) localStorage.setItem(lastProject, current.project);
  return current !== undefined;
}

/**
 * Trades a code for a session's token.
 * @param {string} code
 * @returns {Promise<string>}
 */
const redeem = async (code) => (await (await call("POST", "hutch/v1/session", { key: "", body: { code } })).json()).token;

/**
 * @param {string} key
 * @returns {Promise<Key>}
 */
const whose = async (key) => (await call("GET", "hutch/v1/whoami", { key })).json();

/**
 * Signs in with a link's code. Any page can send the browser to a link of its own,
 * so one for a project other than the last that was used here is only offered.
 * @param {string} code
 * @returns {Promise<{ project: string, last: string, accept: () => void } | undefined>}
 */
export async function signInWithCode(code) {
  const offered = await redeem(code);
  const [{ project }, last] = [await whose(offered), localStorage.getItem(lastProject)];
  const accept = () => token.set(offered);
  if (last === null || last === project) return void accept();
  // Were a dead session found out later, the sign-in page would replace the offer.
  await whose(token.get() ?? "").catch((error) => hasStatus(error, 401) && token.clear());
  return { project, last, accept };
}

/**
 * Trades the key for a session, so that the key itself is not kept.
 * @param {string} text As it was pasted, perhaps with quotes or a variable's name.
 */
export async function signInWithKey(text) {
  const key = text.match(/e2b_[0-9a-f]{40}(?![0-9a-f])/)?.[0];
  if (!key) throw new Error("That is not an API key, which is e2b_ and 40 hex digits.");
  const reply = await call("POST", "hutch/v1/sign-in-codes", { key });
  token.set(await redeem((await reply.json()).code));
}

/** Ends the session here, even if the server cannot be told. */
export async function signOut() {
  const key = token.get() ?? "";
  token.clear();
  await call("DELETE", "hutch/v1/session", { key }).catch((error) => {
    if (!hasStatus(error, 401)) throw error;
  });
}
