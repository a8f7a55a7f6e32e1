"""Reading the command line: nothing is taken for what the user did not mean."""

import re

import pytest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve -hf a/b", "unknown option '-hf'"),
        ("run -hf a/b", "unknown option '-hf'"),
        ("pull -hf a/b", "unknown option '-hf'"),
        ("serve -h 0.0.0.0", "unexpected argument '0.0.0.0'"),
        ("run -ngl 99", "unknown option '-ngl'; none is needed"),
        ("run -ngl99", "unknown option '-ngl99'"),
        ("serve --flash-attn on", "none is needed"),
        ("serve -np 4", "'-np'; here it is --parallel"),
        ("serve --ctx_size=4", "'--ctx_size'; here it is --context"),
        ("chat -hf a/b", "here it is --model, which takes"),
        ("serve --chat-template-kwargs {}", "here it is --think, or --no-think"),
        ("serve --log-file a.log", "none is needed, since notices"),
        ("serve --seed 1", "none is needed, since each request may give its own seed"),
        ("run -s 1", "'-s'; here it is --seed"),
        ("-v", "perhaps you meant --version"),
        ("serve -c 0", "not '0'; for the default, leave it out"),
        ("serve -n -1", "not '-1'; for the default, leave it out"),
        ("run --seed -1", "not '-1'; for the default, leave it out"),
        ("run -np 4", "unknown option '-np'; see"),
        ("run --contxet 4", "perhaps you meant --context"),
        ("run --top_k 4", "perhaps you meant --top-k"),
        ("run --thread 4", "perhaps you meant --threads"),
        ("info -json", "perhaps you meant --json"),
        ("run --quux", "unknown option '--quux'; see"),
        ("run a.gguf -m b.gguf", "the model is given twice"),
        ("run -m a.gguf b.gguf", "unexpected argument 'b.gguf'"),
        ("run a.gguf Hello", "'Hello'; text goes after -p"),
        ("run --think false", "unexpected argument 'false'"),
        ("sevre", "perhaps you meant serve"),
        ("ls", "perhaps you meant list"),
        ("a.gguf", "a model follows a command"),
        ("completion fish", "bash and zsh"),
        ("rm ../..", "is not OWNER/REPO"),
        ("run -fa", "unknown option '-fa'"),
        ("run -no-cnv", "unknown option '-no-cnv'"),
        ("info -model=a.gguf", "unknown option '-model'"),
        ("convert a -ofreq", "unknown option '-ofreq'"),
        ("serve --keep 100", "unknown option '--keep'"),
        ("serve --he", "unknown option '--he'"),
        ("serve --api-keys=secret", "unknown option '--api-keys';"),
        ("serve --no-think=false", "--no-think takes no value"),
        ("serve --api-key --no-think", "--api-key needs a value"),
        ("run -p a --cache-dir --exact", "--cache-dir needs a value"),
        ("run -f a -f b", "--file is given twice"),
        ("chat --system a --system b", "--system is given twice"),
        ("bench --depth 0 --depth 1k", "--depth is given twice"),
        ("serve --host 127.0.0.1 --host ::1", "--host is given twice"),
        ("serve --cache-disk 32", "with its unit, not '32'"),
        ("run --cache-ram 8192", "with its unit"),
        ("info --gpu-memory 23.5", "with its unit"),
        ("convert a --fit 72", "with its unit"),
        ("convert a --split 48iB", "with its unit"),
        ("serve --timeout 5m", "a whole number of seconds"),
        ("pull a b", "unexpected argument 'b'"),
        ("convert", "is missing"),
    ],
)
def test_wrong_usage_is_named(rorqual, arguments, words):
    assert words in rorqual.refusal(*arguments.split(), status=2)


@pytest.mark.parametrize(
    "arguments",
    [
        "pull -h",
        "convert --help a",
        "convert --help -- -a",
        "serve --cache-ram 0 --cache-disk 32B --gpu-memory 1.5GiB --help",
        "convert --fit 4625000 --split 48gb --help",
        "run -t1 -c8k -c16k -mmodel.gguf -n 3 --help",
    ],
)
def test_sound_usage_is_taken(rorqual, arguments):
    assert rorqual(*arguments.split()).startswith("Usage: rorqual ")


def test_text_may_look_like_an_option(rorqual):
    assert rorqual("tokenize", "-p", "--plain") == rorqual("tokenize", input="--plain")


def test_the_model_may_be_a_plain_argument(rorqual, demo_model):
    ids = rorqual("tokenize", "-m", demo_model, "-p", "Hello")
    assert rorqual("tokenize", demo_model, "-p", "Hello") == ids
    assert rorqual("tokenize", "-p", "Hello", demo_model) == ids
    assert "absent" in rorqual.refusal("tokenize", "absent", "-p", "Hello")
    assert "text goes after -p" in rorqual.refusal("run", "What is 47 + 38?", status=2)


def test_a_prompt_and_a_file_are_joined(rorqual, tmp_path):
    file = tmp_path / "my notes.txt"
    file.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    ids = rorqual("tokenize", "-p", "Read:\n\none\ntwo\n")
    assert rorqual("tokenize", "-f", file, "-p", "Read:") == ids
    assert rorqual("tokenize", "-p", "Read:", "-f", "-", input="one\ntwo\n") == ids
    assert rorqual("tokenize", "-p", "a", "-f", "-", input="") == rorqual("tokenize", "-p", "a")

    def times(*arguments, **options):
        done = rorqual.run("run", "-t1", "-n1", "--device=cpu", *arguments, **options)
        return re.search(r"prompt:? (\d+)", done.stderr)[1]

    assert times("-p", "Read:", "-f", file) == times("-p", "Read:\n\none\ntwo")
