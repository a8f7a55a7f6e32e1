"""DeepSeek-V4.1: what runs, and what is refused."""

import itertools
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import deep_v41
import released_files
from conftest import Program
from serving import Server

QUICK = ("--device", "cpu", "-t", 1)
TABLE = "layers.1.engram.embed.weight"


@pytest.fixture(scope="module")
def tiny(root):
    return root / "models/tiny-v41"


@pytest.fixture(scope="module")
def deep(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep-v41")
    deep_v41.write(folder, tiny)
    return folder


@pytest.fixture(scope="module")
def prose(root):
    return json.loads((root / "tests/golden/v41/prompt-0290.json").read_text())["ids"]


@pytest.mark.slow
def test_the_deep_model_gives_the_golden_values(rorqual, root, deep):
    program = Program(rorqual.path.parent / "tests/test_v41_goldens")
    if not program.path.is_file():
        pytest.skip(f"{program.path} is not built")
    with ThreadPoolExecutor() as pool:
        reports = pool.map(
            lambda mode: program(deep, f"*_{mode}_*", cwd=root), ["exact", "default"]
        )
    assert all("token_by_token" in report for report in reports)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_skipping", "test_skipping_reuse"])
def test_skipping_changes_nothing_in_the_deep_model(rorqual, root, deep, name):
    program = Program(rorqual.path.parent / "tests" / name)
    if not program.path.is_file():
        pytest.skip(f"{program.path} is not built")
    assert "a reach of 636" in program(deep, cwd=root)


def test_the_demo_model_answers(rorqual, tiny):
    options = ("-m", tiny, *QUICK, "--temp", 0)
    assert "47 + 38 = 85." in rorqual("run", *options, "-p", "What is 47 + 38?")


def test_dspark_drafts_and_changes_nothing(rorqual, deep, prose):
    body = {"prompt": prose[:9], "max_tokens": 12, "temperature": 0, "logprobs": 3}
    replies = []
    for draft in ("none", "dspark"):
        with Server(rorqual, "-m", deep, "--draft", draft) as server:
            replies.append(server.call("/v1/completions", body))
    assert replies[0]["choices"] == replies[1]["choices"]
    assert [reply["timings"].get("draft_n", 0) > 0 for reply in replies] == [False, True]


def test_a_disk_cache_resumes_within_a_pair(rorqual, tiny, prose, tmp_path):
    options = ("-m", tiny, "--exact", "--cache-dir", tmp_path)
    body = {"max_tokens": 1, "temperature": 0, "logprobs": 3}
    with Server(rorqual, *options) as server:
        server.call("/v1/completions", body | {"prompt": prose[:271]})
    with Server(rorqual, *options) as server:
        warm = server.call("/v1/completions", body | {"prompt": prose[:272]})
        cold = server.call("/v1/completions", body | {"prompt": prose[:272], "echo": True})
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 271
    scores = [reply["choices"][0]["logprobs"]["token_logprobs"][-1] for reply in (warm, cold)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_a_table_of_100_gb_is_neither_loaded_nor_counted(rorqual, tiny, prose, tmp_path):
    """Its file is a hole. The cache's key would take minutes if it read all of it."""
    least, folder = 128_000_000, shutil.copytree(tiny, tmp_path / "model")
    primes = (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    rows = sum(itertools.islice(primes, 3))
    config, index = folder / "config.json", folder / released_files.INDEX
    settings, places = json.loads(config.read_text()), json.loads(index.read_text())
    table = {TABLE: ("F8_E4M3", [rows, 256]), TABLE[:-6] + "scale": ("F8_E8M0", [rows, 8])}
    settings["text_config"] |= {"engram_vocab_size": least, "engram_num_embeddings": [rows]}
    places["weight_map"] |= dict.fromkeys(table, "table.safetensors")
    config.write_text(json.dumps(settings))
    index.write_text(json.dumps(places))
    try:
        released_files.write_shard(folder / "table.safetensors", table)
        assert "It fits this machine" in rorqual("info", "-m", folder, *QUICK)
        with Server(rorqual, "-m", folder, "--cache-dir", tmp_path / "cache") as server:
            reply = server.call("/v1/completions", {"prompt": prose[:40], "max_tokens": 1})
    finally:
        shutil.rmtree(folder)
    assert reply["usage"]["prompt_tokens"] == 40


def test_bench_measures_again_with_cold_tables(rorqual, demo_model, tmp_path):
    brief = ("--cold", "--prefill", 200, "--decode", 2, *QUICK)
    made_up = ("--synthetic", "tiny-v41:official", "--engram-size", "8M")
    results = json.loads(rorqual("bench", "--json", *made_up, *brief, cwd=tmp_path))
    assert [result.get("cold", False) for result in results] == [False, True]
    assert all(result["prefill_tps"] > 0 and result["decode_tps"] > 0 for result in results)
    assert not list(tmp_path.iterdir())
    assert "this model has none" in rorqual.refusal("bench", "-m", demo_model, *brief, status=2)
    roomy = ("--engram-cache", "9M")
    assert "larger than" in rorqual.refusal("bench", *made_up, *brief, *roomy, status=2)


def test_the_size_of_engrams_cache_changes_no_bit(rorqual, tiny, prose):
    score = ("score", "-m", tiny, *QUICK, "--json", "--chunk", 50, "--decode", 9)
    ids = ("--ids", ",".join(map(str, prose[:140])))
    assert rorqual.json(*score, *ids) == rorqual.json(*score, *ids, "--engram-cache", "1K")


def test_info_and_bench(rorqual, tiny):
    text = rorqual("info", "-m", tiny, *QUICK)
    assert "2 at ratio 1, 2 at ratio 2" in text and "which stay on disk" in text
    assert rorqual("bench", "-m", tiny, *QUICK, "--depth", 700, "--prefill", 16, "--decode", 4)


def test_v4s_drafter_and_v41s_do_not_mix(rorqual, tiny, demo_model, demo_dspark):
    for arguments in [
        ("run", "-m", tiny, "-p", "Hello", "--draft", demo_dspark),
        ("run", "-m", demo_model, "-p", "Hello", "--draft", tiny),
    ]:
        assert "V4.1" in rorqual.refusal(*arguments)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("config.json", ": 617", ": 618", "the tokenizer has 617 token classes"),
        ("config.json", '260,\n    "engram_n_heads": 1', '260,"engram_n_heads": 2', "hashes need"),
        ("model.safetensors.index.json", TABLE, "other", f"{TABLE} is missing"),
        ("model-00002-of-00002.safetensors", "[803,256]", "[256,803]", f"{TABLE} has the shape"),
    ],
)
def test_a_wrong_table_or_tokenizer_is_named(rorqual, tiny, tmp_path, file, old, new, words):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes().replace(old.encode(), new.encode()))
    assert words in rorqual.refusal("info", "-m", folder)
