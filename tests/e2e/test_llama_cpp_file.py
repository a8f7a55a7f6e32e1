"""The demo model as llama.cpp quantised and split it, against llama.cpp's own results on it."""

import pytest

PERPLEXITY = 20.757  # llama-perplexity -c 1024, at commit 34af94cd9
ANSWERS = {
    "Hello!": "Hello! I am tiny-v4, a tiny demo model. How can I help?",
    "What is 47 + 38?": "47 + 38 = 85.",
    "Repeat after me: the quick brown fox": "the quick brown fox",
    "Tell me a story about a dragon.": (  # cut at 32 tokens
        "Long ago, there was a brave dragon named Ada. Ada lived near a dark forest and loved to"
    ),
}


@pytest.fixture
def model(outside_fixture, device):
    return ["-m", outside_fixture("gguf/tiny-v4-mix-00001-of-00002.gguf"), "--device", device]


@pytest.mark.parametrize("mode", [[], ["--exact"]], ids=["default", "exact"])
@pytest.mark.parametrize("prompt", ANSWERS)
def test_greedy_answers(rorqual, model, prompt, mode):
    answer = rorqual("run", *model, *mode, "-p", prompt, "--no-think", "--temp", 0, "-n", 32)
    assert answer == ANSWERS[prompt] + "\n"


def test_ids(rorqual, model):
    prompt = "<｜begin▁of▁sentence｜><｜User｜>What is 47 + 38?<｜Assistant｜></think>"
    ids = [0, 1520, 696, 314, 223, 22, 25, 415, 223, 21, 26, 33, 1521, 1524]
    assert rorqual.json("tokenize", *model[:2], "-p", prompt) == ids


@pytest.mark.slow
def test_perplexity(rorqual, model, outside_fixture):
    text = outside_fixture("tiny-v4/heldout.txt")
    result = rorqual.json("score", *model, "-f", text, "--window", 1024, "--json")
    assert result["perplexity"] == pytest.approx(PERPLEXITY, rel=0.005)
