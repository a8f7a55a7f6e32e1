// One message on the screen.

import { button, copyButton, element, fitHeight, onEnter, setText } from "./dom.js";
import { markdownIn } from "./markdown.js";
import { duration, number, rate } from "./units.js";

// `versions` has the `count` of them, the one `chosen`, and a function to `choose` another.
function versionSwitch({ count, chosen, choose }) {
  const step = (label, ariaLabel, to) =>
    button(label, () => choose(to), { ariaLabel, disabled: to < 0 || to >= count });
  return (
    count > 1 &&
    element(
      "span",
      { className: "versions" },
      step("‹", "Previous version", chosen - 1),
      `${chosen + 1} / ${count}`,
      step("›", "Next version", chosen + 1),
    )
  );
}

function openEditor(article, text, onEdit) {
  const textarea = element("textarea", { value: text, ariaLabel: "Edited message" });
  const submit = () => textarea.value.trim() && onEdit(textarea.value);
  const cancel = () => {
    editor.replaceWith(article);
    article.querySelector(".edit").focus();
  };
  const buttons = [
    button("Cancel", cancel, { className: "" }),
    button("Send", submit, { className: "primary" }),
  ];
  const editor = element(
    "div",
    { className: "editor" },
    textarea,
    element("div", { className: "buttons" }, ...buttons),
  );
  textarea.oninput = () => fitHeight(textarea);
  editor.onkeydown = (event) => event.key === "Escape" && cancel();
  onEnter(textarea, submit);
  article.replaceWith(editor);
  fitHeight(textarea);
  textarea.focus();
}

export function userMessage(message, versions, onEdit) {
  const edit = button("Edit", () => openEditor(article, message.content, onEdit), {
    className: "quiet edit",
  });
  const article = element(
    "article",
    { className: "user", ariaLabel: "You" },
    element("p", { className: "plain" }, message.content),
    element(
      "footer",
      {},
      versionSwitch(versions),
      copyButton(() => message.content),
      edit,
    ),
  );
  return article;
}

function summaryOf({ finish, timings }) {
  const ending = { length: "Cut off at the limit", stopped: "Stopped", undefined: "Unfinished" }[
    finish
  ];
  const counts = timings && [
    `${number(timings.predicted_n)} tokens`,
    `${rate(timings.predicted_per_second)} tokens/s`,
    `prompt ${number(timings.cache_n + timings.prompt_n)} (${number(timings.cache_n)} cached)`,
  ];
  return [ending, ...(counts ?? [])].filter(Boolean).join(" · ");
}

// Returns the `article`, and a function to `update` it as the message grows.
export function assistantMessage(message, versions, onRetry) {
  const label = element("summary");
  const thoughts = element("div", { className: "markdown" });
  const reasoning = element("details", { className: "reasoning" }, label, thoughts);
  const answer = element("div", { className: "markdown answer" });
  const error = element("p", { className: "error" });
  const summary = element("span", { className: "summary" });
  const actions = [
    versionSwitch(versions),
    copyButton(() => message.content),
    button("Retry", onRetry),
  ];
  const footer = element("footer", {}, ...actions, summary);
  const article = element(
    "article",
    { className: "assistant", ariaLabel: "Model" },
    reasoning,
    answer,
    error,
    footer,
  );

  const showThoughts = markdownIn(thoughts);
  const showAnswer = markdownIn(answer);
  reasoning.ontoggle = () => showThoughts(message.reasoning);
  const update = (growing) => {
    const thinking = growing && !message.content;
    reasoning.hidden = !message.reasoning;
    setText(
      label,
      thinking ? "Thinking…" : `Thought for ${duration(message.thinkingSeconds ?? 0)}`,
    );
    if (reasoning.open) showThoughts(message.reasoning);
    showAnswer(message.content);
    error.hidden = !message.error;
    setText(error, message.error ? `The reply failed: ${message.error}` : "");
    setText(summary, summaryOf(message));
    article.setAttribute("aria-busy", growing);
  };
  return { article, update };
}
