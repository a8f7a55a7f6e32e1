"""Enforced output. The demo model knows no JSON, so whatever fits is the server's doing."""

import datetime
import enum
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from serving import CHAT, TOOLS, user

Short = Annotated[str, pydantic.Field(min_length=1, max_length=6)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'grün "hell"'


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0.5, lt=80)


class Owner(pydantic.BaseModel):
    name: Short
    born: datetime.date
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-\d{3}$")
    colour: Colour | None
    place: tuple[bool, Short]
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        min_length=1, max_length=2
    )
    friends: list["Owner"] = pydantic.Field(default=[], max_length=0)


ZOD_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "tag": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "mode": {"type": "string", "enum": ["a", "b"]},
        "version": {"type": "number", "const": 2},
    },
    "required": ["count", "tag", "mode", "version"],
    "additionalProperties": False,
}
Digit = Annotated[int, pydantic.Field(ge=0, le=3)]


class Job(pydantic.BaseModel):
    path: Annotated[pathlib.Path, pydantic.Field(max_length=4)]
    cores: set[Digit] = pydantic.Field(min_length=4)
    wait: datetime.timedelta
    size: int = pydantic.Field(multiple_of=8, gt=0, lt=100)


COMBINED_SCHEMA = {
    "allOf": [{"required": ["day"]}, {"minProperties": 3, "maxProperties": 3}],
    "properties": {"day": {"type": "string", "format": "date", "pattern": "^20..-02"}},
    "patternProperties": {"^x[ab]$": {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}},
    "additionalProperties": False,
}
SCHEMAS = {
    "pydantic": Owner.model_json_schema(),
    "sets and paths": Job.model_json_schema(),
    "zod": ZOD_SCHEMA,
    "combined": COMBINED_SCHEMA,
}


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("source", SCHEMAS)
def test_a_reply_fits_its_schema(server, source, think):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": SCHEMAS[source]},
    }
    for seed in range(3):
        reply = server.chat(
            "Hello!",
            response_format=response_format,
            think=think,
            thinking_token_budget=8,
            temperature=2,
            stop=['"', "}"],
            seed=seed,
        )
        (choice,) = reply["choices"]
        assert choice["finish_reason"] == "stop"
        value = json.loads(choice["message"]["content"])
        jsonschema.validate(value, SCHEMAS[source], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("think", [False, True])
def test_a_forced_call_has_arguments_that_fit(server, think):
    tools = [*TOOLS, {"type": "function", "function": {"name": "put", "parameters": ZOD_SCHEMA}}]
    choice = {"type": "function", "function": {"name": "put"}}
    for seed in range(3):
        reply = server.chat(
            "Hello!",
            tools=tools,
            tool_choice=choice,
            think=think,
            thinking_token_budget=8,
            temperature=1,
            seed=seed,
        )
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert (reply["choices"][0]["finish_reason"], call["function"]["name"]) == (
            "tool_calls",
            "put",
        )
        jsonschema.validate(json.loads(call["function"]["arguments"]), ZOD_SCHEMA)


def test_the_other_protocols_enforce_too(server):
    schema_format = {"type": "json_schema", "schema": ZOD_SCHEMA}
    settings = {"seed": 0, "think": False}
    reply = server.call(
        "/v1/responses", {"input": "Hello!", "text": {"format": schema_format}} | settings
    )
    jsonschema.validate(json.loads(reply["output"][0]["content"][0]["text"]), ZOD_SCHEMA)

    body = {"messages": [user("Hello!")]} | settings
    reply = server.call("/v1/messages", body | {"output_config": {"format": schema_format}})
    jsonschema.validate(json.loads(reply["content"][0]["text"]), ZOD_SCHEMA)
    tools = [{"name": "put", "input_schema": ZOD_SCHEMA}]
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    (call,) = server.call("/v1/messages", body | {"tools": tools, "tool_choice": any_one})[
        "content"
    ]
    jsonschema.validate(call["input"], ZOD_SCHEMA)


def test_eos_is_barred_until_the_object_is_whole(server):
    braces = [server.call("/tokenize", {"prompt": brace})["tokens"][0] for brace in "{}"]
    eager = {1: 100} | dict.fromkeys(braces, 50)
    reply = server.chat("Hello!", response_format={"type": "json_object"}, logit_bias=eager)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {}


def test_a_keyword_is_refused_only_in_a_strict_tool(server):
    function = {"name": "f", "parameters": {"properties": {"n": {"multipleOf": 0.1}}}}
    server.chat("Hello!", tools=[{"function": function}], max_tokens=1)
    server.chat("Hello!", tools=[{"function": function}], tool_choice="required", max_tokens=1)
    body = {"messages": [user("Hello!")], "tools": [{"function": function | {"strict": True}}]}
    assert '"multipleOf"' in server.call(CHAT, body, 400)["error"]["message"]


def test_a_budget_ends_the_reasoning_and_an_answer_follows(server):
    reply = server.chat(
        "What is 478 + 256?", thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=40
    )
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5 + 1
    assert reply["choices"][0]["message"]["content"]
