"""Which chat revision a model gets, and whether as a fact or as a guess."""

import re
import shutil

import gguf
import pytest


@pytest.fixture(scope="module")
def revision_of(rorqual):
    def find(model, **options):
        """The revision, with a question mark if it is a guess."""
        text = rorqual("info", "-m", model, "--device", "cpu", "--draft", "none", **options)
        revision, guess = re.search(r"chat format +(\w+)(, a guess)?", text).groups()
        return revision + "?" * bool(guess)

    return find


@pytest.fixture(scope="module")
def small(rorqual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("revision")
    rorqual("synth", "tiny:official", "--layers", 1, "-o", folder / "small")
    rorqual("convert", folder / "small", "--quant", "lossless", "-o", folder / "small.gguf")
    return folder / "small"


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("run_08134/m.gguf", "preview?"),
        ("run_0813/m.gguf", "preview?"),
        ("backup 2026-0731/m.gguf", "preview?"),
        ("flash/0731/m.gguf", "preview?"),
        ("a/m-07310.gguf", "preview?"),
        ("a/m-imatrix-0731.gguf", "0731?"),
        ("DeepSeek-V4-Pro-0813-GGUF/Q2/m.gguf", "0731?"),
        ("run_08134", "preview?"),
        ("run_0731", "preview?"),
        ("deepseek_v4_flash_0731", "0731?"),
    ],
)
def test_only_a_releases_name_dates_a_model(revision_of, small, tmp_path, place, expected):
    path = tmp_path / place
    if path.suffix:
        path.parent.mkdir(parents=True)
        path.symlink_to(small.with_suffix(".gguf"))
    else:
        shutil.copytree(small, path)
    assert revision_of(path) == revision_of(path.name, cwd=path.parent) == expected


def test_convert_keeps_a_guess_a_guess(rorqual, revision_of, small, tmp_path):
    source = shutil.copytree(small, tmp_path / "Flash-0731")

    def convert(*options, source=source):
        path = tmp_path / f"{source.stem}.out.gguf".replace("0731", "x")
        done = rorqual.run("convert", source, "--quant", "lossless", "-o", path, *options)
        found = revision_of(path)
        stated = "rorqual.chat_revision" in gguf.GGUFReader(path).fields
        assert stated != found.endswith("?")
        assert stated != ("guessing the chat revision" in done.stderr)
        return found

    assert convert() == "0731?"
    assert convert(source=tmp_path / "Flash-x.out.gguf") == "0731?"
    assert convert("--chat-revision", "preview") == "preview"
    (source / "encoding").mkdir()
    for text, revision in (("", "preview"), ("REASONING_EFFORT_PROMPTS = {}", "0731")):
        (source / "encoding/encoding_dsv4.py").write_text(text)
        assert convert() == revision_of(source) == revision


def test_run_announces_a_guess(rorqual, small):
    ask = ("run", "-m", small, "--device", "cpu", "-t", 1, "-p", "Hi", "-n", 1)
    assert "guessing the chat revision preview" in rorqual.run(*ask).stderr
    assert "guessing" not in rorqual.run(*ask, "--chat-revision", "0731").stderr


def test_dsparks_ratios_outlive_a_conversion(rorqual, revision_of, tmp_path):
    rorqual("synth", "tiny:official", "--draft", "dspark", "-o", tmp_path / "a")
    options = ("--quant", "lossless", "--no-drafter")
    rorqual("convert", tmp_path / "a", *options, "-o", tmp_path / "b.gguf")
    assert revision_of(tmp_path / "a") == revision_of(tmp_path / "b.gguf") == "0731?"
    assert revision_of((tmp_path / "a").rename(tmp_path / "Flash-DSpark")) == "preview?"
