"""V4.1's chat format, through the commands and the routes."""

import json

import pytest

from serving import CHAT, TOOLS, WEATHER, Server, user

BOS = "<｜begin▁of▁sentence｜>"
EFFORT = (
    "<｜System｜>Reasoning Effort: {} "
    "(range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)


@pytest.fixture(scope="module")
def model(root):
    return "-m", root / "models/tiny-v41"


@pytest.fixture(scope="module")
def served(rorqual, model):
    with Server(rorqual, *model) as running:
        yield running


@pytest.mark.parametrize(
    ("options", "front", "head"),
    [
        ((), "", "</think>"),
        (("--system", "Be brief."), "<｜System｜>Be brief.", "</think>"),
        (("--think",), EFFORT.format(75), "<think>"),
        (("--think", "--effort", 7), EFFORT.format(7), "<think>"),
    ],
)
def test_run_and_chat_give_the_model_this_prompt(rorqual, model, options, front, head):
    common = (*model, "--device=cpu", "-t1", "--temp=0", "-n6")
    raw = rorqual.run(
        "run", *common, "--raw", "-p", f"{BOS}{front}<｜User｜>Hi<｜Assistant｜>{head}"
    )
    length = raw.stderr.split("prompt ")[-1].split()[0]
    for done in (
        rorqual.run("run", *common, *options, "-p", "Hi"),
        rorqual.run("chat", *common, *options, input="Hi\n"),
    ):
        assert done.returncode == 0, done.stderr
        assert f"prompt {length} tokens" in done.stderr
        assert raw.stdout.split("</think>")[0].strip() in done.stdout + done.stderr


def test_the_architecture_settles_the_format(rorqual, model):
    assert "v4.1" in rorqual("info", *model).split("chat format")[1].splitlines()[0]
    assert "guessing" not in rorqual.run("run", *model, "-t1", "-n1", "-p", "Hi").stderr


def test_an_effort_out_of_range_is_refused(rorqual, model):
    assert "1 to 100" in rorqual.refusal("run", *model, "--effort=101", "-p", "Hi", status=2)


def test_the_server_thinks_at_high_effort_by_default(served):
    prompt = served.call("/apply-template", {"messages": [user("Hi")]})["prompt"]
    assert prompt == f"{BOS}{EFFORT.format(75)}<｜User｜>Hi<｜Assistant｜><think>"


def test_a_forced_call_comes_back_on_every_route(served):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo"]}, "days": {"const": 3}},
        "required": ["city", "days"],
    }
    name, arguments = WEATHER["name"], {"city": "Oslo", "days": 3}
    common = {"temperature": 0, "think": False, "max_tokens": 200, "parallel_tool_calls": False}

    tool = {"name": name, "parameters": schema}
    body = {"messages": [user("Oslo?")], "tools": [{"function": tool}], "tool_choice": "required"}
    call = served.call(CHAT, common | body)["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == (name, arguments)

    body |= {"tools": [{"name": name, "input_schema": schema}], "tool_choice": {"type": "any"}}
    block = served.call("/v1/messages", common | body)["content"][-1]
    assert (block["name"], block["input"]) == (name, arguments)

    group = {"type": "namespace", "name": "sky", "tools": [{"type": "function"} | tool]}
    choice = {"type": "function", "namespace": "sky", "name": name}
    body = {"input": "Oslo?", "tools": [group], "tool_choice": choice}
    item = served.call("/v1/responses", common | body)["output"][-1]
    assert (item["namespace"], item["name"]) == ("sky", name)
    assert json.loads(item["arguments"]) == arguments


def test_the_model_calls_a_tool_of_its_own_accord(served):
    answer = served.chat("What is the weather in Oslo?", tools=TOOLS, think=True, max_tokens=150)
    message = answer["choices"][0]["message"]
    assert message["reasoning_content"] and message["content"] is None
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    ]
