// The model's Markdown as elements. marked only cuts it into tokens, and they are built here: HTML
// in the text stays text, and an image becomes a link, so nothing runs and nothing is fetched.

import { codeBlock } from "./code.js";
import { element, fragment } from "./dom.js";
import { FORMULAS } from "./formulas.js";

window.marked?.use({ gfm: true, breaks: true, ...FORMULAS });

const ENTITIES = new Map(
  Object.entries({
    amp: "&",
    lt: "<",
    gt: ">",
    quot: '"',
    apos: "'",
    nbsp: "\u00A0",
    copy: "©",
    reg: "®",
    ndash: "–",
    mdash: "—",
    hellip: "…",
    larr: "←",
    rarr: "→",
    times: "×",
    le: "≤",
    ge: "≥",
  }),
);

// marked escapes the text of its inline tokens.
function unescape(text) {
  return text.replace(/&(?:#(\d{1,7})|#x([\da-f]{1,6})|(\w+));/gi, (whole, decimal, hex, name) => {
    if (name) return ENTITIES.get(name) ?? whole;
    const code = decimal ? Number(decimal) : parseInt(hex, 16);
    return code <= 0x10ffff ? String.fromCodePoint(code) : whole;
  });
}

function link(address, content) {
  const href = unescape(address);
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", { title: href }, content);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

const inside = (token) => fragment(token.tokens.map(build));

function listItem(item) {
  const box =
    item.task && element("input", { type: "checkbox", checked: item.checked, disabled: true });
  return element("li", { className: item.task ? "task" : "" }, box, inside(item));
}

function list(token) {
  const items = fragment(token.items.map(listItem));
  return token.ordered ? element("ol", { start: token.start }, items) : element("ul", {}, items);
}

function table(token) {
  const row = (tag, cells) =>
    element(
      "tr",
      {},
      fragment(
        cells.map((cell, i) => element(tag, { className: token.align[i] ?? "" }, inside(cell))),
      ),
    );
  const body = element("tbody", {}, fragment(token.rows.map((cells) => row("td", cells))));
  const whole = element("table", {}, element("thead", {}, row("th", token.header)), body);
  return element("div", { className: "wide", tabIndex: 0 }, whole);
}

const plain = (text) => element("p", { className: "plain" }, text);

const BUILDERS = {
  space: () => null,
  paragraph: (token) => element("p", {}, inside(token)),
  heading: (token) => element(`h${Math.min(token.depth + 1, 6)}`, {}, inside(token)),
  blockquote: (token) => element("blockquote", {}, inside(token)),
  code: (token) => codeBlock(token.text, token.lang?.split(/\s/)[0] ?? ""),
  display: (token) => codeBlock(token.raw.trim(), "tex"),
  formula: (token) => token.raw,
  hr: () => element("hr"),
  list,
  table,
  text: (token) => (token.tokens ? inside(token) : unescape(token.text)),
  escape: (token) => unescape(token.text),
  strong: (token) => element("strong", {}, inside(token)),
  em: (token) => element("em", {}, inside(token)),
  del: (token) => element("del", {}, inside(token)),
  codespan: (token) => element("code", {}, unescape(token.text)),
  br: () => element("br"),
  link: (token) => link(token.href, inside(token)),
  image: (token) => link(token.href, `[image: ${unescape(token.text) || token.href}]`),
  // A table's cell has no other way to break a line. Only a block of HTML has `pre`.
  html: (token) => {
    if (/^<br ?\/?>$/.test(token.raw)) return element("br");
    return "pre" in token ? plain(token.raw.trimEnd()) : token.raw;
  },
};

// A model that has gone astray can nest thousands deep, and laying that out would crash the tab.
const DEEPEST = 32;
let depth = 0;

function build(token) {
  if (depth === DEEPEST || !(token.type in BUILDERS)) return token.raw;
  depth++;
  try {
    return BUILDERS[token.type](token);
  } finally {
    depth--;
  }
}

// marked takes an open fence for code only once its last line has ended. The text is shown as it is
// if the build lacks marked, or if it nests too deep for the stack.
function blocksOf(text) {
  try {
    const tokens = window.marked.lexer(`${text}\n`);
    const links = JSON.stringify(tokens.links); // a later definition changes earlier blocks
    const shown = tokens.filter((token) => token.type !== "space");
    return shown.map((token) => ({
      source: links + token.raw.trimEnd(),
      build: () => build(token),
    }));
  } catch {
    return [{ source: text, build: () => plain(text) }];
  }
}

// Returns a function that shows a text in `container`. Of a text that grows, only the last blocks
// are built again, so the rest keep their selection and their scrolling.
export function markdownIn(container) {
  let sources = [];
  return (text) => {
    const blocks = blocksOf(text);
    let kept = 0;
    while (kept < blocks.length && blocks[kept].source === sources[kept]) kept++;
    while (container.children.length > kept) container.lastChild.remove();
    container.append(
      fragment(blocks.slice(kept).map((block) => element("div", {}, block.build()))),
    );
    sources = blocks.map((block) => block.source);
  };
}
