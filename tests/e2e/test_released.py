"""The released models' headers and names, on disk and behind a local hub. No weights are real."""

import hashlib
import itertools
import json
import re
import shutil

import pytest

import gguf_files
import hub_fixture
import local_hub
import released_files

hub = hub_fixture.hub
ON_CPU = ("--device", "cpu", "-t", 1, "-c", 4096)
UNSLOTH = "unsloth/DeepSeek-V4-Flash-0731-GGUF"
DS4 = "antirez/deepseek-v4-gguf"


@pytest.fixture(scope="module")
def released(outside_fixture):
    return outside_fixture("released")


@pytest.fixture(scope="module")
def tokenizer(outside_fixture):
    return outside_fixture("chat/official/tokenizer.json")


@pytest.fixture(scope="module")
def names(released):
    return json.loads((released / "gguf-names.json").read_text())


@pytest.fixture
def sparse(tmp_path):
    """Removed at once, since tools that meet a file of 100 GB may not see its holes."""
    yield tmp_path / "sparse"
    shutil.rmtree(tmp_path / "sparse", ignore_errors=True)


def serve(hub, name, files):
    """With made-up checksums: nothing here is downloaded."""
    hub.name, hub.files, hub.page_size = name, files, 1000
    hub.digests = {path: hashlib.sha256(path.encode()).hexdigest() for path in files}


def field(text, name):
    return re.search(f"^  {name} +(.*)", text, re.MULTILINE)[1]


def gibibytes(text):
    return sum(map(float, re.findall(r"^  weights +([\d.]+) GiB", text, re.MULTILINE)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "size", "drafter", "revision"),
    [
        ("flash", 69_187, 159_609_485_896, "MTP", "preview"),
        ("flash-0731", 72_317, 166_878_536_440, "DSpark", "0731"),
        ("pro", 145_116, 864_704_792_696, "MTP", "preview"),
    ],
)
def test_a_checkpoint_binds_whole(
    rorqual, released, tokenizer, sparse, name, count, size, drafter, revision
):
    tensors, config = released_files.read_list(released / name), released / name / "config.json"
    assert len(tensors) == count
    assert released_files.write_checkpoint(sparse, tensors, config, tokenizer) == size
    text = rorqual("info", "-m", sparse, *ON_CPU, "--draft", "model")
    assert field(text, "kind") == drafter and field(text, "chat format").startswith(revision)
    assert gibibytes(text) == pytest.approx(size / 2**30, abs=0.1)  # two figures, each to 0.1


@pytest.mark.slow
def test_v41s_checkpoint_binds_with_its_drafter(rorqual, outside_fixture, tokenizer, sparse):
    folder, tensors = outside_fixture("chat-v41"), {}
    for entry in json.loads((folder / "checkpoint-tensors.json").read_text())["tensors"]:
        for n, x in itertools.product(*(released_files.numbers(entry.get(k, "-")) for k in "NX")):
            tensors[entry["name"].format(N=n, X=x)] = entry["dtype"], entry["shape"]
    config = folder / "official/config.json"
    assert released_files.write_checkpoint(sparse, tensors, config, tokenizer) == 510_286_023_000
    text = rorqual("info", "-m", sparse, *ON_CPU, "--draft", "model")
    assert field(text, "kind") == "DSpark" and field(text, "Engram").startswith("188.8 GiB")
    assert field(text, "pages").endswith(" 890 bytes a token")
    assert gibibytes(text) == pytest.approx(306.5e9 / 2**30, abs=0.2)  # no tables, and no vision


def test_sglangs_fp8_binds_from_the_hub(rorqual, hub, released, tokenizer, sparse):
    tensors = released_files.with_fp8_experts(released_files.read_list(released / "flash"))
    config = released / "flash-fp8/config.json"
    size = released_files.write_checkpoint(sparse, tensors, config, tokenizer)
    serve(hub, "sgl-project/DeepSeek-V4-Flash-FP8", local_hub.files_in(sparse))
    text = rorqual("info", "-m", hub.name, *ON_CPU, "--draft", "model", env=hub.env)
    assert field(text, "name") == "DeepSeek-V4-Flash-FP8"
    assert gibibytes(text) == pytest.approx(size / 2**30, abs=0.1)
    assert sum(hub.sent) < 32 << 20


def test_nvidias_nvfp4_is_refused_from_its_config(rorqual, hub, released):
    config = released / "flash-nvfp4/config.json"
    shard = {"model-00001-of-00046.safetensors": bytes(5000)}
    serve(hub, "nvidia/DeepSeek-V4-Flash-NVFP4", shard | {"config.json": config})
    assert "NVIDIA's NVFP4" in rorqual.refusal("pull", hub.name, env=hub.env)
    assert hub.sent == [config.stat().st_size]
    assert "NVIDIA's NVFP4" in rorqual.refusal("info", "-m", config.parent)


def test_unsloths_mix_binds_here_and_from_the_hub(rorqual, hub, released, tokenizer, names, sparse):
    sparse.mkdir()
    for path in (released / "flash-0731/config.json", tokenizer):
        shutil.copyfile(path, sparse / path.name)
    shapes = released_files.gguf_shapes(released_files.read_list(released / "flash-0731"))
    paths = {name: sparse / name for name in names[UNSLOTH] if "UD-IQ3_XXS" in name}
    keys, types = gguf_files.model_keys(sparse), released_files.unsloth_iq3_xxs
    size = released_files.write_split_gguf(list(paths.values()), keys, shapes, types)
    assert (len(shapes), size) == (1328, 104_202_502_492)

    serve(hub, UNSLOTH, paths)
    here = rorqual("info", "-m", sparse / "UD-IQ3_XXS", *ON_CPU)
    there = rorqual("info", "-m", f"{UNSLOTH}:UD-IQ3_XXS", *ON_CPU, env=hub.env)
    assert gibibytes(here) == gibibytes(there) == round(size / 2**30, 1)
    assert field(there, "to download") == "97.1 GiB" and sum(hub.sent) < 16 << 20
    assert field(there, "chat format").startswith("0731")
    free = float(re.search(r"of ([\d.]+) GiB", field(there, "total"))[1])
    assert ("does not fit this machine" in there) == (free < size / 2**30)


@pytest.fixture(scope="module")
def stand_ins(rorqual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for kind in ("mtp", "dspark"):
        rorqual("synth", "tiny:q2", "--layers", 3, "--draft", kind, "-o", folder / "m.gguf")
    return {path.name.split("-")[0]: path.read_bytes() for path in folder.iterdir()}


def stand_in_for(name, stand_ins):
    """A small model or drafter. BF16 drafters are the larger ones."""
    kind = re.search("dspark|mtp|$", name.lower())[0] or "m.gguf"
    return stand_ins[kind] + bytes(1000) * ("BF16" in name)


def test_each_of_ds4s_models_is_offered_and_gets_its_drafter(rorqual, hub, names, stand_ins):
    hub.name, hub.page_size = DS4, 1000
    hub.files = {name: stand_in_for(name, stand_ins) for name in names[DS4]}
    hub.digests = {name: local_hub.digest_of(data) for name, data in hub.files.items()}
    offered = re.findall(f"{DS4}:(.*)", rorqual.refusal("pull", DS4, env=hub.env))
    no_models = "support|MTP|Encoder|Layers00-30|Layers-31-output"
    assert offered == [name[:-5] for name in names[DS4] if not re.search(no_models, name)]
    assert len(offered) == 14
    for quant in offered:  # into one cache, so that `info` has the other drafters to pass over
        text = rorqual("info", "-m", f"{DS4}:{quant}", *ON_CPU, env=hub.env)
        rorqual("pull", f"{DS4}:{quant}", env=hub.env)
        text += rorqual("info", "-m", f"{DS4}:{quant}", *ON_CPU, env=hub.env)
        vision, dated = "-Vision-Exp" * ("Vision" in quant), "-0731" * ("0731" in quant)
        drafter = f"DeepSeek-V4-Flash{vision}-DSpark-support{dated}.gguf"
        found = re.findall(r"^  from +(?:.*/)?(.*)", text, re.MULTILINE)
        assert found == ([] if "Pro-" in quant else [drafter] * 2)
    assert not [name for name in hub.snapshot() if "MTP" in name]


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        (f"{UNSLOTH}:UD-IQ2_XXS", "dspark-DeepSeek-V4-Flash-0731-Q8_0.gguf"),
        ("ggml-org/DeepSeek-V4-Flash-0731-GGUF:Q2_K", "dspark-DeepSeek-V4-Flash-0731-MXFP4.gguf"),
    ],
)
def test_a_split_model_gets_the_smallest_drafter(rorqual, hub, names, stand_ins, name, drafter):
    hub.name, quant = name.split(":")
    hub.files = {path: stand_in_for(path, stand_ins) for path in names[hub.name]}
    wanted = {path for path in hub.files if f"-{quant}-0" in path} | {drafter}
    assert len(re.findall(f"{hub.name}:", rorqual.refusal("pull", hub.name, env=hub.env))) == 3
    rorqual("pull", name, env=hub.env)
    assert set(hub.snapshot()) == wanted
    text = rorqual("info", "-m", name, *ON_CPU, env=hub.env)
    assert field(text, "from") == str(hub.root / drafter)
