"""`rorqual run`, and the frame that all commands share."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from checkpoint_files import read_checkpoint, write_checkpoint
from terminals import Terminal

GREEDY = ("--temp", 0, "-t", 1)
STORY = ("-p", "It is a truth", "--raw", "-n", 16, "-t", 1)


def cached_tokens(done):
    return int(re.search(r"\((\d+) cached\)", done.stderr)[1])


def test_the_answer_alone_goes_to_standard_output(rorqual, device, tmp_path):
    done = rorqual.run("run", "-p", "What is 47 + 38?", "--device", device, *GREEDY, cwd=tmp_path)
    assert done.stdout == "47 + 38 = 85.\n"
    assert "demo model" in done.stderr and f"device {device}" in done.stderr
    assert re.search(r"loaded .* s\n.*prompt 14 tokens .* t/s; reply 12 tokens", done.stderr)


def test_reasoning_goes_to_standard_error(rorqual):
    done = rorqual.run("run", "-p", "What is 12 + 13?", "--think", *GREEDY)
    assert done.stdout == "12 + 13 = 25.\n"
    assert "So it is 25." in done.stderr


def test_characters_split_across_tokens(rorqual):
    assert rorqual("run", "-p", "Say hello in emoji.", *GREEDY) == "👋🙂\n"


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_raw_text_continues_as_the_golden_does(rorqual, root, device, draft):
    golden = json.loads((root / "tests/golden/prompt-0003.json").read_text())
    options = ("--raw", "--exact", "-n", 48, "--draft", draft, "--device", device, *GREEDY)
    assert rorqual("run", "-p", golden["text"], *options) == golden["greedy_text"]


@pytest.mark.parametrize("saved", [b"%s", b"%s\n", b"\xef\xbb\xbf%s\r\n"])
def test_a_prompt_as_people_save_it(rorqual, tmp_path, saved):
    path = tmp_path / "my prompt.txt"
    path.write_bytes(saved % b"What is 47 + 38?")
    with path.open("rb") as stream:
        piped = rorqual.run("run", *GREEDY, stdin=stream)
    for done in piped, rorqual.run("run", "-f", path, *GREEDY):
        assert done.stdout == "47 + 38 = 85.\n" and "prompt 14 tokens" in done.stderr


def test_a_seed_repeats_and_filters_narrow(rorqual):
    greedy, drawn = rorqual("run", *STORY, "--temp", 0), rorqual("run", *STORY, "--seed", 1)
    assert drawn == rorqual("run", *STORY, "--seed", 1, "--draft", "lookup")
    assert drawn not in (greedy, rorqual("run", *STORY, "--seed", 2))
    for narrowest in ("--top-k", 1), ("--top-p", 0), ("--min-p", 1):
        assert rorqual("run", *STORY, *narrowest) == greedy


@pytest.mark.parametrize("penalty", ["--repeat-penalty", "--presence-penalty"])
def test_a_penalty_stops_repetition(rorqual, penalty):
    assert rorqual("run", "-p", "What is 11 + 11?", "-n", 6, penalty, 100, *GREEDY).count("1") < 2


def test_a_full_context_cuts_the_reply(rorqual):
    done = rorqual.run("run", "-p", "What is 47 + 38?", "-c", 16, *GREEDY)
    assert done.returncode == 0 and done.stdout == "47\n" and "context is full" in done.stderr


def test_a_prompt_too_long_is_refused_before_loading(rorqual):
    message = rorqual.refusal("run", "-p", "word " * 50, "-c", 20)
    assert "context holds 20" in message and "loaded" not in message


def test_a_cache_folder_serves_only_the_same_weights(rorqual, demo_model, tmp_path):
    tensors = read_checkpoint(demo_model)
    model = write_checkpoint(tmp_path / "model", tensors, like=demo_model)
    ask = ("run", "-m", model, "-p", "What is 47 + 38?", "--cache-dir", tmp_path / "a/b", *GREEDY)
    first, second = rorqual.run(*ask), rorqual.run(*ask)
    assert first.stdout == second.stdout == "47 + 38 = 85.\n"
    assert (cached_tokens(first), cached_tokens(second)) == (0, 13)
    assert cached_tokens(rorqual.run(*ask, "--exact")) == 0

    name = "layers.1.ffn.experts.3.w2.weight"
    tensors[name] = tensors[name]._replace(array=tensors[name].array.copy())
    tensors[name].array[100, 50] ^= 1
    write_checkpoint(model, tensors, like=demo_model)
    assert cached_tokens(rorqual.run(*ask)) == 0


def test_a_failed_cache_write_is_told_and_costs_no_answer(rorqual, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    ask = ("run", "-p", "What is 47 + 38?", "--cache-dir", tmp_path, *GREEDY)
    done = rorqual.run(*ask, preexec_fn=limit_files)
    assert (done.returncode, done.stdout) == (0, "47 + 38 = 85.\n")
    assert done.stderr.count(f"cannot write to the disk cache in {tmp_path}: File too large") == 1


@pytest.fixture
def own_model(demo_model, tmp_path):
    """A copy of the demo model that a test may change."""
    return shutil.copytree(demo_model, tmp_path / "model")


def test_sampling_follows_the_model_unless_it_is_set(rorqual, own_model):
    (own_model / "generation_config.json").write_text('{"top_k": 1}')
    seeded = (*STORY, "--seed", 1)
    assert rorqual("run", "-m", own_model, *seeded) == rorqual("run", *STORY, "--temp", 0)
    assert rorqual("run", "-m", own_model, *seeded, "--top-k", 0) == rorqual("run", *seeded)


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_model_changed_under_it_ends_it(rorqual, own_model, change):
    part = own_model / "model-00002-of-00002.safetensors"
    command = [rorqual.path, "run", "-m", own_model, "-p", "It is", "--raw", "--ignore-eos", "-t1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if change == "truncate":
            os.truncate(part, 0)
        else:
            with part.open("r+b") as file:
                file.write(b"\x7f" * part.stat().st_size)
        _, messages = process.communicate()
    assert process.returncode == 1 and f"{part} was changed while in use" in messages.decode()


def test_the_models_control_characters_reach_a_pipe_but_no_terminal(rorqual, own_model):
    tokenizer = json.loads((own_model / "tokenizer.json").read_text())
    ids, escape = tokenizer["model"]["vocab"], "\u011b"  # as byte-level BPE spells it
    ids["5"], ids[escape] = ids[escape], ids["5"]
    (own_model / "tokenizer.json").write_text(json.dumps(tokenizer))
    ask = ("run", "-m", own_model, "-p", "What is 12 + 13?", "--think", *GREEDY)
    piped = rorqual.run(*ask)
    assert piped.stdout == "12 + 13 = 2\033.\n" and "So it is 2\033." in piped.stderr
    with Terminal(rorqual.path, *ask) as screen:
        shown = re.sub(r"\033\[([02]m|K)", "", screen.expect("reply \\d+ tokens"))
    assert "So it is 2\\x1B." in shown and "13 = 2\\x1B." in shown and "\033" not in shown


def test_nor_do_those_in_a_message(rorqual):
    name = "é\a\b\r\x7f\u009b\t\033]0;"
    with Terminal(rorqual.path, "info", "-m", name) as screen:
        assert "at é\\x07\\x08\\x7F\\xC2\\x9B\t\\x1B]0;" in screen.expect("pass a GGUF")


def test_an_interrupt_ends_it(rorqual):
    command = [rorqual.path, "run", "-p", "It is", "--raw", "--ignore-eos", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, messages = process.communicate()
    assert process.returncode == 130 and b"interrupted" in messages


def test_a_full_output_is_a_failure(rorqual):
    with Path("/dev/full").open("w") as full:
        options = {"capture_output": False, "stdout": full, "stderr": subprocess.PIPE}
        assert "cannot write" in rorqual.refusal("run", *STORY, **options)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ((), 2, "prompt is empty"),
        (("-p", "a", "-f", "absent.txt"), 1, "absent.txt"),
        (("-p", "a", "stray"), 2, "unexpected argument 'stray'"),
        (("-p",), 2, "-p needs a value"),
        (("--nonsense",), 2, "unknown option '--nonsense'"),
        (("-Z",), 2, "unknown option '-Z'"),
        (("--temp", "nan"), 2, "--temp takes a number from 0 to"),
        (("--top-p", "1.5"), 2, "--top-p takes a number from 0 to 1,"),
        (("-n", "1.5"), 2, "whole number"),
        (("-c", "99999999999999"), 2, "to 1048576"),
        (("--seed", "-1"), 2, "--seed takes"),
        (("--gpu-memory", "24 apples"), 2, "a size such as"),
        (("-p", "a", "--draft", "medusa"), 2, "unknown draft 'medusa'; choose auto, none"),
        (("--draft-tokens", "8"), 2, "from 1 to 7"),
        (("-p", "a", "--device", "abacus"), 2, "unknown device"),
        (("-p", "a", "--effort", "some"), 2, "some"),
        (("-p", "a", "--raw", "--think"), 2, "--raw"),
        (("-f", "missing.txt"), 1, "missing.txt"),
        (("-p", "a", "-m", "missing.gguf"), 1, "missing.gguf"),
        (("-p", "a", "--cache-dir", __file__), 1, "cannot keep a cache"),
        (("-p", "a", "--cache-ram", "1000T"), 1, "lower --cache-ram"),
    ],
)
def test_bad_input(rorqual, arguments, status, words):
    assert words in rorqual.refusal("run", *arguments, status=status)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_other_encodings_are_named(rorqual, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("Say café.", encoding)
    assert "UTF-8" in rorqual.refusal("run", "-f", tmp_path / "prompt.txt")


def test_every_command_has_help(rorqual):
    commands = re.findall(r"^  (\w+) ", rorqual("--help"), re.MULTILINE)
    assert {"run", "chat", "score", "bench", "info"} <= set(commands)
    for command in commands:
        text = rorqual(command, "--help")
        assert text.startswith(f"Usage: rorqual {command} ")
        assert max(map(len, text.splitlines()[1:])) <= 100
    assert re.fullmatch(r"rorqual \d+\.\d+\.\d+\n", rorqual("--version"))
    assert rorqual("help", "run") == rorqual("run", "--help")
    assert "Usage" in rorqual.refusal(status=2)
    assert "unknown command" in rorqual.refusal("fly", status=2)
