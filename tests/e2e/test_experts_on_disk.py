"""A model that is larger than --host-memory, on the CPU."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from rank_processes import local_hosts, require_gloo
from serving import PATIENCE, Server, events

EXPERTS = 256
PROMPT = "all work and no play " * 20
REPLY = ("--raw", "-p", PROMPT, "-n", 30, "--ignore-eos", "--seed", 1)
PLAN = ("--device", "cpu", "-t", 1, "-c", 1024, "--batch", 128)
MIB = 1 << 20


@pytest.fixture(scope="module")
def model(rorqual, tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "my model.gguf"
    rorqual("synth", "tiny:q2", "--experts", EXPERTS, "--skewed", "--draft", "mtp", "-o", path)
    return path


@pytest.fixture(scope="module")
def cap(rorqual, model):
    """In MiB: the least that will do, and room for the KV cache and about half the experts."""
    said = rorqual.refusal("run", "-m", model, *PLAN, *capped(1), *REPLY)
    return 55 + int(re.search(r"--host-memory allows only .* needs over (\d+)", said)[1])


def capped(mebibytes):
    return "--host-memory", f"{mebibytes}M"


@pytest.fixture
def own_cache(tmp_path):
    return {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}


def test_the_reply_is_the_same_as_from_memory(rorqual, model, cap, own_cache):
    run = ("run", "-m", model, *PLAN, *REPLY)
    whole = rorqual(*run, "--draft", "none")
    for draft in ("none", "model"):
        done = rorqual.run(*run, *capped(cap), "--draft", draft, **own_cache)
        assert done.stdout == whole
        assert "read from disk" in done.stderr


def test_the_ranks_of_a_machine_divide_the_cap(rorqual, model, cap, own_cache):
    require_gloo(rorqual)
    run = ("run", "-m", model, *PLAN, *REPLY, "--draft", "none", *local_hosts(2))
    done = rorqual.run(*run, *capped(2 * cap), **own_cache)
    assert done.stdout == rorqual(*run)
    assert re.search(r"on rank 1 \(localhost\), .* read from disk", done.stderr), done.stderr


def test_info_gives_the_tiers_and_a_speed_from_the_counts(rorqual, model, cap, own_cache):
    options = ("-m", model, *PLAN, *capped(cap), "--draft", "none")
    plan = rorqual("info", *options, **own_cache)
    in_ram, on_disk = (int(re.search(rf"{tier} +(\d+) \(", plan)[1]) for tier in ("RAM", "disk"))
    assert in_ram > 0 and on_disk > 0 and (in_ram + on_disk) % EXPERTS == 0
    assert re.search(r"disk +[\d.]+ GB/s, measured", plan)
    assert "computed as if all experts were equally busy" in plan

    rorqual("run", *options, *REPLY, **own_cache)
    counts = Path(re.search(r"counts +(/.*)", plan)[1])
    assert sum(map(sum, json.loads(counts.read_text())["picks"])) > 0
    assert "computed from the counts" in rorqual("info", *options, **own_cache)


def test_the_file_stays_out_of_the_process(rorqual, model, cap, own_cache, tmp_path):
    """The cap itself is mostly its allowance for the program, at this size."""

    def resident_file_bytes(*options):
        with Server(rorqual, "-m", model, *PLAN, *options, "--draft=none", **own_cache) as server:
            server.call("/v1/completions", {"prompt": PROMPT, "max_tokens": 5})
            maps = Path(f"/proc/{server.process.pid}/smaps").read_text()
        return 1024 * int(re.search(rf"{re.escape(model.name)}\n.*?Rss: +(\d+)", maps, re.S)[1])

    hashed = ("--cache-dir", tmp_path / "saved")  # which reads every weight
    assert resident_file_bytes(*capped(cap), *hashed) < resident_file_bytes() - 20 * MIB


def test_a_file_that_is_cut_short_ends_requests(rorqual, model, cap, own_cache, tmp_path):
    copy = shutil.copy(model, tmp_path / "copy.gguf")
    options = ("-m", copy, *PLAN, "-c8k", *capped(cap), "--draft=none")
    with Server(rorqual, *options, exit_status=1, **own_cache) as server:
        with server.endless() as stream:
            os.truncate(copy, copy.stat().st_size // 2)
            assert "was changed" in list(events(stream))[-1]["error"]["message"]
        server.process.wait(PATIENCE)


def test_a_cap_needs_a_file(rorqual):
    said = rorqual.refusal("bench", "--synthetic", "tiny:q2", *capped(4000), status=2)
    assert "--host-memory needs a model in a file" in said
