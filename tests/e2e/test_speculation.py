"""Drafters as users meet them: in their files, from the commands, and in the server."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import drafter_files
import gguf_files
from checkpoint_files import read_config
from serving import Server

PROSE = ("--raw", "-p", "It was the best of times, it was", "-n", 24, "--seed", 1)
ON_CPU = ("--device", "cpu", "-t", 1, "-c", 512)
NAMES = {"mtp": "MTP", "dspark": "DSpark"}
KINDS = pytest.mark.parametrize("kind", NAMES)


@pytest.fixture(scope="module")
def folders(demo_model, demo_dspark):
    return {"mtp": demo_model, "dspark": demo_dspark}


@pytest.fixture(scope="module")
def generate(rorqual):
    def run(*arguments, prose=PROSE):
        """The text; the drafts accepted, the drafts checked and the rounds; and the notices."""
        done = rorqual.run("run", *prose, *ON_CPU, *arguments)
        assert done.returncode == 0, done.stderr
        counts = re.search(r"(\d+) of (\d+) drafts accepted in (\d+) rounds", done.stderr)
        return done.stdout, counts and tuple(map(int, counts.groups())), done.stderr

    return run


@pytest.fixture(scope="module")
def forms(folders):
    return {
        (kind, dialect): drafter_files.contents(folder, dialect)
        for kind, folder in folders.items()
        for dialect in ("llama.cpp", "ds4")
    }


@pytest.fixture(scope="module")
def converted(rorqual, folders, tmp_path_factory):
    """A folder with m.gguf, and its drafters mtp-m.gguf and dspark-m.gguf."""
    folder = tmp_path_factory.mktemp("converted")
    for source in folders.values():
        rorqual(
            "convert",
            source,
            "--quant=lossless",
            "--chat-revision=preview",
            "-o",
            folder / "m.gguf",
        )
    return folder


@KINDS
def test_every_form_drafts_as_the_checkpoint_does(
    generate, folders, forms, converted, kind, tmp_path
):
    options = ("--exact", "--draft-tokens", 4)
    text, counts, _ = generate("-m", folders[kind], "--draft", kind, *options)
    assert 0 < counts[0] < counts[1]
    assert generate("--draft", "none", *options)[:2] == (text, None)
    paths = [folders[kind], converted / f"{kind}-m.gguf"]
    for dialect in ("llama.cpp", "ds4"):
        paths.append(drafter_files.write(tmp_path / f"by {dialect}.gguf", *forms[kind, dialect]))
    for path in paths:
        assert generate("-m", converted / "m.gguf", "--draft", path, *options)[:2] == (text, counts)


@KINDS
def test_a_quantised_drafter_leaves_the_text_alone(generate, forms, kind, tmp_path):
    architecture, keys, tensors = forms[kind, "llama.cpp"]
    tensors = gguf_files.with_types(tensors, lambda _: Type.Q8_0)
    path = drafter_files.write(tmp_path / "d.gguf", architecture, keys, tensors)
    text, (accepted, _, rounds), _ = generate("--draft", path)
    assert text == generate("--draft", "none")[0] and accepted > rounds / 4


@KINDS
def test_a_drafter_that_gives_nan_is_only_wrong(generate, forms, kind, device, tmp_path):
    architecture, keys, tensors = forms[kind, "ds4"]
    first_norms = ("enorm.weight", "main_norm.weight")  # a GPU refuses a matrix of NaN at load
    tensors = {name: t * np.nan if name.endswith(first_norms) else t for name, t in tensors.items()}
    path = drafter_files.write(tmp_path / "d.gguf", architecture, keys, tensors)
    text, (accepted, _, _), _ = generate("--draft", path, "--device", device)
    assert text == generate("--draft", "none", "--device", device)[0] and accepted == 0


@pytest.mark.parametrize(
    ("beside", "arguments", "taken"),
    [
        (["mtp-m.gguf"], (), "mtp-m.gguf"),
        (["dspark-a.gguf", "mtp-m.gguf"], (), "mtp-m.gguf"),
        (["A-MTP-Q8_0.GGUF", "Z-DSpark-support-0731.gguf"], (), "Z-DSpark-support-0731.gguf"),
        (["A-MTP-Q8_0.GGUF", "dspark-m.gguf"], ("--draft", "mtp"), "A-MTP-Q8_0.GGUF"),
        (["mtp-m.gguf"], ("--draft", "lookup"), None),
        ([], (), None),
    ],
)
def test_the_drafter_beside_a_gguf_is_found(rorqual, converted, tmp_path, beside, arguments, taken):
    folder = tmp_path / "my models"
    folder.mkdir()
    (folder / "m.gguf").symlink_to(converted / "m.gguf")
    for name in beside:
        kind = "mtp" if "mtp" in name.lower() else "dspark"
        (folder / name).symlink_to(converted / f"{kind}-m.gguf")
    text = rorqual("info", "-m", folder, *ON_CPU, *arguments)
    assert re.findall(r"^  from +(.*)", text, re.MULTILINE) == [f"{folder}/{taken}"] * bool(taken)


FLASH = "DeepSeek-V4-Flash"


@pytest.mark.parametrize(
    ("model", "drafters", "taken"),
    [
        ("Q2/m.gguf", ["dspark-a.gguf"], 0),
        ("Q2/m.gguf", ["DSpark/dspark-a.gguf"], 0),
        ("Q2/m.gguf", ["dspark/dspark-a.gguf", "dspark-b.gguf"], 1),
        ("Q2/m.gguf", ["dspark-a.gguf", "Q2/dspark-b.gguf"], 1),
        ("a/Q2/m.gguf", ["dspark-a.gguf", "a/Q4/dspark-a.gguf"], None),
        ("m-0731.gguf", ["a-DSpark-support.gguf", "b-DSpark-support-0731.gguf"], 1),
        ("m.gguf", ["a-DSpark-support-0731.gguf", "b-DSpark-support.gguf"], 1),
        ("m-0731.gguf", ["dspark-a-0813.gguf"], None),
        (f"{FLASH}-Q2.gguf", [f"{FLASH}-DSpark-support-0731.gguf"], None),
        (f"{FLASH}-Q2-0731.gguf", [f"{FLASH}-DSpark-support.gguf"], None),
        (f"{FLASH}-0731-GGUF/{FLASH}-Q2.gguf", [f"dspark-{FLASH}-0731.gguf"], 0),
    ],
)
def test_the_nearest_drafter_of_the_same_release_is_taken(
    rorqual, converted, tmp_path, model, drafters, taken
):
    root = tmp_path / "models"
    targets = dict.fromkeys(drafters, converted / "dspark-m.gguf") | {model: converted / "m.gguf"}
    for name, target in targets.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(target)
    folder = (root / model).parent
    for given in (root / model, (root / model).name):
        done = rorqual.run("info", "-m", given, *ON_CPU, cwd=folder)
        found = re.findall(r"^  from +(.*)", done.stdout, re.MULTILINE)
        expected = [] if taken is None else [root / drafters[taken]]
        assert [Path(os.path.normpath(folder / path)) for path in found] == expected
        assert ("another model or release" in done.stderr) == (taken is None and "/" not in model)


def test_auto_passes_over_a_drafter_that_does_not_suit(generate, converted, tmp_path):
    (tmp_path / "m.gguf").symlink_to(converted / "m.gguf")
    (tmp_path / "dspark-m.gguf").write_bytes((converted / "dspark-m.gguf").read_bytes()[:200_000])
    text, _, notices = generate("-m", tmp_path / "m.gguf")
    assert re.search("lookup alone: .*dspark-m.gguf", notices)
    (tmp_path / "mtp-other.gguf").symlink_to(converted / "mtp-m.gguf")
    again, _, notices = generate("-m", tmp_path / "m.gguf")
    assert again == text and f"drafter MTP, from {tmp_path}/mtp-other.gguf" in notices


ONES = np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("form", "keys", "tensors", "words"),
    [
        (("mtp", "llama.cpp"), {"embedding_length": 4096}, {}, "embedding_length is 4096"),
        (("mtp", "llama.cpp"), {}, {"output_norm.weight": ONES}, "made for another model"),
        (("mtp", "ds4"), {}, {"mtp.0.h_proj.weight": ONES}, "h_proj.weight has the shape"),
        (("mtp", "ds4"), {}, {"mtp.0.norm.weight": None}, "mtp.0.norm.weight is missing"),
        (("dspark", "llama.cpp"), {"expert_count": 256}, {}, "expert_count is 256"),
        (("dspark", "llama.cpp"), {"target_layers": [41, 42, 43]}, {}, "target layers"),
        (("dspark", "llama.cpp"), {"target_layers": [1] * 9}, {}, "target layers"),
        (("dspark", "ds4"), {"dspark.block_size": 0}, {}, "block size"),
        (("dspark", "ds4"), {"dspark.block_size": 8}, {}, "block size"),
        (("dspark", "ds4"), {"dspark.noise_token_id": 128799}, {}, "noise token"),
        (("dspark", "ds4"), {"dspark.markov_rank": 100}, {}, "Markov rank"),
    ],
)
def test_an_unsuitable_file_is_refused_by_name(
    rorqual, forms, tmp_path, form, keys, tensors, words
):
    architecture, own_keys, own_tensors = forms[form]
    tensors = {name: t for name, t in (own_tensors | tensors).items() if t is not None}
    path = drafter_files.write(tmp_path / "d.gguf", architecture, own_keys | keys, tensors)
    message = rorqual.refusal("run", *PROSE, *ON_CPU, "--draft", path)
    assert words in message and str(path) in message


def test_what_is_no_drafter_for_this_model_is_refused(rorqual, converted, demo_dspark, tmp_path):
    def refusal(*arguments):
        return rorqual.refusal("run", *PROSE, *ON_CPU, *arguments)

    other, short = tmp_path / "other", tmp_path / "short.gguf"
    rorqual("synth", "tiny:official", "-o", other)
    rorqual("synth", "tiny:q2", "--layers", 2, "-o", short)
    for drafter in (converted / "dspark-m.gguf", converted / "mtp-m.gguf", demo_dspark):
        assert "was made for another model than other" in refusal("-m", other, "--draft", drafter)
    assert "another model" in refusal("-m", short, "--draft", converted / "mtp-m.gguf")
    assert "is a model, not a drafter" in refusal("--draft", converted / "m.gguf")
    assert "comes with no drafter" in refusal("-m", short, "--draft", "model")
    assert "comes with no DSpark drafter" in refusal("--draft", "dspark")
    assert __file__ in refusal("--draft", __file__)
    llama = gguf_files.write(tmp_path / "llama.gguf", {}, {"x": ONES}, architecture="llama")
    assert "'llama', which is no drafter" in refusal("--draft", llama)


def test_a_checkpoint_with_a_broken_drafter_still_runs(rorqual, generate, demo_dspark, tmp_path):
    folder = shutil.copytree(demo_dspark, tmp_path / "model")
    config = read_config(folder) | {"dspark_target_layer_ids": [1, 2, 4]}
    (folder / "config.json").write_text(json.dumps(config))
    assert re.search("lookup alone: .*target layers", generate("-m", folder)[2])
    assert "target layers" in rorqual.refusal("run", *PROSE, "-m", folder, "--draft", "model")


def test_saved_states_keep_the_drafters_windows(generate, folders, tmp_path):
    """Each drafter, and none, has a folder of its own, and resumes as it ran cold."""
    runs = [("--draft", "none"), *(("--draft", folder) for folder in folders.values())]
    prose = ("--raw", "-p", "word " * 150, "-n", 24, "--seed", 1)
    cold, warm = (
        [generate("--exact", "--cache-dir", tmp_path, *run, prose=prose) for run in runs]
        for _ in range(2)
    )
    assert len(list(tmp_path.iterdir())) == len(runs)
    for before, after in zip(cold, warm, strict=True):
        assert "(0 cached)" in before[2] and "(0 cached)" not in after[2]
        assert after[:2] == before[:2] and before[0] == cold[0][0]


def test_the_server_drafts_for_all_its_streams(rorqual, server, demo_dspark):
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    enforced = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    settings = [{}, {"temperature": 1, "seed": 3}, {"presence_penalty": 1}]
    settings.append({"response_format": enforced})

    def ask(running, extra):
        return running.chat("What is 47 + 38?", max_tokens=30, **extra)

    with Server(rorqual, "-m", demo_dspark, "--draft=model") as drafting:
        ask(drafting, {})
        before = drafting.metrics()
        with ThreadPoolExecutor(len(settings)) as pool:
            answers = list(pool.map(lambda extra: ask(drafting, extra), settings))
        added = {name: value - before.get(name, 0) for name, value in drafting.metrics().items()}
    for answer, extra in zip(answers, settings, strict=True):
        assert answer["choices"][0]["message"] == ask(server, extra)["choices"][0]["message"]
        assert answer["timings"]["draft_n"] > 0
    assert added["drafted_tokens_total"] == sum(a["timings"]["draft_n"] for a in answers)
    assert added["accepted_tokens_total"] == sum(a["timings"]["draft_n_accepted"] for a in answers)
    assert added["accepted_tokens_total"] > added["draft_rounds_total"]
    assert added["draft_rounds_total"] >= added["drafter_passes_total"] > 0


@pytest.mark.parametrize(
    ("kind", "preset"),
    [(kind, f"tiny:{quant}") for kind in NAMES for quant in ("q2", "official")]
    + [("dspark", "tiny-v41:official")],
)
def test_synth_adds_a_drafter(rorqual, generate, kind, preset, tmp_path):
    path = tmp_path / ("m" if preset.endswith("official") else "m.gguf")
    rorqual("synth", preset, "--draft", kind, "-o", path)
    text, (_, drafted, _), notices = generate("-m", path, "--draft", "model", "--ignore-eos")
    assert drafted > 0 and f"drafter {NAMES[kind]}, from {tmp_path}" in notices
    assert text == generate("-m", path, "--draft", "none", "--ignore-eos")[0]


@pytest.mark.parametrize(
    ("arguments", "drafts"),
    [
        (("--synthetic", "tiny:q2", "--draft", "dspark"), [5, 1, None]),
        (("--synthetic", "tiny:official", "--draft", "mtp", "--draft-tokens", 3), [3, 1, None]),
        (("--draft", "model"), [1, 1, None]),
        (("--draft", "lookup"), [7, 1, None]),
    ],
)
def test_bench_times_a_round(rorqual, arguments, drafts):
    cases = ("--streams", "1,22,33", "--prefill", 0, "--decode", 1, *ON_CPU)
    rounds = [result.get("round") for result in rorqual.json("bench", "--json", *cases, *arguments)]
    assert [r and r["drafts"] for r in rounds] == drafts
    first = rounds[0]
    assert first["cost"] > first["draft_cost"] >= 0 and first["idle_cost"] > 0
    speeds = np.array(first["computed_tps"])
    assert np.allclose(speeds / speeds[0], np.arange(1, drafts[0] + 2), rtol=2e-3)
