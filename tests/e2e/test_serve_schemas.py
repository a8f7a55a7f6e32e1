"""Every reply and event fits the SDKs' own types, and OpenAI's published schema.

The schema is openapi.json of https://github.com/openai/openai-openapi, kept outside the
repository as openai/openapi.json.
"""

import json
import signal

import anthropic
import jsonschema
import openai
import pytest
from openai.pagination import SyncPage
from pydantic import TypeAdapter

from serving import CHAT, TOOLS, WEATHER, Server, events, user

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
SUM, OSLO = [user("What is 47 + 38?")], [user("What is the weather in Oslo?")]
FUNCTION = {"type": "function"} | WEATHER
CUSTOM = {"type": "custom", "name": "get_weather"}
CHAT_CUSTOM = {"type": "custom", "custom": {"name": "get_weather"}}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION]}
GROUP = {"type": "namespace", "name": "travel", "tools": [FUNCTION]}
ANTHROPIC_TOOLS = [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]

REQUESTS = [
    (CHAT, {"messages": SUM, "logprobs": True, "top_logprobs": 2}),
    (CHAT, {"messages": OSLO, "tools": TOOLS, "stream_options": {"include_usage": True}}),
    (CHAT, {"messages": OSLO, "tools": [CHAT_CUSTOM], "tool_choice": CHAT_CUSTOM, "think": False}),
    (CHAT, {"messages": SUM, "max_tokens": 3}),
    (COMPLETIONS, {"prompt": ["It was", "She"], "logprobs": 2, "max_tokens": 4}),
    (COMPLETIONS, {"prompt": "It was", "max_tokens": 4, "stream_options": {"include_usage": True}}),
    (RESPONSES, {"input": SUM, "reasoning": {"summary": "auto"}, "metadata": {"a": "b"}}),
    (
        RESPONSES,
        {
            "input": OSLO,
            "tools": [FUNCTION, {"type": "function", "name": "rest"}],
            "tool_choice": ALLOWED,
        },
    ),
    (RESPONSES, {"input": OSLO, "tools": [GROUP], "tool_choice": "required", "think": False}),
    (RESPONSES, {"input": OSLO, "tools": [CUSTOM], "tool_choice": CUSTOM, "think": False}),
    (RESPONSES, {"input": SUM, "instructions": "Be brief.", "max_output_tokens": 3}),
    (MESSAGES, {"messages": SUM, "stop_sequences": ["="]}),
    (MESSAGES, {"messages": OSLO, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}),
    (MESSAGES, {"messages": SUM, "max_tokens": 3}),
]

# For each kind of value: the SDK's type, and the schema's name.
WHOLE = {
    CHAT: (openai.types.chat.ChatCompletion, "CreateChatCompletionResponse"),
    COMPLETIONS: (openai.types.Completion, "CreateCompletionResponse"),
    RESPONSES: (openai.types.responses.Response, "Response"),
    MESSAGES: (anthropic.types.Message, None),
}
EVENT = {
    CHAT: (openai.types.chat.ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    COMPLETIONS: WHOLE[COMPLETIONS],
    RESPONSES: (openai.types.responses.ResponseStreamEvent, "ResponseStreamEvent"),
    MESSAGES: (anthropic.types.RawMessageStreamEvent, None),
}
OPENAI_ERROR = (openai.types.ErrorObject, "Error")
ANTHROPIC_ERROR = (anthropic.types.ErrorResponse, None)


def replies(server):
    for path, request in REQUESTS:
        request = {"temperature": 0, "max_tokens": 200} | request
        yield WHOLE[path], [server.call(path, request)]
        heard = server.stream(path, request)
        if path == COMPLETIONS:  # its one type has no finish for a choice that goes on
            for choice in (choice for event in heard for choice in event["choices"]):
                choice["finish_reason"] = choice["finish_reason"] or "stop"
        yield EVENT[path], heard
    models = server.call("/v1/models")
    yield (openai.types.Model, "Model"), models["data"]
    yield (anthropic.types.ModelInfo, None), models["data"]
    yield (SyncPage[openai.types.Model], "ListModelsResponse"), [models]
    count = server.call(f"{MESSAGES}/count_tokens", {"messages": SUM})
    yield (anthropic.types.MessageTokensCount, None), [count]
    for body in [{}, {"messages": [user("1" * 9000)]}]:
        yield OPENAI_ERROR, [server.call(CHAT, body, 400)["error"]]
        yield ANTHROPIC_ERROR, [server.call(MESSAGES, body, 400)]


def beats_and_failures(rorqual):
    """Streams that wait in the queue until the server stops."""
    limits = ["--parallel=1", "--keep-alive=0.02", "--grace=0", "-c1M"]
    with Server(rorqual, *limits) as server, server.endless():
        body = {"messages": SUM, "input": SUM, "stream": True}
        streams = {path: server.open(path, body) for path in [CHAT, RESPONSES, MESSAGES]}
        for path, stream in streams.items():
            yield EVENT[path], [next(events(stream)) for _ in range(4)]
        server.process.send_signal(signal.SIGTERM)
        last = {}
        for path, stream in streams.items():
            with stream:
                last[path] = list(events(stream))[-1]
        server.process.wait()
    assert last[RESPONSES]["type"] == "response.failed"
    yield EVENT[RESPONSES], [last[RESPONSES]]
    yield OPENAI_ERROR, [last[CHAT]["error"]]
    yield ANTHROPIC_ERROR, [last[MESSAGES]]


@pytest.fixture(scope="module")
def samples(rorqual, server):
    return [*replies(server), *beats_and_failures(rorqual)]


def test_the_samples_have_every_kind_of_event(samples):
    types = {value.get("type") or "" for _, values in samples for value in values}
    assert len({name for name in types if name.startswith("response.")}) == 21


def test_the_sdks_types_take_them(samples):
    for (sdk_type, _), values in samples:
        adapter = TypeAdapter(sdk_type)
        for value in values:
            adapter.validate_json(json.dumps(value), strict=True)


def with_nulls(schema):
    """OpenAPI's `nullable`, in JSON Schema's words."""
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


def test_openais_schema_takes_them(samples, outside_fixture):
    text = outside_fixture("openai/openapi.json").read_bytes()
    components = json.loads(text, object_hook=with_nulls)["components"]
    for (_, name), values in samples:
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        for value in values if name else []:
            errors = jsonschema.Draft202012Validator(schema).iter_errors(value)
            assert not (error := jsonschema.exceptions.best_match(errors)), error.message
