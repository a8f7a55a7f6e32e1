// The bar that says what is wrong.

import { byId, setText } from "./dom.js";

const troubles = new Map();

// Each `source` has one message at a time; null takes it back.
export function tell(source, message) {
  if (message)
    troubles.set(source, `${message[0].toUpperCase()}${message.slice(1).replace(/\.?$/, ".")}`);
  else troubles.delete(source);
  setText(byId("trouble-text"), [...troubles.values()].join(" "));
  byId("trouble").hidden = !troubles.size;
}
