// The API key: asking for it, and keeping it for this tab or on this device.

import { byId } from "./dom.js";

const NAME = "rorqual-key";
const dialog = byId("key");
const form = dialog.querySelector("form");

export const storedKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

export function forgetKey() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
}

// A header holds bytes, and a key may be any UTF-8.
export function keyHeader() {
  const key = storedKey();
  if (!key) return {};
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

// Resolves once a key has been entered, however often the dialog is dismissed before that.
export function askForKey() {
  byId("key-refused").hidden = !storedKey();
  forgetKey();
  form.elements.key.value = "";
  byId("enter-key").hidden = false;
  byId("enter-key").onclick = () => dialog.showModal();
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = () => {
      const storage = form.elements.remember.checked ? localStorage : sessionStorage;
      storage.setItem(NAME, form.elements.key.value.trim());
      byId("enter-key").hidden = true;
      resolve();
    };
  });
}
