// Shows the sign-in page or the dashboard, as the session comes and goes.
import { hasStatus, sessionEvents, token } from "./api.js";
import { fill } from "./dom.js";
import { showDashboard } from "./layout.js";
import { delay, turns } from "./live.js";
import { signInPage, unreachablePage } from "./pages/sign-in.js";
import { toastError } from "./parts/toast.js";
import { resumeSession, signInWithCode, signOut } from "./session.js";
import { applyTheme } from "./theme.js";

const nextTurn = turns();

/** @param {unknown} [problem] Why the user is asked to sign in. */
async function start(problem) {
  const signal = nextTurn();
  try {
    const signedIn = await resumeSession();
    if (signal.aborted) return;
    if (!signedIn) return signInPage(start, problem);
    showDashboard(signal, async () => {
      nextTurn();
      await start(await signOut().catch((error) => error));
    });
    if (problem) toastError(problem);
  } catch (error) {
    if (signal.aborted || hasStatus(error, 401)) return;
    fill(document.body, unreachablePage(error));
    await delay(3000, signal);
    if (!signal.aborted) void start();
  }
}

/** Uses the code of a sign-in link, if the address is one, and reports whether it is. */
function followLink() {
  const code = location.hash.match(/^#code=(\w+)/)?.[1];
  if (!code) return false;
  history.replaceState(null, "", "#/sandboxes");
  nextTurn();
  signInWithCode(code).then(() => start(), start);
  return true;
}

sessionEvents.addEventListener("ended", () => {
  token.clear();
  void start(new Error("Your session has ended: it expired, its key was revoked or the server restarted."));
});
addEventListener("hashchange", followLink);
// Another tab has signed in or out, or changed the theme.
addEventListener("storage", ({ key }) => (key === "hutch.theme" ? applyTheme() : void start()));

applyTheme();
if (!followLink()) void start();
