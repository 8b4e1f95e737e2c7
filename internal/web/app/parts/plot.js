// A plot of one quantity over time, which a pointer or the arrow keys can read.
import { fill, h, svg } from "../dom.js";
import { clock } from "../format.js";

/** @typedef {{ at: number, value: number }} Point A value at a time in Unix seconds. */

/** A running sandbox is sampled at least once a minute, so a longer gap is a pause. */
const gapSeconds = 90;
const leastSpan = 60;

/** @param {Point[]} points */
function unbroken(points) {
  /** @type {Point[][]} */
  const runs = [];
  points.forEach((point, i) => (i > 0 && point.at - points[i - 1].at <= gapSeconds ? runs.at(-1)?.push(point) : runs.push([point])));
  return runs;
}

/**
 * @param {string} title
 * @param {string} look
 * @param {(value: number) => string} format
 */
export function plot(title, look, format) {
  const [reading, caption, scale, times] = [h("strong", "", "–"), h("span"), h("div", "scale"), h("div", "times")];
  const drawing = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });
  const marker = h("i", { className: "marker", hidden: true });
  const area = h("div", { className: "area", tabIndex: 0, role: "img" }, drawing, marker);
  /** @type {Point[]} */
  let points = [];
  /** @type {Point | undefined} */
  let picked;
  let [from, span, top, limitText] = [0, leastSpan, 1, ""];
  /** @param {Point} point */
  const place = ({ at, value }) => [(100 * (at - from)) / span, 100 - (100 * Math.min(value, top)) / top];

  /** @param {Point} [point] The latest, if none. */
  function pick(point) {
    picked = point;
    const shown = point ?? points.at(-1);
    marker.hidden = !shown;
    if (!shown) return;
    [marker.style.left, marker.style.top] = place(shown).map((percent) => `${percent}%`);
    fill(reading, format(shown.value));
    fill(caption, point ? `at ${clock(new Date(point.at * 1000))}` : limitText);
    area.ariaLabel = `${title}: ${reading.textContent} ${caption.textContent}`;
  }

  area.onpointermove = ({ clientX }) => {
    const { left, width } = area.getBoundingClientRect();
    const at = from + (span * (clientX - left)) / width;
    pick(points.toSorted((a, b) => Math.abs(a.at - at) - Math.abs(b.at - at))[0]);
  };
  area.onpointerleave = area.onblur = () => pick();
  area.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) pick(points[(picked ? points.indexOf(picked) : points.length - 1) + step] ?? picked);
  };

  return {
    element: h("section", `card plot ${look}`, h("header", "", h("h2", "", title), h("p", "", reading, " ", caption)), scale, area, times),
    /**
     * @param {Point[]} samples Oldest first; at least one.
     * @param {number} limit
     * @param {string} limitLabel
     */
    show(samples, limit, limitLabel) {
      const last = samples[samples.length - 1].at;
      [points, limitText, span] = [samples, limitLabel, Math.max(last - samples[0].at, leastSpan)];
      from = last - span;
      // The scale halves while it can, so that light use still has a shape.
      const peak = Math.max(...samples.map((point) => point.value));
      top = [limit / 8, limit / 4, limit / 2].find((each) => peak < 0.9 * each) ?? limit;
      fill(drawing, unbroken(samples).map((run) => {
        const line = run.map((point) => place(point).map((n) => n.toFixed(2))).join("L");
        return [svg("path", { class: "under", d: `M${line}V100H${place(run[0])[0]}z` }), svg("path", { class: "line", d: `M${line}h0` })];
      }));
      fill(scale, [top, top / 2, 0].map((value) => h("span", "", format(value))));
      fill(times, [from, from + span / 2, last].map((at) => h("span", "", clock(new Date(at * 1000)))));
      pick(points.find((point) => point.at === picked?.at));
    },
  };
}
