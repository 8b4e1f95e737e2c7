// Labelled inputs.
import { h } from "../dom.js";
import { icon } from "./icons.js";
import { prose } from "./states.js";

/**
 * @param {string} label
 * @param {HTMLElement} input
 * @param {string} [hint]
 */
export const field = (label, input, hint) => h("div", "field", h("label", "", h("span", "", label), input), hint && h("small", "", prose(hint)));

/** @param {Partial<HTMLInputElement>} properties */
export const textInput = (properties = {}) => h("input", { type: "text", autocomplete: "off", spellcheck: false, ...properties });

/**
 * A masked input that is no password field, which a password manager would save
 * and then offer to previews on the same site.
 * @param {string} placeholder
 */
export const secretInput = (placeholder = "") => textInput({ className: "masked", required: true, autocapitalize: "off", placeholder });

/**
 * @param {[value: string, label: string][]} choices
 * @param {string} [chosen]
 */
export const select = (choices, chosen) => h("select", "", choices.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

/**
 * @param {string} label
 * @param {string} value
 * @param {(text: string) => void} onSearch Is called once typing has stopped.
 */
export function searchBox(label, value, onSearch) {
  const input = textInput({ type: "search", value, placeholder: label, ariaLabel: label, ariaKeyShortcuts: "/", maxLength: 200 });
  let timer = 0;
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => input.isConnected && onSearch(input.value.trim()), 150);
  };
  return h("div", "search", icon("search"), input, h("kbd", { ariaHidden: "true" }, "/"));
}
