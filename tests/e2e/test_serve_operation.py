"""Running the server: limits, clients that misbehave, and stopping."""

import fcntl
import http.client
import itertools
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from serving import CHAT, PATIENCE, Server, events, user, wait_until

HELLO = {"messages": [user("Hello!")], "max_tokens": 1}


@pytest.fixture(scope="module")
def small_server(rorqual):
    limits = ["--parallel=1", "--queue=1", "--timeout=1", "--keep-alive=0.02", "-c1M"]
    with Server(rorqual, *limits) as server:
        yield server


@pytest.fixture
def guarded(small_server):
    """An idle server: one request at a time, one more in the queue, and little patience."""
    wait_until(lambda: load_of(small_server) == (0, 0))
    return small_server


def load_of(server):
    metrics = server.metrics()
    return metrics["requests_running"], metrics["requests_waiting"]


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
        last.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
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
        with guarded.open("/v1/messages", HELLO | {"stream": True, "think": True}) as queued:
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
    with guarded.endless() as running, guarded.send(CHAT, HELLO) as queued:
        wait_until(lambda: load_of(guarded) == (1, 1))
        with guarded.connect() as silent:  # once this is dropped, the time-out has passed
            assert silent.recv(1) == b""
        running.close()
        assert queued.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_client_that_half_closes_is_answered(guarded, path, stream):
    question = [user("What is 47 + 38?")]
    body = {"messages": question, "input": question, "temperature": 0, "think": False}
    with guarded.endless() as running, guarded.send(path, body | {"stream": stream}) as client:
        client.shutdown(socket.SHUT_WR)
        with http.client.HTTPResponse(client) as response:
            response.begin()
            running.close()
            text = response.read().decode()
    assert response.status == 200 and 'error":{' not in text
    if stream:
        assert re.search(r"\[DONE\]|message_stop|response\.completed", text)
    else:
        assert "47 + 38 = 85." in json.dumps(json.loads(text))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("half_closes_first", [False, True])
def test_a_client_that_leaves_gives_up_its_place(guarded, stream, half_closes_first):
    with guarded.endless():
        with guarded.send(CHAT, HELLO | {"stream": stream}) as client:
            wait_until(lambda: load_of(guarded) == (1, 1))
            if half_closes_first:
                client.shutdown(socket.SHUT_WR)
                assert client.recv(4096).startswith(b"HTTP/1.1 200")
        wait_until(lambda: load_of(guarded) == (1, 0))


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
        with server.endless(prompt=["It was " * 500] * 1000, echo=True, logprobs=20, max_tokens=1):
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


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_huge_model_name_is_not_repeated(server, path):
    body = {"prompt": "It was"} if path == "/v1/completions" else HELLO | {"input": "Hello!"}
    heard = json.dumps(server.stream(path, body | {"model": "m" * 2**20}))
    assert len(heard) < 10_000 and '"model": "tiny-v4"' in heard


def test_beats_do_not_repeat_the_request(guarded):
    body = {"input": "Hi", "metadata": {"note": "a" * 10**5}, "stream": True}
    with guarded.endless(), guarded.open("/v1/responses", body) as queued:
        sizes = [len(json.dumps(event)) for event in itertools.islice(events(queued), 4)]
    assert min(sizes[:2]) > 10**5 and max(sizes[2:]) < 1000


def test_a_log_that_is_not_read_holds_nothing_up(rorqual):
    command = [rorqual.path, "serve", "--port=0", "--device=cpu", "-t1", "-c512"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            start = "".join(itertools.takewhile(lambda line: "ready" not in line, process.stderr))
            room = fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 1)
            client = http.client.HTTPConnection(
                re.search("http://(.*)", start)[1], timeout=PATIENCE
            )
            for _ in range(room // 10):
                client.request("POST", "/tokenize", '{"prompt": "a"}')
                assert json.load(client.getresponse())["count"] == 1
            client.close()
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_running_out_of_descriptors_is_named(rorqual):
    with Server(rorqual) as server:
        pid = server.process.pid
        taken = {int(path.name) for path in Path(f"/proc/{pid}/fd").iterdir()}
        first_free = min(set(range(len(taken) + 1)) - taken)
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (first_free + 1, limits[1]))
        assert "file descriptors" in server.call(CHAT, HELLO, 503)["error"]["message"]
        server.expect("503 .*ulimit -n")
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        server.call(CHAT, HELLO)


def test_a_failed_cache_write_is_logged(rorqual, tmp_path):
    with Server(rorqual, "--cache-dir", tmp_path / "cache") as server:
        shutil.rmtree(tmp_path / "cache")
        server.chat("It is a truth that she said. " * 300, max_tokens=1)
    assert re.search("disk cache .*No such file", "".join(server.log))


def overwrite_weights(model):
    with next(model.glob("*.safetensors")).open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(bytes(1000))


def test_a_failed_engine_fails_health_and_every_request(rorqual, demo_model, tmp_path):
    model = shutil.copytree(demo_model, tmp_path / "model")
    with (
        Server(rorqual, "-m", model, "-c1M", "--grace=300", exit_status=1) as server,
        server.connect() as late,
        server.endless() as stream,
    ):
        head = f"POST {CHAT} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n"
        late.sendall(head.encode())  # the server stays up while this is open
        assert late.recv(4096).startswith(b"HTTP/1.1 100")
        overwrite_weights(model)
        assert "was changed" in list(events(stream))[-1]["error"]["message"]
        health = server.call("/health", status=503)["error"]["message"]
        assert "failed" in health and str(model) not in health
        assert "was changed" in server.call("/v1/messages", HELLO, 503)["error"]["message"]
        late.sendall(json.dumps(HELLO).encode().ljust(99))
        assert late.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(PATIENCE) == 1
    assert "was changed" in server.log[-1]


def test_an_idle_server_exits_when_its_engine_fails(rorqual, demo_model, tmp_path):
    model = shutil.copytree(demo_model, tmp_path / "model")
    with Server(rorqual, "-m", model, exit_status=1) as server:
        os.truncate(next(model.glob("*.safetensors")), 1000)
        server.process.wait(PATIENCE)
    assert "was changed" in server.log[-1]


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
    shares = subprocess.check_output([*script, "--page=2"], text=True, timeout=PATIENCE)
    share = r" [12] streams: +[\d.]+ t/s, and [\d.]+% of that with the page open \(median of 2.*\n"
    assert re.fullmatch(2 * share, shares)
    prompts = subprocess.check_output([*script, "--prompt=100"], text=True, timeout=PATIENCE)
    assert len(re.findall(r"a prompt: .* compute 1\d\d tokens", prompts)) == 3


@pytest.mark.slow
def test_the_agents_script_times_turns(rorqual, root):
    script = [sys.executable, root / "bench/agents.py", f"--rorqual={rorqual.path}", "--device=cpu"]
    sizes = ["--agents", "1", "2", "--turns=2", "--shrink=100", "--vocabulary=700"]
    figures = subprocess.check_output([*script, *sizes], text=True, timeout=PATIENCE)
    assert re.findall(r"(\d) agents: [\d.]+ output t/s; a turn takes", figures) == ["1", "2"]
