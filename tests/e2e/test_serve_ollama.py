"""Ollama's protocol, through Ollama's own Python client."""

import json

import ollama
import pytest

from serving import TOOLS, Server, user

SUM, ANSWER = "What is 47 + 38?", "47 + 38 = 85."
GREEDY = {"model": "any:latest", "options": {"temperature": 0}}


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url, trust_env=False)


def chat(client, stream, **request):
    """The reply's message, and its last line."""
    reply = client.chat(stream=stream, **GREEDY | request)
    lines = list(reply) if stream else [reply]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    message = ollama.Message(
        role="assistant",
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or []],
    )
    return message, lines[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking_is_that_of_chat_completions(client, server, stream):
    messages = [user("What is the weather in Oslo?")]
    message, last = chat(client, stream, messages=messages, tools=TOOLS, think=True)
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Oslo"})
    assert message.thinking and last.done_reason == "stop" and last.model == "any:latest"

    messages += [message, {"role": "tool", "tool_name": "get_weather", "content": "Rain, 4 C"}]
    tools = [ollama.Tool(**tool).model_dump(exclude_none=True) for tool in TOOLS]
    sent = [ollama.Message(**dict(each)).model_dump(exclude_none=True) for each in messages]
    message, last = chat(client, stream, messages=messages, tools=TOOLS, think=True)
    same = server.chat(sent, tools=tools, think=True)
    assert message.content == same["choices"][0]["message"]["content"] != ""
    assert last.prompt_eval_count == same["usage"]["prompt_tokens"]
    assert last.eval_count == same["usage"]["completion_tokens"]
    assert last.total_duration >= last.eval_duration > 0


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"num_ctx": 2, "num_predict": 0, "mirostat": 0, "tfs_z": 1}, ANSWER, "stop"),
        ({"stop": [" ="]}, "47 + 38", "stop"),
        ({"num_predict": 1}, "4", "length"),
    ],
)
def test_options_are_read(client, options, content, reason):
    options = {"temperature": 0} | options
    message, last = chat(client, True, messages=[user(SUM)], think=False, options=options)
    assert (message.content, message.thinking, last.done_reason) == (content, "", reason)


def test_a_last_assistant_message_is_continued(client):
    messages = [{"role": "User", "content": SUM}, {"role": "assistant", "content": "47 + 38"}]
    assert chat(client, False, messages=messages, think=False)[0].content == " = 85."


def test_thinking_takes_a_level(client):
    def prompt_tokens(think):
        request = {"messages": [user(SUM)], "think": think, "options": {"num_predict": 1}}
        message, last = chat(client, False, **request)
        assert message.thinking
        return last.prompt_eval_count

    assert prompt_tokens(None) == prompt_tokens("low") < prompt_tokens("max")


@pytest.mark.parametrize("raw", [False, True])
def test_a_format_is_enforced(client, raw):
    schema = {"type": "object", "properties": {"sum": {"enum": [85]}}, "required": ["sum"]}
    request = GREEDY | {"prompt": SUM, "think": False, "raw": raw}
    assert json.loads(client.generate(format=schema, **request).response) == {"sum": 85}
    request["options"] = {"num_predict": 1}
    assert client.generate(format="json", **request).response.startswith("{")


@pytest.mark.parametrize("think", [False, True])
def test_generate_carries_a_conversation_in_its_context(client, server, think):
    request = GREEDY | {"think": think}
    *lines, last = client.generate(prompt=SUM, system="Be brief.", stream=True, **request)
    answer = "".join(line.response for line in lines)
    assert answer and any(line.thinking for line in lines) == think
    for system in (None, "Be very brief."):
        second = client.generate(prompt="Hello!", system=system, context=last.context, **request)
        messages = [
            {"role": "system", "content": system or "Be brief."},
            user(SUM),
            {"role": "assistant", "content": answer},
            user("Hello!"),
        ]
        want = server.call("/apply-template", {"messages": messages, "think": think})["prompt"]
        said = server.call("/detokenize", {"tokens": second.context})["prompt"]
        assert said.startswith(want.removesuffix("<think>")) and second.response in said


def test_a_raw_prompt_is_continued_with_its_scores(client, server):
    options = {"temperature": 0, "num_predict": 4}
    reply = client.generate("m", "It was", raw=True, options=options, logprobs=True, top_logprobs=2)
    request = {"prompt": "It was", "temperature": 0, "max_tokens": 4, "logprobs": 0}
    (same,) = server.call("/v1/completions", request)["choices"]
    assert reply.response == same["text"] and reply.context is None
    assert [score.logprob for score in reply.logprobs] == same["logprobs"]["token_logprobs"]
    assert all(len(score.top_logprobs) == 2 for score in reply.logprobs)


def test_an_empty_request_only_hears_that_the_model_is_there(client):
    assert client.generate("m").done_reason == "load"
    assert [line.done_reason for line in client.chat("m", [], stream=True)] == ["load"]
    assert client.generate("m", keep_alive=0).done_reason == "unload"


def test_a_stream_is_the_default_and_is_json_lines(server):
    with server.open("/api/generate", {"prompt": SUM, "options": {"num_predict": 2}}) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        assert [json.loads(line)["done"] for line in response][-2:] == [False, True]


def test_the_model_is_described(client, server):
    (listed,), (running,) = client.list().models, client.ps().models
    assert listed.model == running.model == server.call("/v1/models")["data"][0]["id"]
    assert listed.size == running.size > 10**7 and len(listed.digest) == 64
    assert (running.size_vram, running.context_length) == (0, 8192)
    shown = client.show(listed.model)
    assert shown.details == listed.details and shown.details.format == "safetensors"
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 8192
    assert {"tools", "thinking"} <= set(shown.capabilities)
    assert len(server.call("/api/version")["version"].split(".")) == 3


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/api/chat", "[", "body"),
        ("/api/chat", {"messages": [user(SUM)], "format": "yaml"}, '"format"'),
        ("/api/chat", {"messages": [user(SUM)], "options": {"mirostat": 2}}, '"mirostat"'),
        ("/api/chat", {"messages": [user(SUM)], "options": {"top_p": 2}}, '"top_p"'),
        ("/api/chat", {"messages": [user(SUM)], "think": "hard"}, "effort"),
        ("/api/generate", {"prompt": "1 " * 9000}, "exceeds the context length"),
        ("/api/generate", {"prompt": SUM, "suffix": "a"}, '"suffix"'),
        ("/api/generate", {"prompt": SUM, "raw": True, "system": "a"}, '"raw"'),
        ("/api/generate", {"prompt": SUM, "context": [-1]}, '"context"'),
        ("/api/generate", {"prompt": SUM, "context": [0]}, "an earlier reply"),
        ("/api/embed", {"input": SUM}, "no embeddings"),
    ],
)
def test_a_refusal_is_in_ollamas_form(server, path, body, words):
    error = server.call(path, body, 400)["error"]
    assert isinstance(error, str) and words in error


def test_the_client_hears_why_it_cannot_manage_models(client):
    for attempt in [
        lambda: client.pull("a"),
        lambda: client.push("a"),
        lambda: client.create("a", from_="b"),
        lambda: client.copy("a", "b"),
        lambda: client.delete("a"),
        lambda: client.embed("a", "text"),
    ]:
        with pytest.raises(ollama.ResponseError, match="^this server generates text with one"):
            attempt()


def test_the_client_hears_of_a_missing_key_and_of_a_stop_in_mid_stream(rorqual):
    with Server(rorqual, "--api-key=secret", "--grace=0") as server:
        with pytest.raises(ollama.ResponseError, match="^the API key is missing"):
            ollama.Client(server.url, trust_env=False).list()
        client = ollama.Client(server.url, headers={"x-api-key": "secret"}, trust_env=False)
        endless = {"type": "array", "minItems": 10**6}
        lines = client.generate("m", SUM, format=endless, think=False, stream=True)
        next(lines)
        server.process.terminate()
        with pytest.raises(ollama.ResponseError, match="shutting down"):
            list(lines)
