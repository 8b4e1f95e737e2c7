// Modal dialogs. The browser keeps the focus in one, and returns it afterwards.
import { h, visible } from "../dom.js";
import { changed } from "../live.js";
import { button } from "./button.js";
import { problemBanner, prose } from "./states.js";
/** @import { Child } from "../types.js" */

/**
 * @param {string} title
 * @param {Child} content
 * @param {{ label: string, run: () => Promise<unknown>, danger?: boolean }} [action] If it fails, the dialog stays.
 */
export function showDialog(title, content, action) {
  const problem = problemBanner();
  const cancel = button(action ? "Cancel" : "Close", () => dialog.close());
  cancel.autofocus = Boolean(action?.danger);
  const submit = action && h("button", `button ${action.danger ? "danger solid" : "primary"}`, action.label);
  const form = h("form", "", h("h2", "", title), content, problem.element, h("footer", "", cancel, submit));
  const dialog = h("dialog", { ariaLabel: visible(title), onclose: () => dialog.remove() }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!submit || submit.ariaBusy) return;
    submit.ariaBusy = "true";
    try {
      await action.run();
      dialog.close();
      changed();
    } catch (error) {
      problem.show(error);
    }
    submit.ariaBusy = null;
  };
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Asks before something that cannot be undone.
 * @param {string} title
 * @param {string} consequence
 * @param {string} label
 * @param {() => Promise<unknown>} run
 */
export const confirmLoss = (title, consequence, label, run) => showDialog(title, h("p", "", prose(consequence)), { label, run, danger: true });
