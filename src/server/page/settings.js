// The settings dialog. Its fields have the names that a chat request gives them.

import { byId } from "./dom.js";
import { forgetKey, storedKey } from "./key.js";
import { number } from "./units.js";

const NAME = "rorqual-settings";
const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);

const stored = () => JSON.parse(localStorage.getItem(NAME) ?? "{}");

function save() {
  const given = fields.filter((field) => field.value && field.validity.valid);
  const values = given.map((field) => [
    field.name,
    field.type === "number" ? field.valueAsNumber : field.value,
  ]);
  localStorage.setItem(NAME, JSON.stringify(Object.fromEntries(values)));
}

function open() {
  const values = stored();
  fields.forEach((field) => (field.value = values[field.name] ?? ""));
  byId("forget-key").hidden = !storedKey();
  dialog.showModal();
}

export function startSettings() {
  byId("open-settings").onclick = open;
  form.oninput = save;
  form.onreset = () => localStorage.removeItem(NAME);
  byId("forget-key").onclick = () => {
    forgetKey();
    dialog.close();
  };
}

// `defaults` are the parameters in /props.
export function showDefaults(defaults) {
  for (const field of fields)
    if (defaults[field.name] >= 0) field.placeholder = number(defaults[field.name], 4);
}

export function chatRequest(messages) {
  const { system, ...settings } = stored();
  return {
    ...settings,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
  };
}
