// Buttons that wait for their action, and report its failure.
import { h, visible } from "../dom.js";
import { icon } from "./icons.js";
import { toast, toastError } from "./toast.js";
/** @import { Child } from "../types.js" */
/** @import { IconName } from "./icons.js" */

/**
 * @param {Child} label
 * @param {() => unknown} action
 * @param {{ icon?: IconName, look?: "primary" | "danger" | "quiet" | "plain", key?: string }} options key is a shortcut.
 */
export function button(label, action, options = {}) {
  const element = h("button", { type: "button", className: `button ${options.look ?? ""}`, ariaKeyShortcuts: options.key ?? null },
    options.icon && icon(options.icon), label);
  element.onclick = async () => {
    // Unlike disabled, these leave the focus where it is.
    if (element.ariaBusy || element.ariaDisabled) return;
    element.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      toastError(error);
    }
    element.ariaBusy = null;
  };
  return element;
}

/**
 * @param {IconName} picture
 * @param {string} label
 * @param {() => unknown} action
 */
export function iconButton(picture, label, action) {
  const element = button("", action, { icon: picture, look: "quiet" });
  element.title = element.ariaLabel = visible(label);
  element.classList.add("square");
  return element;
}

/**
 * @param {string} text
 * @param {string} what
 */
export const copyButton = (text, what) => iconButton("copy", `Copy ${what}`, async () => {
  if (!isSecureContext) throw new Error("A browser allows copying only over HTTPS or on localhost; select the text instead.");
  await navigator.clipboard.writeText(text);
  toast(`Copied ${what}`);
});

/**
 * A row of buttons of which one is chosen.
 * @param {string} label
 * @param {Record<string, string>} choices Labels by value.
 * @param {string} chosen
 * @param {(value: string) => void} onChoose
 */
export function segments(label, choices, chosen, onChoose) {
  const buttons = Object.entries(choices).map(([value, text]) => h("button", {
    type: "button",
    ariaPressed: String(value === chosen),
    onclick: ({ currentTarget }) => {
      for (const each of buttons) each.ariaPressed = String(each === currentTarget);
      onChoose(value);
    },
  }, text));
  return h("div", { className: "segments", role: "group", ariaLabel: label }, buttons);
}
