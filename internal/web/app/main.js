// Shows the sign-in page or the dashboard, as the session comes and goes.
import { hasStatus, sessionEvents, token } from "./api.js";
import { fill } from "./dom.js";
import { showDashboard } from "./layout.js";
import { delay, turns } from "./live.js";
import { signInPage, unreachablePage } from "./pages/sign-in.js";
import { confirmLoss } from "./parts/dialog.js";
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

/** @param {string} code */
async function useCode(code) {
  const offer = await signInWithCode(code);
  await start();
  if (!offer) return;
  confirmLoss("Switch to another project?", `This link is for the project \`${offer.project}\`, and this browser last used \`${offer.last}\`. `
    + "Switch only if you made the link: that project's members can use any secret or file that you add.", "Switch", async () => {
    offer.accept();
    await start();
  });
}

/** Uses the code of a sign-in link, if the address is one, and reports whether it is. */
function followLink() {
  const code = location.hash.match(/^#code=(\w+)/)?.[1];
  if (!code) return false;
  history.replaceState(null, "", "#/sandboxes");
  nextTurn();
  useCode(code).catch(start);
  return true;
}

sessionEvents.addEventListener("ended", () => {
  token.clear();
  void start(new Error("Your session has ended: it expired, its key was revoked or the server restarted."));
});
addEventListener("hashchange", followLink);
// Another tab has signed in or out, or changed the theme.
addEventListener("storage", ({ key }) => (key === "hutch.theme" ? applyTheme() : key !== "hutch.project" && void start()));

applyTheme();
if (!followLink()) void start();
