"""`--hosts` through a real ssh and sshd."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from rank_processes import LISTENING, NOTICED_WITHIN, children, is_running, sockets
from serving import PATIENCE, WEATHER, Server, wait_until
from two_hosts import FAR, NEAR

SUM = ("-p", "What is 47 + 38?", "--temp", 0, "--no-think", "--device", "cpu", "-t", 1, "-c", 512)
ENDLESS = ("--raw", "-p", "It was", "--temp", 0, "--device", "cpu", "-t", 1, "-c", 100000)
SECOND_LINK = ("10.78.0.1", "10.78.0.2")
CUT_NOTICED_WITHIN = 60  # seconds

# It runs on the first host, since the server listens on that host's loopback.
TOOL_LOOP = """
import json, sys, openai
client = openai.OpenAI(base_url=sys.argv[1], api_key="none", max_retries=0)
tools = [{"type": "function", "function": json.load(sys.stdin)}]
ask = dict(model="any", temperature=0, tools=tools)
messages = [{"role": "user", "content": "What is the weather in Paris for the next 3 days?"}]
first = client.chat.completions.create(messages=messages, **ask)
message = first.choices[0].message
result = '{"temperature": 21, "sky": "sunny"}'
messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
second = client.chat.completions.create(messages=messages, **ask)
print(json.dumps([first.model_dump(), second.model_dump()]))
"""


def test_the_tool_loop_with_a_cached_second_turn(hosts, near):
    with Server(near, "--hosts", "far,localhost,far", "--split", "1,2,1,3") as server:
        command = [*hosts.near, sys.executable, "-c", TOOL_LOOP, f"{server.url}/v1"]
        output = subprocess.check_output(command, input=json.dumps(WEATHER), text=True)
        first, second = json.loads(output)
        call = first["choices"][0]["message"]["tool_calls"][0]["function"]
        assert json.loads(call["arguments"]) == {"city": "Paris", "days": 3}
        assert second["choices"][0]["message"]["content"] == "It is sunny and 21 degrees in Paris."
        cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached >= first["usage"]["prompt_tokens"]

        own = [server.process.pid, *children(server.process.pid)]
        here = [each for pid in own for each in sockets(pid)]
        there = [each for pid in hosts.far_workers() for each in sockets(pid)]
        assert [each[:2] for each in here + there if each[2] == LISTENING] == [
            ("127.0.0.1", server.port)
        ]
        assert NEAR in {address for address, _, _ in here}
        assert len(there) == 2 * 3 and {address for address, _, _ in there} == {FAR}
    wait_until(lambda: not hosts.far_workers())


def test_info_asks_the_other_host(near):
    ranks = near.json("info", "--device", "cpu", "--hosts", "far", "--json")["ranks"]
    assert [rank["host"] for rank in ranks] == ["localhost", "far"]
    assert ranks[1]["threads"] == ranks[0]["threads"] and ranks[1]["budget_bytes"] > 0


def test_a_wrong_key_is_told_by_name(near):
    message = near.refusal("run", *SUM, "--hosts", "far,stranger")
    assert "rank 2 (stranger) failed: " in message and "Permission denied" in message


def test_other_settings_are_told_by_name(hosts, near, demo_model, tmp_path):
    for name in ("model", "other"):
        shutil.copytree(demo_model, tmp_path / name)
    config = tmp_path / "other/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 20000}))
    hosts.run(hosts.far, "mount --bind other model")
    message = near.refusal("run", "-m", tmp_path / "model", *SUM, "--hosts", "far")
    assert "rank 1 (far) has other weights or settings" in message
    wait_until(lambda: not hosts.far_workers())


def test_a_named_interface_carries_the_tensors(hosts, near):
    hosts.add_link("fast", *SECOND_LINK)
    with Server(near, "--hosts", "far", "--interface", "fast"):
        assert [each[0] for each in sockets(hosts.far_workers()[0])] == [SECOND_LINK[1]]
    wait_until(lambda: not hosts.far_workers())


def test_a_cut_between_two_workers_is_noticed(hosts, near):
    """Their traffic passes over the far host's loopback, and all that of the leader does not."""
    command = map(str, [near.path, "run", *ENDLESS, "--hosts", "far,far"])
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(command), text=True, **pipes) as leader:
        assert leader.stdout.read(1)
        hosts.run(hosts.far, "ip link set lo down")
        try:
            _, errors = leader.communicate(timeout=CUT_NOTICED_WITHIN)
        finally:
            leader.kill()
    assert leader.returncode == 1
    assert re.search(r"rank [12] \(far\)", errors.splitlines()[-1]), errors
    wait_until(lambda: not hosts.far_workers())


def strike(hosts, mishap):
    if mishap == "cut":
        hosts.run(hosts.near, "ip link set wire down")
    else:
        os.kill(hosts.far_workers()[0], signal.SIGKILL if mishap == "killed" else signal.SIGSTOP)


@pytest.mark.parametrize("mishap", ["killed", "stopped", "cut"])
def test_a_lost_rank_is_named_and_no_process_is_left(hosts, near, mishap):
    command = map(str, [near.path, "run", *ENDLESS, "--hosts", "localhost,far"])
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(command), text=True, **pipes) as leader:
        assert leader.stdout.read(1)
        own = children(leader.pid)
        strike(hosts, mishap)
        start = time.monotonic()
        _, errors = leader.communicate(timeout=PATIENCE)
    assert time.monotonic() - start < NOTICED_WITHIN
    assert leader.returncode == 1 and "rank 2 (far)" in errors.splitlines()[-1], errors
    assert len(own) == 2 and not any(map(is_running, own))
    if mishap == "stopped":  # nothing on this host can end it until it runs again
        os.kill(hosts.far_workers()[0], signal.SIGCONT)
    wait_until(lambda: not hosts.far_workers())
