// Building the page's elements. Text is only ever added as text: the Content-Security-Policy makes
// the browser refuse innerHTML and its kin.

export const byId = (id) => document.getElementById(id);

// `properties` are those of the DOM. Children are nodes or strings; null and false are left out.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// For lists too long to spread into arguments.
export function fragment(children) {
  const made = document.createDocumentFragment();
  children.filter(Boolean).forEach((child) => made.append(child));
  return made;
}

// Writing equal text anew would clear a selection in it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, label);
}

// Pages that come over plain HTTP from another machine have no navigator.clipboard.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser refused");
}

export function copyButton(getText) {
  const made = button("Copy", async () => {
    made.textContent = await copy(getText()).then(
      () => "Copied",
      () => "Could not copy",
    );
    setTimeout(() => (made.textContent = "Copy"), 1500);
  });
  return made;
}

// Enter does what `act` does, and Shift+Enter starts a line. A phone's keyboard has no Shift+Enter.
export function onEnter(textarea, act) {
  textarea.addEventListener("keydown", (event) => {
    const typing = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || typing) return;
    event.preventDefault();
    act();
  });
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + 2 * textarea.clientTop}px`;
}
