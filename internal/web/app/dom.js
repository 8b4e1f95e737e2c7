// Builds elements. Strings only ever become text nodes.
/** @import { Child } from "./types.js" */

const unseen = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\u2060\ufeff\u{e0000}-\u{e007f}]/gu;

/**
 * Spells out the characters that would hide or reorder their neighbours.
 * @param {string} text
 */
export const visible = (text) => text.replace(unseen, (char) => `\\u{${char.codePointAt(0)?.toString(16)}}`);

/**
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : visible(String(child))];
}

/**
 * Replaces an element's children.
 * @param {Element} element
 * @param {Child[]} children
 */
export const fill = (element, ...children) => element.replaceChildren(...nodes(children));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties A string is the class.
 * @param {Child[]} children
 */
export function h(tag, properties = "", ...children) {
  const element = document.createElement(tag);
  if (typeof properties !== "string") Object.assign(element, properties);
  else if (properties) element.className = properties;
  fill(element, children);
  return element;
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  fill(element, children);
  return element;
}

/** @param {Element} within */
const controls = (within) => /** @type {HTMLElement[]} */ ([...within.querySelectorAll("a, button")]);

/**
 * Returns a function that makes parent show a list. An item that has not changed
 * keeps its element, so that focus and selection survive an update.
 * @template T
 * @param {HTMLElement} parent
 * @param {(item: T) => string} keyOf
 * @param {(item: T) => HTMLElement} draw
 * @returns {(items: T[]) => void}
 */
export function keyed(parent, keyOf, draw) {
  /** @type {Map<string, { state: string, element: HTMLElement }>} */
  let shown = new Map();
  return (items) => {
    const before = shown;
    const focused = document.activeElement;
    shown = new Map(items.map((item) => {
      const [key, state] = [keyOf(item), JSON.stringify(item)];
      const old = before.get(key);
      return [key, old?.state === state ? old : { state, element: draw(item) }];
    }));
    /** @type {HTMLElement | null | undefined} */
    let heir;
    for (const [key, { element }] of before) {
      const successor = shown.get(key)?.element;
      if (successor === element) continue;
      if (focused instanceof HTMLElement && element.contains(focused)) {
        heir = (successor && controls(successor)[controls(element).indexOf(focused)]) ?? parent.closest("main");
      }
      element.remove();
    }
    let next = parent.firstElementChild;
    for (const { element } of shown.values()) {
      if (element === next) next = element.nextElementSibling;
      else parent.insertBefore(element, next);
    }
    heir?.focus({ preventScroll: true });
  };
}
