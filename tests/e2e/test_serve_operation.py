"""Running the server: access, limits, clients that misbehave, and stopping."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from serving import CHAT, PATIENCE, Server, events, user, wait_until

HELLO = {"messages": [user("Hello!")], "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded(rorqual):
    """One request at a time, one more in the queue, and little patience."""
    limits = ["--parallel=1", "--queue=1", "--timeout=1", "--keep-alive=0.02", "-c1M"]
    with Server(rorqual, *limits, "--cors=http://page.test") as server:
        yield server


def test_a_key_is_needed_for_all_but_health(rorqual):
    with Server(rorqual, env=os.environ | {"RORQUAL_API_KEY": "secret"}) as server:
        server.call("/health")
        for headers in [{"Authorization": "bearer secret"}, {"x-api-key": "secret"}]:
            server.call(CHAT, HELLO, headers=headers)
        for key in ["", "secre", "secretsecret", "Secret"]:
            error = server.call("/v1/messages", HELLO, 401, headers={"x-api-key": key})
            assert (error["type"], error["error"]["type"]) == ("error", "authentication_error")
        server.call("/metrics", status=401)
    assert not any("Hello" in line or "secret" in line for line in server.log)
    assert sum(f"{CHAT} 200" in line for line in server.log) == 2


def test_only_named_origins_may_call(server, guarded):
    page = {"Origin": "http://page.test", "Access-Control-Request-Headers": "x-api-key"}
    server.call(CHAT, HELLO, 403, headers=page)
    guarded.call(CHAT, HELLO, 403, headers={"Origin": "http://other.test"})
    with guarded.open(CHAT, headers=page, method="OPTIONS") as response:
        assert response.status == 204
        assert response.headers["Access-Control-Allow-Origin"] == "http://page.test"
        assert response.headers["Access-Control-Allow-Headers"] == "x-api-key"


@pytest.mark.parametrize(
    "body, status",
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"messages": ' + b"[" * 5000, 400),
        (b'{"model": "a", "model": [1,}', 400),
        (b'{"model": "\xff"}', 400),
        (b'{"a": [' + b"{}," * 10**6 + b"{}]}", 413),
    ],
    ids=["empty", "list", "deep", "repeated", "latin", "many"],
)
def test_bad_bodies_are_refused(server, body, status):
    assert server.call(CHAT, body, status)["error"]["message"]


def test_large_requests_are_refused_before_they_are_read(server):
    server.call(CHAT, b"{", 413, headers={"Content-Length": str(65 << 20)})
    server.call(CHAT, iter([b" " * (1 << 20)] * 65), 413)
    with server.open("/health", headers={"X-Long": "a" * 65500}) as response:
        assert response.status == 431
    server.call("/health")


def test_no_more_ids_are_spelled_than_a_context_holds(server):
    error = server.call("/detokenize", {"tokens": [5] * (2**20 + 1)}, 400)["error"]
    assert "1048576" in error["message"]


@pytest.mark.slow
def test_connections_past_the_limit_are_closed_at_once(rorqual):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with Server(rorqual) as server, ExitStack() as clients:
        *_, last, extra = [clients.enter_context(server.connect()) for _ in range(1025)]
        assert extra.recv(1) == b""
        last.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert last.recv(12) == b"HTTP/1.1 200"


def test_a_body_saved_with_a_bom_is_read(server):
    server.call(CHAT, b"\xef\xbb\xbf" + json.dumps(HELLO, indent=1).replace("\n", "\r\n").encode())


def test_wrong_routes_and_methods_are_named(server):
    assert server.call("/chat", HELLO, 404)["error"]["type"] == "not_found_error"
    assert "POST" in server.call(CHAT, status=405)["error"]["message"]


def test_the_output_limit_is_lowered_to_the_room_left(rorqual):
    with Server(rorqual, "-c16", "--reasoning-budget=1") as server:
        body = {"messages": [user("Tell me a story.")], "max_tokens": 32000, "temperature": 0}
        usage = server.call(CHAT, body)["usage"]
        assert (usage["total_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (
            16,
            2,
        )


def test_a_second_client_is_served_during_a_long_reply(server):
    with server.endless() as first:
        next(events(first))
        server.call("/v1/models")
        assert (
            server.chat("What is 47 + 38?")["choices"][0]["message"]["content"] == "47 + 38 = 85."
        )
        assert server.metrics()["requests_running"] == 1
    wait_until(lambda: server.metrics()["requests_running"] == server.metrics()["pages_used"] == 0)


def test_a_queued_stream_hears_beats_and_a_full_queue_refuses(guarded):
    with guarded.endless() as running:
        next(events(running))
        with guarded.open("/v1/messages", HELLO | {"stream": True}) as queued:
            heard = events(queued)
            assert [next(heard)["type"] for _ in range(2)] == [
                "message_start",
                "content_block_start",
            ]
            assert [next(heard)["delta"]["thinking"] for _ in range(3)] == [""] * 3
            with guarded.open(CHAT, HELLO) as refused:
                assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            running.close()
            assert list(heard)[-1]["type"] == "message_stop"


def test_waiting_for_the_model_is_not_a_time_out(guarded):
    data = json.dumps(HELLO).encode()
    with guarded.endless() as running, guarded.connect() as client:
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n".encode()
            + data
        )
        time.sleep(2.2)
        running.close()
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    ["GET /health HTTP/1.1\r\nX: ", f"POST {CHAT} HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"],
)
def test_a_client_that_trickles_is_dropped_and_stalls_nobody(guarded, start):
    with guarded.connect() as client, pytest.raises(ConnectionError):
        client.sendall(start.encode())
        for _ in range(1000):
            client.sendall(b"a")
            guarded.call("/health")
            time.sleep(0.1)


@pytest.mark.slow
def test_a_client_that_does_not_read_is_dropped_and_stalls_nobody(rorqual):
    with Server(rorqual, "-c1M", "--timeout=1") as server:
        with server.endless(logprobs=20, model="every event repeats this " * 4000):
            assert server.chat("What is 1 + 2?")["choices"][0]["message"]["content"] == "1 + 2 = 3."
            server.expect("/v1/completions 499 ")
        assert server.metrics()["pages_used"] == 0


def test_sigterm_ends_streams_with_an_error(rorqual):
    with Server(rorqual, "-c1M", "--grace=300") as server, server.endless() as stream:
        server.process.send_signal(signal.SIGTERM)
        server.expect("stopping, with 1 ")
        server.call("/health", status=503)
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in list(events(stream))[-1]["error"]["message"]


def test_a_port_in_use_is_named(rorqual, server):
    assert "--port" in rorqual.refusal("serve", "--port", server.port)


def test_metrics_count_requests(server):
    before = server.metrics()
    usage = server.chat("Hello!")["usage"]
    count = "time_to_first_token_seconds_count"
    wait_until(lambda: server.metrics()[count] > before[count])
    after = server.metrics()
    assert (
        after["generated_tokens_total"] - before["generated_tokens_total"]
        == usage["completion_tokens"]
    )
    assert after['time_to_first_token_seconds_bucket{le="+Inf"}'] == after[count]


@pytest.mark.slow
def test_the_load_script_measures_every_figure(rorqual, root):
    sizes = ["--streams=2", "--depth=32", "--decode=8", "--long=600", "-c64k", "--device=cpu"]
    script = [sys.executable, root / "bench/serve.py", f"--rorqual={rorqual.path}", *sizes]
    figures = subprocess.check_output(script, text=True, timeout=PATIENCE)
    assert len(re.findall(r"streams, (free|schema) *: +[\d.]+ t/s, \d+% of", figures)) == 4
    assert "longest pause" in figures and figures.count("a turn that adds") == 3
    assert re.search(r"from the disk: .* 1 tokens after \d{4} cached", figures)
