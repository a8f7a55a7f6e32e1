"""The Jinja template that `convert` writes for other engines."""

import contextlib
import json

import gguf
import pytest

jinja2 = pytest.importorskip("jinja2")

# The engine deals with these before or after it renders a template.
ENGINES_WORK = {
    "results-sorted-by-call-order",
    "results-around-user-text-and-unknown-id",
    "assistant-prefix",
    "format-json-object",
    "arguments-forms",
    "images-in-sorted-results",
}


@pytest.fixture(scope="module")
def templates(rorqual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    rorqual("synth", "tiny:official", "--layers", 1, "-o", folder / "source")
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    found = {}
    for revision in ("preview", "0731", "v4.1"):
        path = folder / f"{revision}.gguf"
        rorqual(
            "convert", folder / "source", "--quant=mxfp4", "--chat-revision", revision, "-o", path
        )
        text = gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents()
        found[revision] = environment.from_string(text)
    return found


def test_a_short_chat(templates):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert templates["preview"].render(messages=messages, add_generation_prompt=True) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello"
        "<｜end▁of▁sentence｜><｜User｜>Why?<｜Assistant｜></think>"
    )


@pytest.mark.parametrize(
    ("folder", "revision", "count"), [(".", "preview", 30), ("v41", "v4.1", 25)]
)
def test_prompts_equal_those_of_deepseeks_encoder(templates, root, folder, revision, count):
    cases = json.loads((root / "tests/data" / folder / "prompts.json").read_text())
    cases = [case for case in cases if case["name"] not in ENGINES_WORK]
    assert len(cases) == count
    for case in cases:
        request = case["request"]
        for message in request["messages"]:
            for call in message.get("tool_calls") or []:
                with contextlib.suppress(ValueError):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if request.get("tool_choice") == "none":
            del request["tools"]
        if "response_format" in request:
            request["response_format"] = request["response_format"]["json_schema"]["schema"]
        prompt = templates[case.get("revision", revision)].render(
            **request, enable_thinking=case["thinking"], add_generation_prompt=True
        )
        assert prompt == case.get("prompt_without_vision", case["prompt"]), case["name"]
