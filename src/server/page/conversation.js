// A conversation, as plain data. It is a tree, since an edit or a retry adds a version beside the
// old one and destroys nothing. Messages lie in one list and name each other by index; the first is
// the root, which has no text.

export function newConversation() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { id, title: "", updated: 0, messages: [{ index: 0, next: [], chosen: 0 }] };
}

export const parentOf = (conversation, message) => conversation.messages[message.parent];

// The versions that are chosen, in order.
export function thread(conversation) {
  const path = [];
  for (let at = conversation.messages[0]; at.next.length; ) {
    at = conversation.messages[at.next[at.chosen]];
    path.push(at);
  }
  return path;
}

export const lastMessage = (conversation) => thread(conversation).pop() ?? conversation.messages[0];

// Adds a message after `parent`, and chooses it over any that were there.
export function addMessage(conversation, parent, role, content = "") {
  const index = conversation.messages.length;
  const message = {
    index,
    parent: parent.index,
    next: [],
    chosen: 0,
    role,
    content,
    reasoning: "",
  };
  conversation.messages.push(message);
  parent.chosen = parent.next.push(index) - 1;
  conversation.updated = Date.now();
  if (parent.index === 0)
    conversation.title = [...content.trim().slice(0, 200)].slice(0, 80).join("");
  return message;
}

// What the server is sent. A reply that never came to its answer is left out.
export function history(conversation) {
  return thread(conversation)
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({
      role,
      content,
      reasoning_content: reasoning || undefined,
    }));
}
