// Calls to the server that this page came from.

import { keyHeader } from "./key.js";

// A failure is an Error in the server's own words, with the HTTP `status` if there was one.
async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: keyHeader() }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are no JSON
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path) {
  return (await call(path)).json();
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

// The chunks of a chat completion, as they come.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  for await (const line of lines(
    await call("v1/chat/completions", { method: "POST", body, signal }),
  )) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("the connection was lost before the reply ended");
}
