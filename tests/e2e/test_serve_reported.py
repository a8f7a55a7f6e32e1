"""Requests that other servers were reported to get wrong, and those of clients' libraries."""

import json
from pathlib import Path

import pytest

from serving import CHAT

DATA = Path(__file__).resolve().parents[1] / "data"
# A case with an `output` needs a scripted model, which tests/server/test_answers.c has.
CASES = [c for c in json.loads((DATA / "requests.json").read_bytes())["cases"] if "output" not in c]
ABSENT = object()


def ask(server, path, request):
    return server.call(path, request and {"temperature": 0, "max_tokens": 200} | request)


def calls_in(reply):
    """The name and arguments of each, in any protocol."""
    if "choices" in reply:
        calls = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls", [])]
    else:
        calls = [item for item in reply.get("output", reply.get("content")) if "name" in item]
    return [
        {"name": c["name"], "arguments": c["input"] if "input" in c else json.loads(c["arguments"])}
        for c in calls
    ]


def member_of(value, path):
    for key in path.split("."):
        value = value[int(key)] if key.isdigit() else value.get(key, ABSENT)
    return value


def prompt_of(reply):
    """Its text, or on a route that gives none, its length."""
    return reply["prompt"] if "prompt" in reply else reply["usage"]["input_tokens"]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_a_reported_fault_is_absent(server, case):
    path = case["path"]
    reply = ask(server, path, case.get("request"))
    (check,) = case.keys() - {"kind", "name", "path", "request"}
    want = case[check]
    if check == "content":
        assert reply["choices"][0]["message"]["content"] == want
    elif check == "calls":
        assert calls_in(reply) == want
    elif check == "called":
        assert [call["name"] for call in calls_in(reply)] == want
    elif check == "same_prompt_as":
        assert prompt_of(reply) == prompt_of(ask(server, path, want))
    elif check == "longer_prompt_than":
        assert prompt_of(reply) >= prompt_of(ask(server, path, want)) + 10
    elif check == "has":
        assert all(member_of(reply, member) is not ABSENT for member in want)
    else:
        assert check == "streams_summary"
        assert_streams_summary(server.stream(path, case["request"] | {"temperature": 0}))


def assert_streams_summary(heard):
    item = heard[-1]["response"]["output"][0]
    added, *deltas, text, part = [event for event in heard if "summary_index" in event]
    assert [
        event["type"].removeprefix("response.reasoning_summary_")
        for event in [added, *deltas, text, part]
    ] == ["part.added", *["text.delta"] * len(deltas), "text.done", "part.done"]
    assert {event["item_id"] for event in [added, *deltas, text, part]} == {item["id"]}
    assert "".join(event["delta"] for event in deltas) == text["text"] != ""
    assert item["summary"] == [part["part"]] == [{"type": "summary_text", "text": text["text"]}]


def client_request(name):
    return json.loads((DATA / "clients" / f"{name}.json").read_bytes())


@pytest.mark.parametrize(
    ("name", "path", "member", "want"),
    [
        ("forced-tool-format-path", CHAT, "object", "chat.completion"),
        ("forced-tool-uniqueItems", CHAT, "object", "chat.completion"),
        ("max-tokens-minus-1", CHAT, "choices.0.message.content", "47 + 38 = 85."),
        ("n-2", CHAT, "choices.1.message.content", "47 + 38 = 85."),
        ("n-predict-ignored", "/v1/completions", "usage.completion_tokens", 3),
        ("no-v1-prefix", "/chat/completions", "usage.completion_tokens", 9),
        ("messages-thinks-unasked", "/v1/messages", "content.0.text", "47 + 38 = 85."),
        (
            "responses-usage-lacks-cache-write-tokens",
            "/v1/responses",
            "usage.input_tokens_details.cache_write_tokens",
            0,
        ),
    ],
)
def test_a_clients_request_is_served(server, name, path, member, want):
    assert member_of(server.call(path, client_request(name) | {"temperature": 0}), member) == want


@pytest.mark.parametrize(
    ("name", "path", "field"),
    [
        ("grammar", CHAT, "grammar"),
        ("previous-response-id", "/v1/responses", "previous_response_id"),
        ("suffix", "/v1/completions", "suffix"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, name, path, field):
    error = server.call(path, client_request(name), 400)["error"]
    assert error["param"] == field and f'"{field}"' in error["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(server, path, mode):
    (request,) = [case["request"] for case in CASES if case["name"] == "allowed_tools"]
    choice = {"mode": mode, "tools": request["tool_choice"]["allowed_tools"]["tools"]}
    if path == CHAT:
        request = request | {"tool_choice": {"type": "allowed_tools", "allowed_tools": choice}}
    else:
        tools = [{"type": "function"} | tool["function"] for tool in request["tools"]]
        choice |= {"type": "allowed_tools", "tools": [{"type": "function", "name": "get_time"}]}
        request = request | {"input": request["messages"], "tools": tools, "tool_choice": choice}
    assert [call["name"] for call in calls_in(ask(server, path, request))] == ["get_time"]
