"""Several ranks on one machine, as users meet them. tests/ranks holds them to the goldens.

With `--device cuda`, all ranks have the first GPU, and NCCL carries their sums.
"""

import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rank_processes import (
    LISTENING,
    NOTICED_WITHIN,
    children,
    error_after,
    is_running,
    local_hosts,
    require_gloo,
    sockets,
)
from serving import PATIENCE, Server, wait_until

SMALL = ("--device", "cpu", "-t", 1, "-c", 512)
PROSE = ("--raw", "-p", "It was the best of times, it was", "-n", 12, "--seed", 1, *SMALL)
SUM = ("-p", "What is 47 + 38?", "--temp", 0, "--no-think", *SMALL)

# Passes a worker its commands, up to the one to connect.
RELAY = """
import os, pathlib, select, struct, subprocess, sys, time
worker = subprocess.Popen([PROGRAM, *sys.argv[1:]], stdin=subprocess.PIPE, bufsize=0)
def read(size):
    return b"".join(select.select([0], [], []) and os.read(0, 1) or sys.exit() for _ in range(size))
while (byte := read(1)) and worker.stdin.write(byte) and byte != b"\\n":
    pass
while True:
    kind, size = struct.unpack("<II", header := read(8))
    if kind == 5:
        time.sleep(0.2)
        worker.kill()
        pathlib.Path("ended").touch()
        sys.exit("told to connect")
    worker.stdin.write(header + read(size))
"""


@pytest.fixture(autouse=True)
def needs_gloo(rorqual, request):
    if "device" not in request.fixturenames or request.getfixturevalue("device") == "cpu":
        require_gloo(rorqual)


@pytest.fixture(scope="module")
def long_prompt(root):
    return (root / "LICENSE").read_text()[:1500]


def test_one_rank_needs_no_carrier(rorqual, demo_model, tmp_path):
    needed = subprocess.check_output(["readelf", "--dynamic", rorqual.path], text=True)
    assert "libc.so" in needed and not re.search("gloo|nccl", needed)
    alone = type(rorqual)(shutil.copy(rorqual.path, tmp_path))
    assert alone("run", "-m", demo_model, *SUM) == "47 + 38 = 85.\n"
    assert "need Gloo" in alone.refusal("run", "-m", demo_model, *SUM, *local_hosts(2))


@pytest.mark.parametrize(("kind", "split"), [("mtp", "1,2,4,1"), ("dspark", "1,2")])
def test_drafts_change_no_token(rorqual, demo_model, demo_dspark, device, kind, split):
    model = demo_model if kind == "mtp" else demo_dspark
    run = ("run", "-m", model.name, *PROSE, "--device", device)
    run += (*local_hosts(split.count(",") + 1), "--split", split)
    drafted = rorqual.run(*run, "--draft", kind, cwd=model.parent)
    assert drafted.stdout == rorqual(*run, "--draft", "none", cwd=model.parent)
    assert re.search(r"[1-9]\d* of \d+ drafts accepted", drafted.stderr), drafted.stderr


def test_a_prompt_that_skips_layers_scores_as_on_one_rank(rorqual, root, long_prompt):
    body = {"prompt": long_prompt, "max_tokens": 2, "temperature": 0, "logprobs": 1}
    logprobs = []
    for hosts in ((), local_hosts(2)):
        with Server(rorqual, "-m", root / "models/tiny-v41", "--exact", *hosts) as server:
            choice = server.call("/v1/completions", body)["choices"][0]
            logprobs.append(choice["logprobs"]["token_logprobs"])
    assert logprobs[1] == pytest.approx(logprobs[0], abs=2e-3)


def test_requests_share_steps_and_only_loopback_is_used(rorqual, device):
    with (
        Server(rorqual, "--device", device, *local_hosts(3)) as server,
        ThreadPoolExecutor() as pool,
    ):
        replies = pool.map(server.chat, [f"What is {n} + 38?" for n in (47, 21, 10)])
        answers = [reply["choices"][0]["message"]["content"] for reply in replies]
        assert answers == ["47 + 38 = 85.", "21 + 38 = 59.", "10 + 38 = 48."]
        workers = children(server.process.pid)
        found = [each for pid in (server.process.pid, *workers) for each in sockets(pid)]
        assert len(workers) == 2 and len(found) >= 1 + 3 * 2
        assert {address for address, _, _ in found} == {"127.0.0.1"}
        listening = [port for _, port, state in found if state == LISTENING]
        assert listening == [server.port] or device == "cuda"  # NCCL keeps its ports open
    assert not any(map(is_running, workers))


def test_the_caches_files_suit_any_number_of_ranks(rorqual, device, long_prompt, tmp_path_factory):
    def complete(server, ending):
        body = {"prompt": long_prompt + ending, "max_tokens": 2, "temperature": 0, "logprobs": 1}
        reply = server.call("/v1/completions", body)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]["token_logprobs"]

    with Server(rorqual, "--device", device, "--exact") as server:
        _, wanted = complete(server, " It was")
    for writers, readers in (((), local_hosts(2)), ((), local_hosts(4)), (local_hosts(2), ())):
        folder = tmp_path_factory.mktemp("cache")
        options = ("--device", device, "--exact", "--cache-dir", folder)
        with Server(rorqual, *options, *writers) as server:
            assert complete(server, "")[0] == 0
        with Server(rorqual, *options, *readers) as server:
            cached, logprobs = complete(server, " It was")
        assert cached >= 256 and logprobs == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize(("ranks", "prefill_exchanges"), [(2, 1), (4, 2)])
def test_exchanges_and_bytes_are_counted(rorqual, device, ranks, prefill_exchanges):
    """A layer has two sums. Decode gathers F32 rows, and prefill all-reduces BF16 ones."""
    layers, width = 3, 256
    model = ("--synthetic", "tiny:q2", "--layers", layers, "--device", device, *local_hosts(ranks))
    if device == "cuda":  # NCCL's all-reduce is one call
        prefill_exchanges = 1
    done = rorqual.run("bench", *model, "--prefill", 128, "--decode", 2, "--skewed")
    counts = re.findall(
        r"in (\w+), rank 0 made (\d+) exchanges a pass, and sent (\d+)", done.stderr
    )
    sums = 2 * layers
    assert [(step, int(exchanges), int(sent)) for step, exchanges, sent in counts] == [
        ("decode", sums, sums * (ranks - 1) * 4 * width),
        ("prefill", sums * prefill_exchanges, sums * 2 * (ranks - 1) * 2 * width // ranks),
    ], done.stderr
    assert f"a sum over {ranks} ranks takes" in done.stderr


def test_info_gives_each_ranks_plan(rorqual):
    model = ("--synthetic", "flash:q2", "--layers", 2, "--experts", 8, "--device", "cpu")
    info = rorqual.json("info", *model, *local_hosts(3), "--split", "4,3,1", "-t", 16, "--json")
    ranks = info["ranks"]
    assert [rank["threads"] for rank in ranks] == [8, 6, 2]
    assert [rank["expert_units"] for rank in ranks] == [[0, 1024], [1024, 1792], [1792, 2048]]
    assert ranks[1]["copied_bytes"] == pytest.approx(3 * ranks[2]["copied_bytes"], rel=1e-3)
    table = rorqual("info", *SMALL, *local_hosts(2), "--split", "3,1")
    assert re.search(r"\n +1 +1 +25.0% +25.0% .* localhost\n", table)


def test_bench_times_one_ranks_share(rorqual):
    model = ("--synthetic", "tiny:q2", "--device", "cpu", "--prefill", 0, "--decode", 2)
    assert rorqual.json("bench", *model, "--share", 2, "--json")[0]["decode_tps"] > 0
    assert "cannot go with" in rorqual.refusal("bench", "--share", 2, *local_hosts(2), status=2)


@pytest.mark.slow
def test_check_passes(rorqual, demo_model, device):
    report = rorqual("check", "-m", demo_model, "--device", device, "-t", 1, *local_hosts(2))
    assert re.search(r"ranks +2\n", report) and "PASSED" in report


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--hosts", ""), 2, "'' is not one"),
        (("--hosts", "localhost,"), 2, "'' is not one"),
        (("--hosts=-V",), 2, "'-V' is not one"),
        (("--hosts", "a b"), 2, "'a b' is not one"),
        (local_hosts(17), 2, "at most 16 ranks"),
        (("--split", "1,1"), 2, "needs --hosts"),
        ((*local_hosts(2), "--split", "1"), 2, "takes 2 whole numbers"),
        ((*local_hosts(2), "--split", "1,1,1"), 2, "takes 2 whole numbers"),
        ((*local_hosts(2), "--split", "1,0"), 2, "takes 2 whole numbers"),
        ((*local_hosts(2), "--gpus", "0,1", "--split", "1,1"), 2, "takes 3 whole numbers"),
        (("--gpus", "0,"), 2, "--gpus takes up to 16 numbers"),
        (("--gpus", "64"), 2, "--gpus takes up to 16 numbers"),
        (("--gpus", "0,1", "--device", "cpu"), 2, "cannot go with --device cpu"),
        (("--gpus", "63,62"), 1, "no usable GPU"),
        ((*local_hosts(2), "--interface", "lo"), 2, "needs another machine"),
        ((*local_hosts(2), "--device", "vulkan"), 1, "not on Vulkan"),
    ],
)
def test_wrong_options_are_refused(rorqual, arguments, status, message):
    assert message in rorqual.refusal("run", "-p", "Hi", *arguments, status=status)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "was ended by signal 9"), (signal.SIGSTOP, "has been silent")],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_is_named_and_a_restart_resumes(
    rorqual, device, long_prompt, tmp_path, number, cause
):
    options = ("--device", device, *local_hosts(3), "--cache-dir", tmp_path)
    with Server(rorqual, *options) as server:
        first = server.chat(long_prompt, max_tokens=2, logprobs=True)
    with Server(rorqual, *options, exit_status=1) as server:
        workers = children(server.process.pid)
        message = error_after(lambda: os.kill(workers[1], number), server)
        assert f"rank 2 (localhost) {cause}" in message
        assert server.process.wait(PATIENCE) == 1
    assert not any(map(is_running, workers))
    with Server(rorqual, *options) as server:
        again = server.chat(long_prompt, max_tokens=2, logprobs=True)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert again["choices"] == first["choices"]


def test_an_idle_server_notices_too(rorqual, device):
    with Server(rorqual, "--device", device, *local_hosts(2), exit_status=1) as server:
        os.kill(children(server.process.pid)[0], signal.SIGTERM)
        server.expect(r"rank 1 \(localhost\) was ended by signal 15")
        assert server.process.wait(PATIENCE) == 1


def test_workers_end_with_their_leader(rorqual, device):
    options = ("--device", device, *local_hosts(3))
    with Server(rorqual, *options, exit_status=-signal.SIGKILL) as server:
        workers = children(server.process.pid)
        with server.endless():
            server.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))
    assert len(workers) == 2


@pytest.fixture
def elsewhere(rorqual, tmp_path):
    """Runs a command with one more host. A stand-in for ssh runs its command in tmp_path/there."""
    for name in ("bin", "here", "there"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/ssh").write_text(
        '#!/bin/sh\nfor command; do :; done\ncd ../there\nexec sh -c "$command"\n'
    )
    (tmp_path / "bin/ssh").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
        "SSH_CONNECTION": "127.0.0.1 1 127.0.0.2 2",
    }
    return lambda *arguments: rorqual.run(
        *arguments, "--hosts", "other.invalid", cwd=tmp_path / "here", env=environment
    )


def test_the_link_can_take_a_named_interface(elsewhere, device):
    done = elsewhere("run", *SUM, "--device", device, "--interface", "lo")
    assert done.stdout == "47 + 38 = 85.\n", done.stderr
    done = elsewhere("run", *SUM, "--device", device, "--interface", "absent0")
    assert done.returncode == 1 and "no network interface 'absent0'" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo rorqual 0.0.9 protocol 1; cat >/dev/null", "runs another version: it says"),
        ("echo Welcome; cat >/dev/null", "did not greet as Rorqual does: it says 'Welcome'"),
        ("echo \"unknown command 'worker'\" >&2; exit 2", "failed: unknown command 'worker'"),
    ],
)
def test_another_program_is_refused_by_name(elsewhere, tmp_path, script, message):
    program = tmp_path / "it's $old"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    done = elsewhere("run", *SUM, "--remote-program", program)
    assert done.returncode == 1 and f"rank 1 (other.invalid) {message}" in done.stderr, done.stderr


def test_a_rank_that_ends_instead_of_connecting_is_named_at_once(rorqual, elsewhere, tmp_path):
    """The leader waits for the connection of the rank with the higher address."""
    program = tmp_path / "relay"
    program.write_text(f"#!{sys.executable}\nPROGRAM = {str(rorqual.path)!r}\n{RELAY}")
    program.chmod(0o755)
    done = elsewhere("run", *SUM, "--remote-program", program)
    assert "rank 1 (other.invalid) failed: told to connect" in done.stderr, done.stderr
    assert time.time() - (tmp_path / "there/ended").stat().st_mtime < NOTICED_WITHIN / 2


def test_other_weights_are_refused_by_name(elsewhere, demo_model, tmp_path):
    def outcome():
        return elsewhere("run", "-m", "/proc/self/cwd/model", *SUM)

    (tmp_path / "here/model").symlink_to(demo_model)
    assert "rank 1 (other.invalid) failed: there is no model at" in outcome().stderr
    shutil.copytree(demo_model, tmp_path / "there/model")
    assert outcome().stdout == "47 + 38 = 85.\n"

    weights = tmp_path / "there/model/model-00001-of-00002.safetensors"
    data = bytearray(weights.read_bytes())
    data[8 + struct.unpack_from("<Q", data)[0]] ^= 1
    weights.write_bytes(data)
    done = outcome()
    assert done.returncode == 1 and "rank 1 (other.invalid) has other weights" in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (struct.pack("<II", 6, 0), "kind 6 is unknown, or out of turn"),
        (struct.pack("<II", 11, 0), "wrong in its length"),
        (struct.pack("<II", 12, 0), "kind 12 is unknown, or out of turn"),
        (struct.pack("<II", 2, 0), "wrong in its length"),
        (struct.pack("<IIq", 2, 8, -1), "wrong in its model's path"),
        (struct.pack("<II", 2, 1 << 30), "impossible size"),
    ],
)
def test_a_worker_refuses_a_wrong_command(rorqual, command, message):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([rorqual.path, "worker"], **pipes) as worker:
        worker.stdin.write(worker.stdout.readline() + command)
        worker.stdin.flush()
        assert worker.wait(PATIENCE) == 1
        assert message in worker.stderr.read().decode()
