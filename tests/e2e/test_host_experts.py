"""A model that the GPU cannot hold whole, as users meet it. These need `--device cuda`."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from serving import Server

EXPERTS = 128
MISSING_MIB = 24
PROMPT = "all work and no play " * 30  # long enough for a batch that fetches the experts
REPLY = ("--raw", "-p", PROMPT, "-n", 100, "--ignore-eos", "--seed", 1)


@pytest.fixture(scope="module")
def crowded(request, rorqual, tmp_path_factory):
    """Gives the options for a model, with that --draft, on a card that lacks room for it."""
    if "cuda" not in request.config.getoption("device"):
        pytest.skip("it needs --device cuda")
    path = tmp_path_factory.mktemp("crowded") / "m.gguf"
    rorqual("synth", "tiny:q2", "--experts", EXPERTS, "--skewed", "--draft", "mtp", "-o", path)

    def options(draft):
        whole = ("-m", path, "--device", "cuda", "-t", 3, "-c", 1024, "--batch", 128)
        total = re.search(r"total +([\d.]+) MiB", rorqual("info", *whole, "--draft", draft))
        return (*whole, "--draft", draft, "--gpu-memory", f"{float(total[1]) - MISSING_MIB}M")

    return options


@pytest.fixture
def own_cache(tmp_path):
    return {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path / "my cache")}}


def test_counts_are_remembered_where_info_says(rorqual, crowded, own_cache):
    options = crowded("none")
    plan = rorqual("info", *options, **own_cache)
    assert 0 < int(re.search(r"in RAM +(\d+)", plan)[1]) < 4 * EXPERTS
    path = Path(re.search(r"counts +(.*)", plan)[1])

    def remembered_after(*more):
        rorqual("run", *options, *REPLY, *more, **own_cache)
        return sum(map(sum, json.loads(path.read_text())["picks"]))

    first = remembered_after()
    assert first > 0
    assert remembered_after("--placement", path) == first
    assert remembered_after() > 1.8 * first
    path.write_text("damaged")
    assert str(path) in rorqual.refusal("run", *options, *REPLY, "--placement", path)
    assert remembered_after() == pytest.approx(first, rel=0.2)


def test_moving_takes_picks_from_the_cpu(rorqual, crowded):
    def host_percent(placement):
        timing = ("--prefill", 0, "--decode", 400, "--json", "--placement", placement)
        return rorqual.json("bench", *crowded("none"), *timing)[0]["host_percent"]

    assert host_percent("auto") < 0.7 * host_percent("fixed")


def test_a_fixed_placement_repeats_whatever_is_drafted(rorqual, crowded):
    def reply(options, *more):
        return rorqual("run", *options, *REPLY, "--placement", "fixed", *more)

    alone, with_mtp = crowded("none"), crowded("mtp")
    assert reply(alone) == reply(alone, "--draft", "lookup", "-t", 2)
    assert reply(with_mtp, "--draft-tokens", 1) == reply(with_mtp, "--draft-tokens", 5)


def test_the_server_drafts_for_many_streams(rorqual, crowded, own_cache):
    def ask(seed):
        body = {"prompt": PROMPT[seed:], "max_tokens": 50, "ignore_eos": True, "seed": seed}
        return server.call("/v1/completions", body)["usage"]["completion_tokens"]

    with Server(rorqual, *crowded("mtp"), "--parallel", 4, **own_cache) as server:
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, range(8))) == [50] * 8
        assert any(value for name, value in server.metrics().items() if "drafted_tokens" in name)
