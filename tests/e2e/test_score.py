"""`rorqual score`."""

import json
import math
from statistics import fmean

import pytest


@pytest.fixture(scope="module")
def golden(root):
    return json.loads((root / "tests/golden/prompt-0129.json").read_text())


def ids_option(ids):
    return "--ids", ",".join(map(str, ids))


def mean_error(got, wanted):
    return fmean(abs(a - b) for a, b in zip(got, wanted, strict=True))


@pytest.mark.parametrize("chunk", [(), ("--chunk", 1), ("--chunk", 37)])
def test_it_gives_the_golden_values(rorqual, golden, device, chunk):
    options = ("--exact", "--json", "--top", 16, "--device", device, *chunk)
    result = rorqual.json("score", *ids_option(golden["ids"]), *options)
    assert result["ids"] == golden["ids"]
    assert mean_error(result["next_logprob"], golden["next_logprob"]) < 2e-3
    assert fmean(map(mean_error, result["top_logprobs"], golden["top_logprobs"])) < 2e-3
    assert [row[0] for row in result["top_ids"]] == [row[0] for row in golden["top_ids"]]
    assert result["perplexity"] == pytest.approx(math.exp(-fmean(result["next_logprob"])))


def test_a_file_is_scored_with_its_markers_and_no_bos(rorqual, tmp_path):
    (tmp_path / "text").write_bytes("\ufeffone\r\ntwo</think>".encode())
    ids = rorqual("tokenize", "-p", "one\ntwo</think>")
    result = rorqual.json("score", "-f", tmp_path / "text", "--json")
    assert result["ids"] == json.loads(ids)
    assert f"{result['perplexity']:.6g}" in rorqual("score", "--ids", ids)


def test_windows_score_their_second_halves_from_an_empty_cache(rorqual, golden):
    ids, options = golden["ids"][:50], ("--json", "--exact")
    result = rorqual.json("score", *ids_option(ids), "--window", 20, "--chunk", 7, *options)
    scored = [i for i, value in enumerate(result["next_logprob"]) if value is not None]
    assert scored == [*range(10, 19), *range(30, 39)] and result["predictions"] == 18
    alone = rorqual.json("score", *ids_option(ids[20:40]), *options)
    assert mean_error(result["next_logprob"][30:39], alone["next_logprob"][10:]) < 2e-3


def test_divergence_is_that_of_the_base_from_the_model(rorqual, golden, tmp_path):
    other = tmp_path / "random.gguf"
    rorqual("synth", "tiny:q2", "-o", other)
    options = (*ids_option(golden["ids"][:6]), "--json", "--top", 99999)

    def rows(result):
        pairs = zip(result["top_ids"], result["top_logprobs"], strict=True)
        return [dict(zip(*pair, strict=True)) for pair in pairs]

    result = rorqual.json("score", "--against", other, *options)
    base = rorqual.json("score", "--synthetic", "tiny:q2", *options)
    pairs = list(zip(rows(base), rows(result), strict=True))
    divergence = fmean(sum(math.exp(p[t]) * (p[t] - q[t]) for t in p) for p, q in pairs)
    assert result["mean_kl"] == pytest.approx(divergence, rel=1e-4)
    assert result["top1_agreement"] == pytest.approx(
        fmean(next(iter(p)) == next(iter(q)) for p, q in pairs)
    )

    same = rorqual.json("score", "--against-device", "cpu", "--device", "cpu", *options)
    assert (same["mean_kl"], same["top1_agreement"]) == (0, 1)


def test_one_token_has_a_prediction_and_no_perplexity(rorqual):
    result = rorqual.json("score", "--ids", 0, "--json")
    assert (result["next_logprob"], len(result["top_ids"]), result["perplexity"]) == ([], 1, None)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ((), 2, "either --ids"),
        (("--ids", "1,2x"), 2, "not '2x'"),
        (("--ids", "1,1536"), 1, "id 1536 is out of range"),
        (("--ids", "-1"), 1, "id -1 is out of range"),
        (("--ids", "1,4294967297"), 1, "out of range"),
        (("-p", ""), 1, "nothing to score"),
        (("--ids", "1,2,3", "-c", 2), 1, "--window"),
        (("--ids", "1,2,3", "--window", 4), 1, "lower --window"),
        (("--ids", "1", "--chunk", 0), 2, "--chunk takes"),
        (("--ids", "1", "--layers", 2), 2, "need --synthetic"),
        (("--ids", "1", "--against", "missing.gguf"), 1, "missing.gguf"),
    ],
)
def test_bad_input(rorqual, arguments, status, words):
    assert words in rorqual.refusal("score", *arguments, status=status)


def test_rounding_does_not_scramble_a_deep_random_model(rorqual):
    """Otherwise comparing two back ends on it would show nothing."""
    ids = ",".join(str(37 * i % 1536) for i in range(64))
    model = ("--synthetic", "tiny:q2", "--layers", 43, "--device", "cpu", "--ids", ids, "--json")
    exact, rounded = (
        rorqual.json("score", *model, *mode)["next_logprob"] for mode in (["--exact"], [])
    )
    error = fmean(abs(a - b) for a, b in zip(exact, rounded, strict=True))
    unrelated = fmean(abs(a - b) for a, b in zip(exact[1:], rounded, strict=False))
    assert error < unrelated / 4
