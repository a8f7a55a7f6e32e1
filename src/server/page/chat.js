// The chat view: which conversation is shown, and what sending, editing and retrying do to it.

import {
  addMessage,
  history,
  lastMessage,
  newConversation,
  parentOf,
  thread,
} from "./conversation.js";
import { byId, fitHeight, fragment, onEnter } from "./dom.js";
import { assistantMessage, userMessage } from "./message.js";
import { receiveReply } from "./reply.js";
import { setDrawer, showConversations, startSidebar } from "./sidebar.js";
import * as storage from "./storage.js";
import { tell } from "./trouble.js";

const PAINT_MS = 50;
const SAVE_MS = 2000;
const REST_FACTOR = 4;
const NEAR_END_PX = 40;

const prompt = byId("prompt");
const scroller = byId("scroller");

let current = newConversation();
let updateLast = null; // of the last reply on the screen
// By conversation's id: { conversation, abort, done }. A reply goes on while another is shown.
const replying = new Map();

const tellStorage = (error) =>
  tell("storage", `This browser does not keep conversations: ${error?.message}`);

async function listAll() {
  showConversations(await storage.listConversations(), current.id, remove);
}

function save(conversation) {
  return storage
    .saveConversation(conversation)
    .then(listAll)
    .then(() => tell("storage", null), tellStorage);
}

async function stopReply(id) {
  replying.get(id)?.abort();
  await replying.get(id)?.done;
}

async function remove(id) {
  await stopReply(id);
  await storage.deleteConversation(id).then(listAll).catch(tellStorage);
  if (id === current.id) startAnew();
}

// The view follows a growing reply, unless the reader has scrolled away from its end.
function keepingEnd(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showProgress() {
  const growing = replying.has(current.id);
  keepingEnd(() => updateLast?.(growing));
  if (!growing && document.activeElement === byId("stop")) prompt.focus();
  byId("send").hidden = growing;
  byId("stop").hidden = !growing;
}

function viewOf(message, position) {
  const parent = parentOf(current, message);
  const choose = async (version) => {
    await stopReply(current.id);
    parent.chosen = version;
    showMessages();
    byId("messages").children[position].querySelector(".versions :enabled").focus();
    save(current);
  };
  const versions = { count: parent.next.length, chosen: parent.chosen, choose };
  if (message.role === "user") return userMessage(message, versions, (text) => ask(parent, text));
  const { article, update } = assistantMessage(message, versions, () => ask(parent));
  update(false);
  updateLast = update;
  return article;
}

function showMessages() {
  updateLast = null;
  byId("messages").replaceChildren(fragment(thread(current).map(viewOf)));
  byId("welcome").hidden = current.messages.length > 1;
  showProgress();
}

function show(conversation) {
  current = conversation;
  byId("chat-tab").hash = current.updated ? `chat/${current.id}` : "chat";
  showMessages();
  scroller.scrollTop = scroller.scrollHeight;
  listAll().catch(tellStorage);
}

// Returns a function that has `work` done soon, but at most once in `ms`. Work that has become
// slow, as a very long reply's does, is done less often.
function throttled(work, ms) {
  let timer = null;
  let took = 0;
  const run = () => {
    const start = performance.now();
    timer = null;
    work();
    took = performance.now() - start;
  };
  return () => (timer = timer ?? setTimeout(run, Math.max(ms, REST_FACTOR * took)));
}

async function fill(conversation, message, signal) {
  const paint = throttled(() => conversation === current && showProgress(), PAINT_MS);
  const keep = throttled(() => message.finish || save(conversation), SAVE_MS);
  await receiveReply(message, history(conversation), signal, () => {
    paint();
    keep();
  });
  await save(conversation);
  replying.delete(conversation.id);
  showProgress();
  byId("announcer").textContent = message.error ?? "The reply has ended.";
}

// Gets a reply to `text`, which follows `parent`; or, with no text, to `parent` itself.
async function ask(parent, text) {
  const conversation = current;
  await stopReply(conversation.id);
  const question = text ? addMessage(conversation, parent, "user", text) : parent;
  const message = addMessage(conversation, question, "assistant");
  const controller = new AbortController();
  const done = fill(conversation, message, controller.signal);
  replying.set(conversation.id, { conversation, abort: () => controller.abort(), done });
  byId("announcer").textContent = "";
  window.history.replaceState(null, "", `#chat/${conversation.id}`);
  save(conversation);
  show(conversation);
  prompt.focus();
}

function send() {
  if (!prompt.value.trim() || replying.has(current.id)) return;
  ask(lastMessage(current), prompt.value);
  prompt.value = "";
  fitHeight(prompt);
}

function startAnew() {
  location.hash = "chat";
  setDrawer(false);
  show(newConversation());
  prompt.focus();
}

async function find(id) {
  const stored =
    replying.get(id)?.conversation ?? (await storage.loadConversation(id).catch(tellStorage));
  return stored ?? newConversation();
}

// With no id, a new one.
export async function openConversation(id) {
  if (id ? id !== current.id : current.updated) show(id ? await find(id) : newConversation());
  if (!matchMedia("(pointer: coarse)").matches) prompt.focus(); // a phone's keyboard would cover it
}

export function startChat() {
  startSidebar();
  byId("new-chat").onclick = startAnew;
  byId("stop").onclick = () => stopReply(current.id);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  onEnter(prompt, send);
  prompt.oninput = () => keepingEnd(() => fitHeight(prompt));
  byId("composer").onkeydown = scroller.onkeydown = (event) => {
    if (event.key === "Escape" && !event.target.closest(".editor")) stopReply(current.id);
  };
  storage.onChangeElsewhere(async (id) => {
    if (id === current.id && !replying.has(id)) show(await find(id));
    else listAll().catch(tellStorage);
  });
  show(current);
}
