"""Several choices for one prompt, and content that must be one of a list or match a pattern."""

import json
import re

import openai
import pytest

from serving import CHAT, TOOLS, Server, user, wait_until

STORY = {"messages": [user("Tell me a story.")], "think": False, "max_tokens": 12, "seed": 7}
SUM = "What is 47 + 38?"


def contents(reply):
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_choices_differ_repeat_and_stream_alike(server):
    request = STORY | {"n": 3, "temperature": 2}
    reply = server.call(CHAT, request)
    openai.types.chat.ChatCompletion.model_validate(reply)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len(set(contents(reply))) == 3
    alone = server.call(CHAT, request | {"n": 1})
    assert contents(alone) == contents(reply)[:1]
    assert reply["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    assert reply["usage"]["completion_tokens"] > alone["usage"]["completion_tokens"]

    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    with client.chat.completions.stream(
        model="m", messages=request["messages"], n=3, extra_body=request
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices
    assert [choice.message.content for choice in streamed] == contents(reply)
    assert [choice.message.role for choice in streamed] == ["assistant"] * 3
    assert sum(chunk.choices[0].finish_reason is not None for chunk in chunks) == 3


def test_the_prompt_is_computed_once_for_all_choices(server):
    def computed():
        metrics = server.metrics()
        return metrics["prompt_tokens_total"] - metrics["cached_tokens_total"]

    before = computed()
    reply = server.chat("One prompt for many. " * 40, n=8, max_tokens=2, cache_salt="choices")
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert computed() - before == reply["usage"]["prompt_tokens"] + 7  # each takes the last token


def test_each_prompt_of_a_list_has_n_choices(server):
    request = {"prompt": ["It was", "She said"], "max_tokens": 4, "temperature": 0, "echo": True}
    alone = server.call("/v1/completions", request)
    reply = server.call("/v1/completions", request | {"n": 2})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    first, second = (choice["text"] for choice in alone["choices"])
    assert [choice["text"] for choice in reply["choices"]] == [first, first, second, second]
    assert reply["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]


@pytest.mark.parametrize("think", [False, True])
def test_every_choice_is_enforced(server, think):
    settings = {"tool_choice": "required", "think": think, "thinking_budget": 3, "max_tokens": 200}
    reply = server.chat("What is the weather in Paris?", n=2, tools=TOOLS, **settings)
    for choice in reply["choices"]:
        assert "city" in json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])


def test_each_choice_counts_as_a_request_and_all_end_with_their_client(rorqual):
    with Server(rorqual, "--parallel=2", "--queue=1") as server:
        assert server.call(CHAT, STORY | {"n": 4}, 400)["error"]["param"] == "n"
        with server.endless(n=2):
            wait_until(lambda: server.metrics()["requests_running"] == 2)
            server.call(CHAT, STORY | {"n": 2}, 429)
        wait_until(lambda: server.metrics()["requests_running"] == 0)
        assert len(server.call(CHAT, STORY | {"n": 3})["choices"]) == 3


ANSWERS = ["yes", 'yes, "sir"\n', " no", "\n\n", "<think>", "naïve 🐋", ""]
PATTERN = r"[A-Z]{2}-\d{3}|n/a"


@pytest.mark.parametrize(
    ("field", "fits"),
    [
        ({"structured_outputs": {"choice": ANSWERS}}, ANSWERS.__contains__),
        ({"guided_choice": ["yes", "no"], "stop": ["e", "o"]}, ["yes", "no"].__contains__),
        ({"structured_outputs": {"regex": PATTERN}}, re.compile(PATTERN).fullmatch),
        ({"guided_regex": "(?!a)[ab]{3}"}, re.compile("b[ab][ab]").fullmatch),
        ({"regex": "^(on|off)$"}, ["on", "off"].__contains__),
        ({"regex": "^$"}, "".__eq__),
        ({"json_schema": {"enum": [1, 2]}}, lambda text: json.loads(text) in (1, 2)),
        ({"guided_json": '{"const": [true]}'}, lambda text: json.loads(text) == [True]),
        ({"structured_outputs": {"json": {"const": 5}}}, lambda text: json.loads(text) == 5),
    ],
)
def test_other_servers_constraints_are_enforced_on_chat_and_raw_text(server, field, fits):
    settings = {"n": 4, "temperature": 3, "seed": 1, "max_tokens": 60} | field
    chat = server.chat(SUM, **settings)
    raw = server.call("/v1/completions", {"prompt": SUM} | settings)
    assert {choice["finish_reason"] for choice in chat["choices"] + raw["choices"]} == {"stop"}
    for text in contents(chat) + [choice["text"] for choice in raw["choices"]]:
        assert fits(text), text


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_choice_comes_back_byte_for_byte(server, answer):
    reply = server.chat(SUM, guided_choice=[answer], think=True, thinking_budget=2)
    assert contents(reply) == [answer]
