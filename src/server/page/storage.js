// Conversations in the browser's IndexedDB. Their titles lie apart, so that listing them reads no
// messages.

const STORES = ["titles", "conversations"];
const otherTabs = new BroadcastChannel("rorqual");

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("rorqual", 1);
  request.onupgradeneeded = () =>
    STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// `work` gets the two stores, and returns the request whose result is wanted.
async function transact(mode, work) {
  const transaction = (await database).transaction(STORES, mode);
  const request = work(...STORES.map((name) => transaction.objectStore(name)));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

// The newest first.
export async function listConversations() {
  const titles = await transact("readonly", (titles) => titles.getAll());
  return titles.sort((a, b) => b.updated - a.updated);
}

export function loadConversation(id) {
  return transact("readonly", (titles, conversations) => conversations.get(id));
}

export async function saveConversation(conversation) {
  const { id, title, updated } = conversation;
  await transact("readwrite", (titles, conversations) => {
    titles.put({ id, title, updated });
    return conversations.put(conversation);
  });
  otherTabs.postMessage(id);
}

export async function deleteConversation(id) {
  await transact("readwrite", (titles, conversations) => {
    titles.delete(id);
    return conversations.delete(id);
  });
  otherTabs.postMessage(id);
}

// `listener` gets the id of each conversation that another tab saves or deletes.
export function onChangeElsewhere(listener) {
  otherTabs.onmessage = (event) => listener(event.data);
}
