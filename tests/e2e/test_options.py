"""Reading the command line: nothing is taken for what the user did not mean."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve -hf a/b", "unknown option '-hf'"),
        ("run -hf a/b", "unknown option '-hf'"),
        ("pull -hf a/b", "unknown option '-hf'"),
        ("serve -h 0.0.0.0", "unexpected argument '0.0.0.0'"),
        ("run -ngl 99", "unknown option '-ngl'"),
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
