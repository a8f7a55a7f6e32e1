// Getting a reply from the server into a message.

import { streamChat } from "./server.js";
import { chatRequest } from "./settings.js";

// Calls `onGrowth` whenever `message` has changed. It ends with a `finish`: one of the server's, or
// "stopped", or "error" with an `error`.
export async function receiveReply(message, history, signal, onGrowth) {
  let thinkingSince = null;
  try {
    for await (const chunk of streamChat(chatRequest(history), signal)) {
      const { delta, finish_reason: finish } = chunk.choices[0];
      if (delta.reasoning_content) {
        thinkingSince = thinkingSince ?? performance.now();
        message.reasoning += delta.reasoning_content;
        message.thinkingSeconds = (performance.now() - thinkingSince) / 1000;
      }
      message.content += delta.content ?? "";
      if (finish) Object.assign(message, { finish, timings: chunk.timings });
      onGrowth();
    }
  } catch (error) {
    Object.assign(
      message,
      signal.aborted ? { finish: "stopped" } : { finish: "error", error: error.message },
    );
  }
}
