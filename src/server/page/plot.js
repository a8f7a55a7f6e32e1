// A small plot of one figure over the latest seconds.

import { element, setText } from "./dom.js";

export const PLOT_SECONDS = 120;
const HEIGHT = 100;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  return made;
}

// 1, 2 or 5 times a power of ten.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

// The runs of points that have a value.
function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs[runs.length - 1].push(point);
  }
  return runs.filter((run) => run.length);
}

// `top` is the scale's end, if it is fixed. Returns the `figure`, and a function to `draw` points:
// { age, value }, the oldest first, with an age in seconds and a value that may be null.
export function plot({ title, unit = "", format, top }) {
  const area = shape("path", { class: "area" });
  const line = shape("path", { class: "line" });
  const svg = shape("svg", {
    viewBox: `0 0 ${PLOT_SECONDS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });
  svg.append(area, line);
  const latest = element("strong");
  const topLabel = element("span");
  const scale = element("p", { className: "scale" }, `last ${PLOT_SECONDS / 60} min`, topLabel);
  const note = element("p", { className: "small" });
  const caption = element(
    "figcaption",
    {},
    element("span", {}, title),
    element("span", {}, latest, ` ${unit}`),
  );
  const figure = element("figure", { className: "plot" }, caption, scale, svg, note);

  const draw = (points, remark) => {
    const end = top ?? roundUp(Math.max(10, ...points.map((point) => point.value)));
    const x = (point) => (PLOT_SECONDS - point.age).toFixed(1);
    const path = (run) =>
      run.map((point) => `${x(point)},${(HEIGHT * (1 - point.value / end)).toFixed(1)}`).join(" ");
    const runs = runsOf(points);
    line.setAttribute("d", runs.map((run) => `M${path(run)}h0`).join(""));
    area.setAttribute(
      "d",
      runs.map((run) => `M${x(run[0])},${HEIGHT} ${path(run)}V${HEIGHT}`).join(""),
    );
    const value = points[points.length - 1]?.value ?? null;
    setText(latest, value === null ? "–" : format(value));
    setText(topLabel, format(end));
    setText(note, remark);
  };
  return { figure, draw };
}
