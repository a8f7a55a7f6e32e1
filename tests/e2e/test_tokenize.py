"""`rorqual tokenize`, against Hugging Face's tokenizer."""

import random

import pytest
from tokenizers import Tokenizer


def awkward_text():
    """Runs of characters from everywhere, some long enough to cross many windows of the encoder."""
    rng = random.Random(0)
    alphabets = [
        " \t\n",
        " ",
        "ab",
        "=-",
        "etaoinshr",
        "0123456789",
        "的一是不了人",
        "<>/think",
        ".,(é\u0301",
    ]
    runs = ["<think>", "<｜User｜>", "\u180e", "\r"]
    for _ in range(1500):
        runs.append("".join(rng.choices(rng.choice(alphabets), k=rng.choice([1, 2, 5, 30, 400]))))
        runs.append(chr(rng.choice([rng.randrange(1, 0xD800), rng.randrange(0x10000, 0x20000)])))
    rng.shuffle(runs)
    return "".join(runs).replace("\r\n", "\r \n")


@pytest.mark.parametrize("official", [False, True])
def test_ids_match_hugging_face(rorqual, demo_model, outside_fixture, official):
    path = (
        outside_fixture("chat/official/tokenizer.json")
        if official
        else demo_model / "tokenizer.json"
    )
    text = awkward_text()
    want = Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids
    assert rorqual.json("tokenize", "-m", path, input=text) == want


def test_a_file_loses_its_bom_and_carriage_returns(rorqual, tmp_path):
    path = tmp_path / "my notes.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert rorqual.json("tokenize", "-f", path) == rorqual.json("tokenize", "-p", "one\ntwo")
    assert rorqual.json("tokenize", "-f", path) != rorqual.json("tokenize", "-p", "one\r\ntwo")


def test_markers_count_unless_plain(rorqual):
    assert rorqual.json("tokenize", "-p", "") == []
    assert len(rorqual.json("tokenize", "-p", "<think>")) == 1
    assert len(rorqual.json("tokenize", "-p", "<think>", "--plain")) > 1


def test_other_encodings_are_refused(rorqual, tmp_path):
    (tmp_path / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    assert "UTF-8" in rorqual.refusal("tokenize", "-f", tmp_path / "latin.txt")
