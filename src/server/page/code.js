// A block of code, coloured by highlight.js if the build has it.

import { copyButton, element } from "./dom.js";

// Some of its patterns take quadratic time, and a block is coloured anew as it grows.
const LONGEST_COLOURED = 30000;
const LONGEST_LINE = 1000;
const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">" };

// highlight.js gives HTML that has only spans and three escapes. It is read here, and not by the
// browser, so that a fault in it could at worst show wrong text.
function appendColoured(code, html) {
  const open = [code];
  for (const piece of html.split(/(<[^>]*>)/)) {
    const parent = open[open.length - 1];
    if (piece.startsWith("<span")) {
      open.push(
        parent.appendChild(element("span", { className: piece.match(/hljs-[\w-]+/)?.[0] ?? "" })),
      );
    } else if (piece === "</span>") {
      if (parent !== code) open.pop();
    } else {
      parent.append(piece.replace(/&\w+;/g, (escape) => ESCAPES[escape] ?? escape));
    }
  }
}

function canColour(text, language) {
  return (
    window.hljs?.getLanguage(language) &&
    text.length <= LONGEST_COLOURED &&
    text.split("\n").every((line) => line.length <= LONGEST_LINE)
  );
}

export function codeBlock(text, language, caption = language) {
  const code = element("code");
  if (canColour(text, language))
    appendColoured(code, window.hljs.highlight(language, text, true).value);
  else code.append(text);
  return element(
    "figure",
    { className: "code" },
    element(
      "figcaption",
      {},
      element("span", {}, caption),
      copyButton(() => text),
    ),
    element("pre", { tabIndex: 0 }, code),
  );
}
