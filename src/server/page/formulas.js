// Rules for marked that find TeX formulas, which are shown as they were written. Read as Markdown,
// a formula would lose backslashes, its * and _ would become emphasis, and a line of it a list.

const OPENING = /\n *(?:\\\[|\$\$) *\n/;
// The lengths are bounded, since each opening that never closes is searched from anew.
const BLOCK = /^ *(?:\\\[|\$\$) *\n[^]{1,4000}?\n *(?:\\\]|\$\$) *(?:\n|$)/;
const BRACKETED = /^(?:\\\([^]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\]|\$\$[^]{1,1000}?\$\$)/;
// Prices are no formula: there is no space inside the dollar signs, and no digit after them.
const DOLLARS = /^\$(?!\s)[^$`\n]{0,200}[^$`\s]\$(?!\d)/;

const rule = (name, level, opening, ...forms) => ({
  name,
  level,
  start: (text) => text.search(opening),
  tokenizer(text) {
    const match = forms.map((form) => form.exec(text)).find(Boolean);
    return match && { type: name, raw: match[0] };
  },
});

// A formula's line of = would underline the paragraph before it. False leaves the matter to marked.
const lheading = (text) => (OPENING.test(text.split("\n\n", 1)[0]) ? undefined : false);

export const FORMULAS = {
  extensions: [
    rule("display", "block", OPENING, BLOCK),
    rule("formula", "inline", /\\[([]|\$/, BRACKETED, DOLLARS),
  ],
  tokenizer: { lheading },
};
