"""The four protocols, through the real SDKs where there is one."""

import json
import math
import shutil

import anthropic
import openai
import pytest

from serving import CHAT, TOOLS, WEATHER, Server, events, user, wait_until

QUESTION = "What is the weather in Paris for the next 3 days?"
ARGUMENTS = {"city": "Paris", "days": 3}
RESULT = '{"temperature": 21, "sky": "sunny"}'
ANSWER = "It is sunny and 21 degrees in Paris."


@pytest.fixture(scope="module")
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def test_a_streamed_tool_loop_over_chat_completions(openai_client):
    def turn(messages):
        tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
        with openai_client.chat.completions.stream(
            model="any",
            messages=messages,
            tools=tools,
            temperature=0,
            stream_options={"include_usage": True},
        ) as stream:
            return stream.get_final_completion()

    first = turn([user(QUESTION)])
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (first.model, first.choices[0].finish_reason) == ("any", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", ARGUMENTS)
    assert message.reasoning_content and first.usage.completion_tokens_details.reasoning_tokens

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = turn([user(QUESTION), message.model_dump(), result])
    assert second.choices[0].message.content == ANSWER
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_streamed_tool_loop_over_messages(anthropic_client):
    settings = {
        "model": "any",
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "get_weather", "input_schema": WEATHER["parameters"]}],
    }

    def turn(messages):
        with anthropic_client.messages.stream(
            messages=messages, max_tokens=32000, extra_body={"temperature": 0}, **settings
        ) as stream:
            return stream.get_final_message()

    first = turn([user(QUESTION)])
    thinking, call = first.content
    assert thinking.thinking and thinking.signature
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", ARGUMENTS)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [user(QUESTION), {"role": "assistant", "content": first.content}, user([result])]
    second = turn(history)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    counted = anthropic_client.messages.count_tokens(messages=history, **settings).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    assert second.usage.input_tokens < second.usage.cache_read_input_tokens


def test_a_streamed_tool_loop_over_responses(openai_client):
    def turn(items):
        tools = [{"type": "function"} | WEATHER]
        with openai_client.responses.stream(
            model="any", input=items, tools=tools, temperature=0
        ) as stream:
            seen = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        done = [event.item.id for event in seen if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        return response

    first = turn([user(QUESTION)])
    reasoning, call = first.output
    assert reasoning.content[0].text
    assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = turn([user(QUESTION), *(item.model_dump() for item in first.output), result])
    assert (second.status, second.output_text) == ("completed", ANSWER)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_two_calls_have_their_own_ids(server):
    reply = server.chat("What's the weather in Oslo and Lima?", tools=TOOLS)
    calls = reply["choices"][0]["message"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"])["city"] for call in calls] == ["Oslo", "Lima"]
    assert calls[0]["id"] != calls[1]["id"]


def test_characters_that_span_tokens_stream_whole_with_exact_bytes(server):
    body = {"messages": [user("Say hello in emoji.")], "temperature": 0, "think": False}
    with server.open(
        CHAT, body | {"stream": True, "logprobs": True, "top_logprobs": 2}
    ) as response:
        choices = [event["choices"][0] for event in events(response)]
    scores = [
        score for choice in choices if choice["logprobs"] for score in choice["logprobs"]["content"]
    ]
    assert [choice["delta"].get("content") for choice in choices] == ["", "👋", "🙂", None]
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == "👋🙂"
    assert all(score["logprob"] == score["top_logprobs"][0]["logprob"] for score in scores)


def test_invalid_bytes_and_stray_markers_do_not_reach_the_client(server):
    lead_byte = server.call("/tokenize", {"prompt": "👋"})["tokens"][0]
    for token, content in [(lead_byte, "\ufffd" * 3), (0, "")]:
        reply = server.chat("Hello!", logit_bias={token: 100}, max_tokens=3)
        assert reply["choices"][0]["message"]["content"] == content


def test_stop_strings_span_tokens_and_spare_the_reasoning(server):
    body = {
        "messages": [user("What is 47 + 38?")],
        "temperature": 0,
        "thinking": {"type": "enabled"},
        "stop_sequences": ["8 = 8", "Ones"],
    }
    reply = server.call("/v1/messages?beta=true", body)
    assert "Ones" in reply["content"][0]["thinking"]
    assert (reply["content"][1]["text"], reply["stop_sequence"]) == ("47 + 3", "8 = 8")


def test_a_seed_repeats_a_reply(server):
    def continuation(seed):
        return server.call("/v1/completions", {"prompt": "She", "seed": seed})["choices"][0]["text"]

    assert continuation(1) == continuation(1) != continuation(2)


def test_equal_prompts_in_a_list_get_their_own_samples(server):
    def texts(**settings):
        reply = server.call("/v1/completions", {"prompt": ["She"] * 4} | settings)
        return [choice["text"] for choice in reply["choices"]]

    seeded = texts(seed=1)
    assert len(set(seeded)) == 4 and texts(seed=1) == seeded
    assert texts(seed=1, prompt="She") == seeded[:1]
    assert not set(texts(seed=2)) & set(seeded)
    assert len(set(texts())) > 1


def test_messages_think_only_when_asked(rorqual, anthropic_client):
    body = {"model": "any", "max_tokens": 200, "messages": [user("What is 47 + 38?")]}
    for settings in [{}, {"output_config": {"effort": "high"}}]:
        reply = anthropic_client.messages.create(**body, **settings, extra_body={"temperature": 0})
        assert reply.content[0].text == "47 + 38 = 85."
    with Server(rorqual, "--think") as server:
        assert server.call("/v1/messages", body)["content"][0]["type"] == "thinking"


@pytest.mark.parametrize("base", ["", "/beta", "/v1/", "/anthropic/v1", "/v1/v1"])
def test_every_route_is_found_under_any_base_url(server, base):
    body = {"messages": [user("Hi")], "input": "Hi", "prompt": None, "max_tokens": 1}
    assert server.call(f"{base}/chat/completions", body)["object"] == "chat.completion"
    assert server.call(f"{base}/completions/", body | {"prompt": "a"})["choices"]
    assert server.call(f"{base}/responses", body)["object"] == "response"
    assert server.call(f"{base}/messages", body)["type"] == "message"
    assert server.call(f"{base}/messages/count_tokens", body)["input_tokens"]
    assert server.call(f"{base}/models/")["data"] == [server.call(f"{base}/models/a/b")]
    server.call(f"{base}/modelsx", status=404)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_a_custom_tool_gets_its_text(server, path):
    tool = {"name": "get_weather", "description": "Get the weather for a city."}
    tool = {"type": "custom"} | ({"custom": tool} if path == CHAT else tool)
    question = [user("What is the weather in Oslo?")]
    body = {"messages": question, "input": question, "tools": [tool], "tool_choice": tool}
    body |= {"temperature": 0, "think": False, "max_tokens": 200}
    reply, heard = server.call(path, body), server.stream(path, body)
    if path == CHAT:
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert call["type"] == "custom"
        assert call["custom"] == {"name": "get_weather", "input": "Oslo"}
        calls = [
            call for event in heard for call in event["choices"][0]["delta"].get("tool_calls", [])
        ]
        pieces = [call["custom"]["input"] for call in calls]
    else:
        assert reply["output"][0]["input"] == "Oslo"
        pieces = [event["delta"] for event in heard if "delta" in event]
    assert "".join(pieces) == "Oslo"


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"])
def test_a_salt_keeps_caches_apart(server, path):
    text = f"{path} " + "It is a truth that she said. " * 40
    key = {"/v1/responses": "input", "/v1/completions": "prompt"}.get(path)

    def cached(**salt):
        body = ({key: text} if key else {"messages": [user(text)]}) | {"max_tokens": 1} | salt
        before = server.metrics()["cached_tokens_total"]
        server.call(path, body)
        wait_until(lambda: server.metrics()["requests_running"] == 0)
        return server.metrics()["cached_tokens_total"] - before

    assert cached(cache_salt="Anne") == cached(cache_salt="Emma") == 0
    assert cached() < 100 < cached(cache_salt="Anne")


def test_the_models_own_sampling_is_the_default(rorqual, demo_model, tmp_path):
    model = shutil.copytree(demo_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 1.5, "top_k": 1, "top_p": 0.5}')
    with Server(rorqual, "-m", model) as server:

        def texts(**settings):
            reply = server.call("/v1/completions", {"prompt": ["She"] * 3, "seed": 1} | settings)
            return {choice["text"] for choice in reply["choices"]}

        assert texts() == texts(temperature=0) and len(texts(top_k=0, top_p=1)) == 3
        body = {"input": "Hi", "max_tokens": 1, "tools": [{"type": "function"} | WEATHER]}
        reply = server.call("/v1/responses", body)
        assert (reply["temperature"], reply["top_p"]) == (1.5, 0.5)


def test_echoed_scores_are_what_an_evaluation_harness_reads(server, rorqual):
    texts = ["It was a truth that she", "Anne said no"]
    prompts = [server.call("/tokenize", {"prompt": text})["tokens"] for text in texts]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    server.call("/v1/completions", body)  # cached positions need their scores too
    for index, choice in enumerate(server.call("/v1/completions", body)["choices"]):
        scores = choice["logprobs"]
        assert choice["index"] == index and choice["text"] == "".join(scores["tokens"])
        assert {len(column) for column in scores.values()} == {len(prompts[index]) + 1}
        assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())
        assert scores["text_offset"][-1] == len(texts[index])
        want = rorqual.json(
            "score", "--device=cpu", "--json", "--ids", ",".join(map(str, prompts[index]))
        )
        got = scores["token_logprobs"][1:-1]
        assert math.isclose(sum(got), sum(want["next_logprob"][: len(got)]), abs_tol=0.05)


def test_eos_counts_as_the_one_generated_token(server):
    body = {
        "prompt": "It was",
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "logit_bias": {1: 100},
    }
    (choice,) = server.call("/v1/completions", body)["choices"]
    eos = server.call("/tokenizer_info")["eos_token"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("It was", ["It", " was", eos])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_stream_each_prompt_under_its_index(openai_client):
    settings = {"model": "any", "prompt": ["It was", "She"], "temperature": 0, "max_tokens": 5}
    texts = ["", ""]
    for chunk in openai_client.completions.create(stream=True, **settings):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in openai_client.completions.create(**settings).choices]


def test_the_tokenizer_routes_agree_with_the_prompt(server):
    body = {"messages": [user("Hello \ud83d")], "think": False}
    prompt = server.call("/apply-template", body)["prompt"]
    assert prompt == "<｜begin▁of▁sentence｜><｜User｜>Hello \ufffd<｜Assistant｜></think>"
    tokens = server.call("/tokenize", {"prompt": prompt, "add_special_tokens": True})["tokens"]
    assert server.call("/detokenize", {"tokens": tokens})["prompt"] == prompt
    assert server.chat(body["messages"], max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)


def test_both_sdks_list_the_model(openai_client, anthropic_client):
    (listed,) = openai_client.models.list()
    assert (listed.id, listed.context_length) == ("tiny-v4", 8192)
    assert [model.max_input_tokens for model in anthropic_client.models.list()] == [8192]


def test_a_long_prompt_gets_the_words_that_make_agents_compact(server):
    body = {"messages": [user("1" * 9000)], "stream": True}
    assert (
        server.call("/v1/messages", body, 400)["error"]["message"]
        == "prompt is too long: 9004 tokens > 8192 maximum"
    )
    error = server.call(CHAT, body, 400)["error"]
    assert error["code"] == "context_length_exceeded"
    assert (
        error["message"]
        == "This model's maximum context length is 8192 tokens. However, you requested 9004 tokens."
    )


@pytest.mark.parametrize(
    ("name", "high", "most"),
    [
        ("Flash", "<｜User｜>", "Absolute maximum"),
        ("Flash-0731", "Absolute", "Beyond maximum"),
    ],
)
def test_an_effort_gets_its_revisions_words_in_any_context(
    rorqual, demo_model, tmp_path, name, high, most
):
    with Server(rorqual, "-m", shutil.copytree(demo_model, tmp_path / name), "-c512") as server:
        for effort, words in [("high", high), ("max", most)]:
            body = {"messages": [user("Hi")], "reasoning_effort": effort}
            prompt = server.call("/apply-template", body)["prompt"]
            assert words in prompt[:60]
            assert ("Reasoning Effort" in prompt) == (words != "<｜User｜>")
