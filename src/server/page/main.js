// The page's start: which view the address asks for, and keeping in touch with the server.

import { openConversation, startChat } from "./chat.js";
import { showClients } from "./clients.js";
import { byId } from "./dom.js";
import { askForKey } from "./key.js";
import { showMemory } from "./memory.js";
import { showRequests } from "./requests.js";
import { get } from "./server.js";
import { showDefaults, startSettings } from "./settings.js";
import { addSample, drawTrends } from "./trends.js";
import { tell } from "./trouble.js";
import { number } from "./units.js";

const POLL_MS = 1000;
const UNAUTHORIZED = 401;

let status = null; // the latest from /status

function showStatus() {
  if (!status || byId("status").hidden) return;
  drawTrends();
  showRequests(status);
  showMemory(status);
}

// The address ends in #status, #chat or #chat/ID.
function route() {
  const [asked, id] = location.hash.slice(1).split("/");
  const view = asked === "status" ? "status" : "chat";
  for (const name of ["chat", "status"]) {
    byId(name).hidden = name !== view;
    byId(`${name}-tab`).setAttribute("aria-current", name === view && "page");
  }
  byId("menu").hidden = view !== "chat";
  if (view === "chat") openConversation(id);
  showStatus();
}

// What changes only when the server starts again.
async function showServer(fresh) {
  showDefaults((await get("props")).default_generation_settings.params);
  showClients(fresh);
  byId("miss-hint").hidden = fresh.shows_misses;
  byId("model").textContent = `${fresh.model} · context ${number(fresh.context)}`;
  document.title = `${fresh.model} · Rorqual`;
}

function takeStatus(fresh) {
  status = fresh;
  addSample(status);
  showStatus();
}

async function poll() {
  try {
    const fresh = await get("status");
    if (fresh.started !== status?.started) await showServer(fresh);
    takeStatus(fresh);
    tell("server", null);
  } catch (error) {
    tell("server", error.status === UNAUTHORIZED ? "this server needs a key" : error.message);
    if (error.status !== UNAUTHORIZED) return;
    await askForKey();
    await poll();
  }
}

// A tab that nobody sees asks nothing.
async function keepPolling() {
  if (!document.hidden) await poll();
  setTimeout(keepPolling, POLL_MS);
}

startSettings();
startChat();
addEventListener("hashchange", route);
route();
keepPolling();
