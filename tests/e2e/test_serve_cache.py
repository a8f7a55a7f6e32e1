"""The prefix cache, as clients with the habits of real agents meet it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import CHAT, TOOLS, WEATHER, Server, user, wait_until

CITIES = ["Paris", "Oslo", "Lima", "Rome", "Cairo"]
FLOAT32_LIMIT = 2e-3  # the mean error that float32 is allowed against the goldens


@pytest.fixture(scope="module")
def prose(root):
    """Distinct texts of about so many tokens."""
    words = (root / "LICENSE").read_text().split()
    return lambda tokens, name: f"{name}. " + " ".join((words * 20)[: tokens // 3])


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_an_agent_loop_computes_little_but_what_is_new(server, prose):
    """Twenty turns with a volatile billing line, late system messages, rewritten calls, dropped
    reasoning, retries, and requests for titles in between."""
    project = prose(2500, "Project")
    history = []
    computed = reused = 0

    def ask(turn):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: {turn}", project)
        ]
        tools = [{"name": "get_weather", "input_schema": WEATHER["parameters"]}]
        body = {
            "system": system,
            "messages": history,
            "tools": tools,
            "temperature": 0,
            "max_tokens": 70,
            "thinking": {"type": "adaptive"},
        }
        return server.call("/v1/messages", body)

    for turn in range(20):
        if (
            not history
            or isinstance(history[-1]["content"], list)
            and history[-1]["role"] != "user"
        ):
            history.append(user(f"What is the weather in {CITIES[turn % 5]} for the next 3 days?"))
        history.append({"role": "system", "content": f"{9000 - turn} tokens left"})
        reply = ask(turn)
        if turn:
            computed += reply["usage"]["input_tokens"]
            reused += reply["usage"]["cache_read_input_tokens"]
        if turn % 7 == 3:
            assert ask(-turn)["usage"]["input_tokens"] <= reply["usage"]["input_tokens"]
        server.chat(f"A title for turn {turn}", max_tokens=2)

        blocks = [block for block in reply["content"] if turn % 3 or block["type"] != "thinking"]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            call["input"] = dict(reversed(call["input"].items())) | {"unit": "C"}
        history.append({"role": "assistant", "content": blocks})
        if calls:
            history.append(
                user(
                    [
                        {"type": "tool_result", "tool_use_id": call["id"], "content": "sunny"}
                        for call in calls
                    ]
                )
            )
    assert reused / (reused + computed) > 0.95


def test_a_rewritten_call_costs_only_its_turn(server, prose):
    history = [
        {"role": "system", "content": prose(300, "Rewritten")},
        user("What is the weather in Paris for the next 3 days?"),
    ]
    first = server.chat(history, tools=TOOLS, think=True, max_tokens=80)
    function = {"name": "get_weather", "arguments": '{"days":3.0,"city":"Paris"}'}
    history += [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "content": "sunny"},
    ]
    second = server.chat(history, tools=TOOLS, think=True, max_tokens=1)
    assert cached(second) >= first["usage"]["prompt_tokens"] - 1


def test_thinking_without_tools_resumes_before_the_dropped_reasoning(server, prose):
    history = [user(prose(300, "Dropped") + " What is 47 + 38?")]
    first = server.chat(history, think=True, max_tokens=40)
    second = server.chat(
        [*history, first["choices"][0]["message"], user("Thanks")], think=True, max_tokens=1
    )
    assert cached(second) == first["usage"]["prompt_tokens"] - 1


def test_conversations_share_their_system_text(server, prose):
    system = {"role": "system", "content": prose(700, "Shared")}
    first = server.chat([system, user("Hello!")], max_tokens=1)
    second = server.chat([system, user("What is 1 + 2?")], max_tokens=1)
    assert cached(first) < 8 and cached(second) > first["usage"]["prompt_tokens"] - 8


def test_a_client_that_leaves_keeps_what_was_read(rorqual, prose):
    body = {"messages": [user(prose(3000, "Left"))], "max_tokens": 1}
    with Server(rorqual, "--batch=64") as server:
        with server.connect() as client:
            data = json.dumps(body).encode()
            client.sendall(
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode()
                + f"Content-Length: {len(data)}\r\n\r\n".encode()
                + data
            )
            wait_until(lambda: server.metrics()["pages_used"] > 1)
        server.expect(" 499 ")
        retry = server.call(CHAT, body)
        assert 0 < cached(retry) < retry["usage"]["prompt_tokens"] - 64


@pytest.mark.slow
def test_every_kind_of_reuse_scores_as_a_cold_start(rorqual, prose, tmp_path):
    """Sixteen clients extend, go back in and share prompts, in a cache too small for them, before
    and after a restart. An echo is never served from the cache, so it gives the cold scores."""
    small = ["-c512", "--cache-tokens=1024", "--cache-ram=16M", f"--cache-dir={tmp_path}"]
    texts = [prose(300, f"Group {n % 2}")[:330] + prose(400, f"Client {n}") for n in range(16)]

    def converse(server, lengths, **settings):
        """For each text, the replies to its first so many tokens."""

        def client(text):
            ids = server.call("/tokenize", {"prompt": text})["tokens"]
            body = {"temperature": 0, "logprobs": 1, "max_tokens": 2} | settings
            return [server.call("/v1/completions", body | {"prompt": ids[:n]}) for n in lengths]

        with ThreadPoolExecutor(len(texts)) as clients:
            return list(clients.map(client, texts))

    def best_score(reply, position):
        return max(reply["choices"][0]["logprobs"]["top_logprobs"][position].values())

    with Server(rorqual, "--exact", *small) as server:
        before = converse(server, [255, 290, 257])
    with Server(rorqual, "--exact", *small) as server:
        after = converse(server, [300])
        echoes = converse(server, [300], echo=True)
    for conversations in (before, after):
        assert max(cached(reply) for replies in conversations for reply in replies) >= 255
        for replies, (cold,) in zip(conversations, echoes, strict=True):
            for reply in replies:
                want = best_score(cold, reply["usage"]["prompt_tokens"])
                assert abs(best_score(reply, 0) - want) < FLOAT32_LIMIT


@pytest.mark.slow
def test_states_saved_far_past_the_window_score_as_a_cold_start(rorqual, prose, tmp_path):
    """At 4,096 tokens a page and both compressors' groups end together. A state goes back over
    that edge onto other tokens, and then comes from the disk at each length around it."""
    options = ["--exact", f"--cache-dir={tmp_path}"]
    body = {"max_tokens": 1, "logprobs": 8}

    def best_scores(reply, position):
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][position].values())[:4]

    with Server(rorqual, *options) as server:
        ids = server.call("/tokenize", {"prompt": prose(9000, "Far") * 2})["tokens"][:4098]
        server.call("/v1/completions", body | {"prompt": [*ids[:4094], 7, 7, 7]})
    warm = {}
    for length in range(4095, 4099):
        with Server(rorqual, *options) as server:
            warm[length] = server.call("/v1/completions", body | {"prompt": ids[:length]})
    with Server(rorqual, "--exact") as server:
        cold = server.call("/v1/completions", body | {"prompt": ids, "echo": True})
    for length, reply in warm.items():
        assert cached(reply) == length - 1
        assert best_scores(reply, 0) == pytest.approx(best_scores(cold, length), abs=FLOAT32_LIMIT)


def test_a_seeded_request_repeats_from_the_cache(rorqual, device, prose, tmp_path):
    body = {"seed": 5, "temperature": 1, "max_tokens": 16, "ignore_eos": True, "logprobs": 2}
    bodies = [body | {"prompt": prose(60 * n, f"Seeded {n}")} for n in range(1, 6)]
    rounds = []
    for repeats in (2, 1):
        with Server(rorqual, f"--device={device}", f"--cache-dir={tmp_path}") as server:
            rounds += [[server.call("/v1/completions", b) for b in bodies] for _ in range(repeats)]
    for cold, *warm in zip(*rounds, strict=True):
        for reply in warm:
            assert cached(reply) == reply["usage"]["prompt_tokens"] - 1
            assert reply["choices"] == cold["choices"]
