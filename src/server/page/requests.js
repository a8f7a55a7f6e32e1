// The table of open requests, and of those that have just ended.

import { byId, element, fragment, setText } from "./dom.js";
import { duration, number, percent, rate } from "./units.js";

const COLUMNS = 8;
const CLIENT_LEFT = 499;

function stateOf(request) {
  if (request.stage === "reading")
    return `reading ${percent(request.read_tokens / request.prompt_tokens)}`;
  if (request.status === CLIENT_LEFT) return "cancelled";
  if (request.status >= 400) return `failed (${request.status})`;
  return request.stage ?? `done (${request.finish})`;
}

const across = (className, text) =>
  element("tr", { className }, element("td", { colSpan: COLUMNS }, element("div", {}, text)));

function rowsOf(request) {
  const numbers = [
    number(request.prompt_tokens),
    number(request.cached_tokens),
    number(request.generated_tokens),
    request.decode_seconds ? rate((request.generated_tokens - 1) / request.decode_seconds) : "",
    duration(request.seconds),
  ];
  const row = element(
    "tr",
    { className: request.status ? "ended" : "open" },
    element("td", {}, element("code", {}, request.id)),
    element("td", { className: "state" }, stateOf(request)),
    element("td", {}, request.path),
    ...numbers.map((text) => element("td", { className: "number" }, text)),
  );
  return [
    row,
    request.cache_miss && across("miss", `Cache miss: ${request.cache_miss.explanation}.`),
  ];
}

let shown = "";

export function showRequests({ open, recent, running, waiting, parallel }) {
  setText(byId("load"), `${running} of ${parallel} running, ${waiting} waiting`);
  const requests = [...open, ...recent];
  const state = JSON.stringify(requests);
  if (state === shown) return; // so that its text can be selected
  shown = state;
  byId("requests").replaceChildren(
    requests.length ? fragment(requests.flatMap(rowsOf)) : across("ended", "None yet."),
  );
}
