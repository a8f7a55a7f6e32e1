"""The log: what each line tells, and above all why a prompt's cache was lost."""

import json
import re
from datetime import datetime

import pytest

from serving import CHAT, TOOLS, Server, user

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
PROSE = "It is a truth that she said, and he did not know what to think of it. "
CLOCK = {"type": "function", "function": {"name": "get_time"}}


def system(text):
    return {"role": "system", "content": text}


def assistant(text, **members):
    return {"role": "assistant", "content": text} | members


@pytest.fixture(scope="module")
def logger(rorqual):
    with Server(rorqual, "--log-format=json", "--draft=none") as server:
        yield server


def logged(server, body, path=CHAT):
    """The reply, and the request's line of JSON."""
    with server.open(path, {"max_tokens": 1, "temperature": 0, "think": False} | body) as response:
        reply, request = json.load(response), response.headers["X-Request-Id"]
    return reply, json.loads(server.expect(f'.*"event":"request".*"id":"{request}".*')[0])


def test_a_line_has_the_id_that_the_reply_has(server):
    with server.open(CHAT, {"messages": [user("Hello!")], "max_tokens": 2}) as response:
        request = response.headers["X-Request-Id"]
        assert json.load(response)["id"] == f"chatcmpl-{request}"
        assert response.headers["Request-Id"] == request
    line = server.expect(f"^{STAMP} {request} (.*)")[1]
    assert re.match(rf"127.0.0.1 POST {CHAT} 200 \d+ ms: prompt .*generated 2.*finish length", line)


@pytest.mark.parametrize(
    "path, body, told",
    [
        ("/v1/embeddings?key=secret", {}, "POST /v1/embeddings 404 .*: there is no route"),
        ("/a%1B%0Ab", None, r"GET /a\?\?b 404 "),
        (CHAT, {"messages": [user("secret")], "top_p": 7}, '400 .*: "top_p" must be'),
        (CHAT, b'{"messages": secret', "400 .*: the request's body is not valid JSON"),
        (CHAT, {"messages": [user("secret " * 9000)]}, r"400 .*too long: \d+ tokens, .* 8192"),
    ],
    ids=["route", "controls", "field", "syntax", "length"],
)
def test_a_refusal_is_told_with_its_reason_and_no_text(server, path, body, told):
    with server.open(path, body) as response:
        line = server.expect(f"{response.headers['X-Request-Id']} .*")[0]
    assert re.search(told, line) and "secret" not in line


def test_every_line_is_json_from_the_start_to_a_failure(rorqual, logger):
    _, line = logged(logger, {"messages": [user("Hello!")]})
    assert (line["status"], line["finish"], line["generated_tokens"]) == (200, "length", 1)
    assert (line["method"], line["path"], line["client"]) == ("POST", CHAT, "127.0.0.1")
    assert "no route" in logged(logger, {}, '/"%FF\\')[1]["error"]
    failure = rorqual.refusal("serve", "--log-format=json", "--port=0", "-m", "/no/such\nmodel")
    for text in logger.log + failure.splitlines():
        assert datetime.strptime(json.loads(text)["time"], "%Y-%m-%dT%H:%M:%S.%fZ")
    assert "/no/such\nmodel" in json.loads(failure.splitlines()[-1])["message"]


def test_dropped_tools_are_named(logger):
    tools = [{"type": "web_search"}, {"type": "function", "name": "f"}, {"type": "file_search"}]
    _, line = logged(logger, {"input": "Hello!", "tools": tools}, "/v1/responses")
    assert line["dropped_tools"] == "web_search, file_search"
    assert line["message"].endswith("; dropped tools: web_search, file_search")


TURNS = [
    user("Hello!"),
    assistant("Hello."),
    user("secret " + PROSE),
    assistant("Yes."),
    user(PROSE),
]
TALK = [system("Be brief."), *TURNS]


def with_message(number, message):
    return {"messages": [*TALK[: number - 1], message, *TALK[number:]]}


@pytest.mark.parametrize(
    "before, after, part, words",
    [
        ({"think": True}, {"think": True, "reasoning_effort": "max"}, "effort", "the effort"),
        ({}, with_message(1, system("Be kind.")), "system", "the system text"),
        ({}, with_message(4, user("No. " + PROSE)), "message", "message 4 (user)"),
        ({}, with_message(3, assistant("Hi.")), "message", "message 3 (assistant)"),
        ({}, {"response_format": {"type": "json_object"}}, "format", "the response format"),
        (
            {"tools": TOOLS},
            {"tools": [CLOCK, *TOOLS]},
            "tools",
            'the tools (2, were 1), starting with "get_time"',
        ),
    ],
    ids=["effort", "system", "user", "assistant", "format", "tools"],
)
def test_a_change_is_found(logger, request, before, after, part, words):
    """The token is the first in which the two prompts differ."""
    common = {"messages": TALK, "think": False, "cache_salt": request.node.name}
    bodies = [common | before, common | after]
    (_, first), (_, second) = (logged(logger, body) for body in bodies)
    old, new = (
        logger.call("/tokenize", logger.call("/apply-template", body))["tokens"] for body in bodies
    )
    token = next(i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    miss = second["cache_miss"]
    assert (miss["cause"], miss["part"], miss["token"]) == ("changed", part, token)
    told = f"the prompt differs from request {first['id'][:8]} at token {token}, in {words}"
    assert told in second["message"] and "secret" not in json.dumps(second)
    assert first["cache_miss"]["cause"] == "new"


def test_clients_are_not_told_where_prompts_differ(logger):
    _, line = logged(logger, {"messages": TALK, "cache_salt": "private"})
    shown = [r for r in logger.call("/status")["recent"] if line["id"].startswith(r["id"])]
    assert "cache_miss" in line and "cache_miss" not in shown[0]


def test_messages_have_the_numbers_of_the_clients_list(logger):
    for text in ("Yes. ", "No. "):
        messages = [*TURNS[:2], user(text + PROSE)]
        body = {"system": "Be brief.", "messages": messages, "cache_salt": "numbers"}
        _, line = logged(logger, body, "/v1/messages")
    assert line["cache_miss"]["message"] == 3


def test_a_conversation_that_only_grows_needs_no_explaining(logger):
    messages = [user("What is 47 + 38?")]
    for turn in range(3):
        reply, line = logged(
            logger, {"messages": messages, "max_tokens": 40, "cache_salt": "grows"}
        )
        assert not turn or (line["cached_tokens"] and "cache_miss" not in line)
        messages += [reply["choices"][0]["message"], user(f"Repeat after me: {PROSE}")]


def test_an_eviction_is_told(rorqual):
    with Server(rorqual, "--log-format=json", "-c256", "--cache-tokens=1", "--parallel=1") as small:
        kept = {"messages": [user(PROSE * 2)]}
        _, first = logged(small, kept)
        pages = int(small.metrics()["pages_free"] + small.metrics()["pages_cached"])
        for other in range(pages):
            logged(small, {"prompt": [other + 3]}, "/v1/completions")
        _, again = logged(small, kept)
    assert again["cache_miss"]["cause"] == "evicted"
    assert f"{first['prompt_tokens']}, which request {first['id'][:8]} had" in again["message"]
