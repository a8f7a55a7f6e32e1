"""Values far from the usual, and values that are not finite. Run with `--device cuda` too."""

import json
import re

import numpy as np
import pytest

from rescaled import DIFFER, VARIANTS, Model, write_variant

STORY = ("--temp", 0, "-n", 60, "-c", 512, "-p", "Tell me a story about a whale.")
MOST_KL = 3e-3  # the official code's own distance from float32; rounding alone gives a tenth of it


@pytest.fixture(scope="module")
def text(root):
    """Long enough for the indexer to choose among twice the rows that it keeps."""
    ids = json.loads((root / "tests/golden/prompt-0700.json").read_text())["ids"]
    return "--ids", ",".join(map(str, ids[:320])), "--window", 320, "-t", 1


@pytest.mark.parametrize("name", VARIANTS)
def test_a_rescaled_model_agrees_with_the_cpu(rorqual, demo_model, text, tmp_path, device, name):
    if device == "cpu" and name in DIFFER:
        pytest.skip("only the CPU says what this one should give")
    folder = write_variant(tmp_path, name, demo_model)
    truth = ("--against", demo_model if device == "cpu" else folder, "--against-device", "cpu")
    for path in [()] if device == "cpu" else [(), ("--chunk", 1)]:
        done = rorqual.run("score", "-m", folder, "--device", device, *text, *truth, *path)
        assert done.returncode == 0 and "to zero" not in done.stderr, done.stderr
        divergence = float(re.search(r"mean KL +(\S+)", done.stdout)[1])
        print(f"{name} {path}: mean KL {divergence:.1e}")
        assert divergence < MOST_KL


@pytest.mark.parametrize("name", ["streams-high", "inputs-low", "head-input-low"])
@pytest.mark.parametrize("source", ["demo_model", "demo_dspark"])
def test_a_rescaled_drafter_drafts_as_before(rorqual, request, tmp_path, device, source, name):
    def accepted_share(folder):
        done = rorqual.run("run", "-m", folder, "--device", device, "--draft", "model", *STORY)
        assert done.returncode == 0, done.stderr
        accepted, drafted = re.search(r"(\d+) of (\d+) drafts accepted", done.stderr).groups()
        return int(accepted) / int(drafted)

    original = request.getfixturevalue(source)
    before = accepted_share(original)
    # The epsilon's changed weight may turn a near tie, and with it the rest of the story.
    assert before > 0.1 and accepted_share(write_variant(tmp_path, name, original)) > before / 2


@pytest.mark.parametrize(
    "tensor",
    [
        r"layers\.1\.ffn\.gate\.bias",
        r"layers\.1\.attn\.indexer\.compressor\.norm",
        r"layers\.1\.attn\.indexer\.weights_proj",
        r"layers\.2\.ffn_norm",
        r"layers\.2\.attn\.attn_sink",
        r"^head\.weight",
    ],
)
def test_one_nan_among_the_weights_ends_a_reply(rorqual, demo_model, tmp_path, device, tensor):
    model = Model(demo_model)
    [(dtype, array)] = model.find(tensor)
    array.flat[1] = np.nan if dtype == "F32" else 0x7FC0
    prompt = ("--raw", "-p", "one two three four " * 50, "-n", 4, "-c", 512)
    assert "not finite" in rorqual.refusal(
        "run", "-m", model.write(tmp_path), "--device", device, *prompt
    )


def test_weights_that_the_gpu_loses_are_announced(rorqual, demo_model, tmp_path, device):
    model = Model(demo_model)
    model.times(r"layers\.1\.ffn\.experts\.2\.w1\.scale", -30)
    done = rorqual.run("run", "-m", model.write(tmp_path), "--device", device, *STORY)
    assert done.returncode == 0 and ("to zero" in done.stderr) == (device != "cpu")
