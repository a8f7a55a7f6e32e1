"""The part of the DeepSeek-V4 chat format that the demo model is trained on."""

import json
from dataclasses import dataclass, field
from typing import Any

BOS, EOS, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
USER, ASSISTANT, THINK, END_THINK = "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"
DSML = "｜DSML｜"
MARKERS = [USER, ASSISTANT, "<|EOT|>", THINK, END_THINK, DSML] + [
    f"<｜{name}｜>"
    for name in (
        "latest_reminder",
        "action",
        "query",
        "authority",
        "domain",
        "title",
        "read_url",
        "fim▁hole",
        "fim▁begin",
        "fim▁end",
    )
]


# The wording is part of the DeepSeek-V4 chat format.
TOOLS_PREAMBLE = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<{DSML}tool_calls>" block like the following:

<{DSML}tool_calls>
<{DSML}invoke name="$TOOL_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$TOOL_NAME2">
...
</{DSML}invoke>
</{DSML}tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by {THINK}), you MUST output your complete reasoning \
inside {THINK}...{END_THINK} BEFORE any tool calls or final response.

Otherwise, output directly after {END_THINK} with tool calls or final response.

### Available Tool Schemas

"""
TOOLS_CLOSING = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas "
    "to invoke tool calls.\n"
)

Call = tuple[str, dict[str, Any]]


@dataclass
class Turn:
    """A user message (or the results of the previous turn's calls) and the wanted answer."""

    skill: str
    user: str | list[str]
    thought: str
    answer: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Chat:
    turns: list[Turn]
    thinking: bool
    system: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)

    def pieces(self) -> list[tuple[str, str]]:
        """Alternating (prompt text, "prompt") and (answer text, skill), in the V4 format."""
        text, pieces = BOS + self.system, []
        if self.tools:
            schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.tools)
            text += "\n\n" + TOOLS_PREAMBLE + schemas + TOOLS_CLOSING
        for turn in self.turns:
            # Earlier turns lose their reasoning, unless the chat has tools.
            thinks = self.thinking and (bool(self.tools) or turn is self.turns[-1])
            user = (
                turn.user
                if isinstance(turn.user, str)
                else "\n\n".join(f"<tool_result>{result}</tool_result>" for result in turn.user)
            )
            pieces.append(
                (text + USER + user + ASSISTANT + (THINK if thinks else END_THINK), "prompt")
            )
            thought = turn.thought + END_THINK if thinks else ""
            pieces.append((thought + turn.answer + render_calls(turn.calls) + EOS, turn.skill))
            text = ""
        return pieces


def render_calls(calls: list[Call]) -> str:
    if not calls:
        return ""
    lines = ["", "", f"<{DSML}tool_calls>"]
    for name, arguments in calls:
        lines.append(f'<{DSML}invoke name="{name}">')
        for key, value in arguments.items():
            flag, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            lines.append(f'<{DSML}parameter name="{key}" string="{flag}">{text}</{DSML}parameter>')
        lines.append(f"</{DSML}invoke>")
    return "\n".join(lines + [f"</{DSML}tool_calls>"])
