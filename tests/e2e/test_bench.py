"""`rorqual bench` and `rorqual info`. Nothing here depends on how fast the machine is."""

import re

import gguf
import numpy as np
import pytest

from checkpoint_files import Stored, read_checkpoint, write_checkpoint

BRIEF = ("--prefill", 10, "--decode", 2, "-t", 1)


def test_every_depth_with_every_number_of_streams(rorqual, device):
    grid = ("--depth", "0,1k", "--streams", "1,3", "--device", device)
    results = rorqual.json("bench", "--synthetic", "tiny:q2", "--json", *grid, *BRIEF)
    assert [(r["depth"], r["streams"]) for r in results] == [(0, 1), (0, 3), (1024, 1), (1024, 3)]
    for result in results:
        assert result["prefill_tps"] > 0 and result["decode_tps"] > 0
        assert (result["distinct_experts"] == 2) == (result["streams"] == 1)


def test_the_share_of_bandwidth_counts_the_weights_that_a_step_reads(rorqual, tmp_path):
    path = tmp_path / "m.gguf"
    rorqual("synth", "tiny:q2", "-o", path)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    expert = sum(size for name, size in sizes.items() if "_exps" in name) / 6
    partly_read = "_exps|token_embd|tid2eid|_ape"
    dense = sum(size for name, size in sizes.items() if not re.search(partly_read, name))
    for result in rorqual.json("bench", "-m", path, "--json", "--streams", "1,3", *BRIEF):
        steps_a_second = result["decode_tps"] / result["streams"]
        step_bytes = result["bandwidth_share"] * result["bandwidth"] / steps_a_second
        # The rest is a few rows of the KV cache. One expert more or less would be 4%.
        assert step_bytes == pytest.approx(dense + result["distinct_experts"] * expert, rel=0.01)


@pytest.mark.parametrize("skipped", ["prefill", "decode"])
def test_zero_skips_a_half(rorqual, skipped):
    tokens = {"prefill": 10, "decode": 2} | {skipped: 0}
    (result,) = rorqual.json("bench", "--json", "-t1", *(f"--{k}={n}" for k, n in tokens.items()))
    assert [half for half in tokens if result[f"{half}_tps"] == 0] == [skipped]


def test_each_prompt_length_has_a_row_and_decoding_is_timed_once(rorqual):
    results = rorqual.json("bench", "--json", "-t1", "--prefill=3,10", "--decode=2")
    assert [(r["prompt"], r["decode_tps"] > 0) for r in results] == [(3, True), (10, False)]
    for result in results:
        tokens = result["prefill_tps"] * result["prefill_ms"] / 1000
        assert tokens == pytest.approx(result["prompt"], rel=1e-4)


def test_skewed_routing_uses_fewer_experts(rorqual):
    many = ("--synthetic", "tiny:q2", "--experts", 128, "--streams", 64, "--prefill", 0)
    (even,), (skewed,) = (
        rorqual.json("bench", "--json", "--decode", 1, *many, *more) for more in ((), ("--skewed",))
    )
    assert skewed["distinct_experts"] < 0.6 * even["distinct_experts"]


def test_the_profile_gives_each_stage_its_floor(rorqual, device):
    text = rorqual("bench", "--profile", "--device", device, *BRIEF)
    assert "a decode step, 1 rows" in text and "a prefill batch, 10 rows" in text
    assert len(re.findall(r"^  total +[\d.]+ +[\d.]+ +[\d.]+% +[\d.]+$", text, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("tensor", "value", "words"),
    [
        ("layers.2.ffn.gate.weight", 0, "routing has collapsed"),
        ("head.weight", np.nan, "not finite"),
    ],
)
def test_a_meaningless_speed_is_refused(rorqual, demo_model, tmp_path, tensor, value, words):
    tensors = read_checkpoint(demo_model)
    tensors[tensor] = Stored("F32", np.full(tensors[tensor].array.shape, value, np.float32))
    model = write_checkpoint(tmp_path / "model", tensors, like=demo_model)
    assert words in rorqual.refusal("bench", "-m", model, *BRIEF)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("--depth", "1,,2"), 2, "--depth takes"),
        (("--streams", "65"), 2, "from 1 to 64"),
        (("--prefill", 0, "--decode", 0), 2, "nothing to time"),
        (("--synthetic", "whale:q2"), 2, "whale"),
        (("--synthetic", "tiny:q2", "-m", "x"), 2, "not both"),
        (("--synthetic", "tiny:q2", "--draft", "model"), 2, "say --draft mtp or"),
        (("--skewed",), 2, "need --synthetic"),
        (("--placement", "best"), 2, "unknown placement"),
        (("--depth", "4k", "-c", 100), 1, "need -c 4608"),
    ],
)
def test_bad_input(rorqual, arguments, status, words):
    assert words in rorqual.refusal("bench", *arguments, status=status)


def test_info_describes_the_model_and_the_plan(rorqual):
    text = rorqual("info", "-c", "4k", "--parallel", 3, "--device", "cpu")
    for line in "layers +4:", "experts +6 ", "FP4 +2.4 MiB", "context +4096 ", "streams +3$":
        assert re.search(f"^ +{line}", text, re.MULTILINE), line
