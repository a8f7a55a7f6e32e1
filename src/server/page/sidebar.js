// The list of conversations, which on a narrow screen is a drawer.

import { button, byId, element, fragment } from "./dom.js";

const menu = byId("menu");

export function setDrawer(open) {
  menu.setAttribute("aria-expanded", open);
  byId("sidebar").classList.toggle("open", open);
  if (open) byId("new-chat").focus();
}

export function startSidebar() {
  menu.onclick = () => setDrawer(menu.getAttribute("aria-expanded") !== "true");
  byId("conversation").onclick = byId("conversations").onclick = () => setDrawer(false);
  byId("sidebar").onkeydown = (event) => {
    if (event.key !== "Escape") return;
    setDrawer(false);
    menu.focus();
  };
}

let shown = "";

export function showConversations(titles, currentId, onDelete) {
  const state = JSON.stringify([titles, currentId]);
  if (state === shown) return; // building it anew would take the focus away
  shown = state;
  const items = titles.map(({ id, title }) => {
    const link = element("a", { href: `#chat/${id}`, title }, title);
    link.setAttribute("aria-current", id === currentId);
    const remove = () => confirm(`Delete “${title}”?`) && onDelete(id);
    return element("li", {}, link, button("×", remove, { ariaLabel: `Delete ${title}` }));
  });
  byId("conversations").replaceChildren(fragment(items));
}
