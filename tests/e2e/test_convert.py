"""`convert` and `imatrix`, with llama.cpp's `gguf` package as the judge of what they write."""

import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

from checkpoint_files import Stored, read_checkpoint, values, write_checkpoint

Type = gguf.GGMLQuantizationType
BLOCK_TYPES = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS IQ2_XXS
    IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ1_M F16 BF16""".split()  # noqa: SIM905
TEXT = """It was a fine morning, and the whole party walked down to the sea before breakfast. She
had not expected to meet him there, and could hardly tell whether she was glad or sorry. They spoke
of the weather, of the road, and of her sister's health; but of what was in both their minds they
said nothing. <｜User｜>What is 12 + 30?<｜Assistant｜></think>12 + 30 = 42.
"""
OTHER_TEXT = """The letter came on the following day, and was read aloud by her father, who thought
it very proper. Her mother was of a different opinion, and declared that she had never known a young
man behave so ill to a family which had always been kind to him. Nobody chose to contradict her.
"""


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def decoded(tensor):
    plain = tensor.tensor_type == Type.I32
    return (tensor.data if plain else gguf.dequantize(tensor.data, tensor.tensor_type)).ravel()


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def contents(arrays):
    """The arrays' values, in an order that does not depend on their names."""
    return sorted((array.ravel().astype("f4") + 0).tobytes() for array in arrays)


def stacked(tensors, prefixes):
    """A checkpoint's tensors under those prefixes, with each role's experts in one array."""
    for name in tensors:
        if not name.startswith(prefixes) or name.endswith(".scale"):
            continue
        if ".experts." not in name:
            yield values(tensors, name)
        elif ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{e}.") for e in range(6))
            yield np.stack([values(tensors, each) for each in names])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convert")
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture(scope="module")
def lossless(rorqual, demo_model, folder):
    rorqual("convert", demo_model, "--quant", "lossless", "-o", folder / "all.gguf")
    return folder / "all.gguf"


@pytest.fixture(scope="module")
def importance(rorqual, demo_model, folder):
    path = folder / "imatrix.gguf"
    rorqual("imatrix", "-m", demo_model, "--device", "cpu", "-f", folder / "text.txt", "-o", path)
    return path


@pytest.fixture(scope="module")
def small(rorqual, folder):
    """One layer of the demo model's shape, for tests that need no trained weights."""
    rorqual("synth", "tiny:official", "--layers", 1, "-o", folder / "small")
    return folder / "small"


@pytest.fixture(scope="module")
def divergence(rorqual, demo_model):
    def measure(path, text=OTHER_TEXT):
        arguments = ["-m", path, "--against", demo_model, "--device", "cpu", "-p", text, "--json"]
        return rorqual.json("score", *arguments)["mean_kl"]

    return measure


def test_lossless_keeps_every_value(lossless, demo_model, divergence):
    source = read_checkpoint(demo_model)
    expected = stacked(source, ("layers", "embed", "head", "norm", "hc_head"))
    assert contents(map(decoded, tensors_of(lossless).values())) == contents(expected)
    assert divergence(lossless) < 1e-4  # so each has the right name
    assert key(lossless, "rorqual.recipe") == "lossless"
    assert key(lossless, "rorqual.source") == "tiny-v4"
    assert key(lossless, "rorqual.chat_revision_guess") == "preview"


def test_the_mtp_block_gets_a_file_of_its_own(rorqual, lossless, demo_model):
    path, source = lossless.with_name("mtp-all.gguf"), read_checkpoint(demo_model)
    joined = np.hstack([values(source, f"mtp.0.{half}_proj.weight") for half in "eh"])
    del source["mtp.0.e_proj.weight"], source["mtp.0.h_proj.weight"]
    expected = [joined, *stacked(source, ("mtp", "embed", "head", "norm"))]
    found = tensors_of(path)
    assert contents(map(decoded, found.values())) == contents(expected)
    for name, official in [
        ("blk.4.nextn.hnorm.weight", "mtp.0.hnorm.weight"),
        ("blk.4.nextn.shared_head_norm.weight", "mtp.0.norm.weight"),
        ("output_hc_base.weight", "mtp.0.hc_head_base"),
    ]:
        assert np.array_equal(decoded(found[name]), values(source, official))
    assert key(path, "deepseek4.block_count") == 5
    assert key(path, "deepseek4.embedding_length_out") == 4 * key(
        path, "deepseek4.embedding_length"
    )
    assert "only a drafter" in rorqual.refusal("info", "-m", path)


def test_dspark_gets_a_file_of_its_own(rorqual, demo_dspark, tmp_path):
    source = shutil.copytree(demo_dspark, tmp_path / "source")
    rorqual("convert", source, "--quant", "lossless", "-o", tmp_path / "m.gguf")
    path, tensors = tmp_path / "dspark-m.gguf", read_checkpoint(source)
    found = tensors_of(path)
    assert contents(map(decoded, found.values())) == contents(stacked(tensors, "mtp"))
    markov = values(tensors, "mtp.2.markov_head.markov_w1.weight")
    assert np.array_equal(decoded(found["markov_w1.weight"]), markov.ravel())
    assert key(path, "dflash.target_layers") == [2, 3, 4]
    assert key(path, "dflash.hash_layer_count") == 0
    assert "dflash.embedding_length_out" not in gguf.GGUFReader(path).fields
    assert key(tmp_path / "m.gguf", "rorqual.chat_revision_guess") == "0731"


def random_blocks(kind, count, random):
    """Random bytes, less the blocks whose factors are not finite or are too large to multiply."""
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = random.integers(0, 256, (2 * count + 64, block_bytes), "u1")
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[sizes < 1e30][:count]


def test_every_block_type_decodes_as_the_gguf_package_does(rorqual, lossless, tmp_path):
    source = gguf.GGUFReader(lossless)
    writer = gguf.GGUFWriter(tmp_path / "types.gguf", "deepseek4")
    for name, field in source.fields.items():
        if name.startswith(("deepseek4.", "tokenizer.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    kinds, random = [Type[name] for name in BLOCK_TYPES], np.random.default_rng(1)
    for tensor in source.tensors:
        kind, data = tensor.tensor_type, tensor.data
        if kinds and len(tensor.shape) > 1 and tensor.n_elements >= 1 << 17:
            kind = kinds.pop()
            count = tensor.n_elements // gguf.GGML_QUANT_SIZES[kind][0]
            data = random_blocks(kind, count, random).reshape(*data.shape[:-1], -1)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    assert not kinds
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    arguments = ["--quant", "lossless", "--type", "*=F32", "-o", tmp_path / "wide.gguf"]
    rorqual("convert", tmp_path / "types.gguf", *arguments)
    wide = tensors_of(tmp_path / "wide.gguf")
    for name, tensor in tensors_of(tmp_path / "types.gguf").items():
        assert np.array_equal(decoded(wide[name]), decoded(tensor)), tensor.tensor_type.name


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("mxfp4", "MXFP4 MXFP4 Q8_0 Q8_0 F16 F16 F16"),
        ("q2", "IQ2_XXS Q2_K Q8_0 Q8_0 F16 F16 F16"),
        ("Agentic-Q2", "Q2_K Q3_K Q2_K Q8_0 Q8_0 Q8_0 F32"),
    ],
)
def test_a_dry_run_tells_types_and_writes_nothing(rorqual, demo_model, tmp_path, recipe, expected):
    listing = rorqual("convert", demo_model, "--quant", recipe, "--dry-run", cwd=tmp_path)
    types = {words[0]: words[3] for words in map(str.split, listing.splitlines()[::-1])}
    roles = "ffn_up_exps ffn_down_exps ffn_up_shexp attn_q_b attn_compressor_kv indexer.attn_q_b"
    found = [types[f"blk.3.{role}.weight"] for role in [*roles.split(), "ffn_gate_inp"]]
    assert found == expected.split()
    assert not list(tmp_path.iterdir())


def test_parts_hold_the_same_tensors(rorqual, lossless, tmp_path):
    report = rorqual(
        "convert", lossless, "--quant", "lossless", "--split", "8M", "-o", tmp_path / "m"
    )
    parts = sorted(tmp_path.iterdir())
    assert [part.name for part in parts] == [f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert max(part.stat().st_size for part in parts) <= 8 << 20
    assert f" {sum(part.stat().st_size for part in parts)} bytes" in report
    rorqual("convert", parts[1], "--quant", "lossless", "-o", tmp_path / "joined.gguf")
    joined = tensors_of(tmp_path / "joined.gguf")
    assert all(np.array_equal(t.data, joined[n].data) for n, t in tensors_of(lossless).items())


def test_the_importance_matrix_counts_every_row(rorqual, demo_model, folder, tmp_path, device):
    def collect(name, *options):
        text = ["-f", folder / "text.txt", "--chunk", 70]
        rorqual("imatrix", "-m", demo_model, *text, *options, "-o", tmp_path / name)
        return tensors_of(tmp_path / name)

    tokens = len(rorqual.json("tokenize", "-m", demo_model, "-p", TEXT))
    found = collect("fast.gguf", "--device", device)
    for name, exact in collect("exact.gguf", "--device", "cpu", "--exact").items():
        if name.endswith("sum2"):  # summed over experts, since rounding may move a close choice
            ours, theirs = (np.atleast_2d(each.data).sum(0) for each in (found[name], exact))
            assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs), name
    assert found["output.weight.counts"].data.ravel().tolist() == [tokens]
    assert found["blk.2.ffn_down_exps.weight.counts"].data.sum() == 2 * tokens
    assert found["blk.2.ffn_down_exps.weight.in_sum2"].data.shape == (6, 256)
    by_expert = found["blk.1.ffn_up_exps.weight.in_sum2"].data.sum(0)
    assert by_expert == pytest.approx(2 * found["blk.1.ffn_up_shexp.weight.in_sum2"].data, rel=1e-4)


@pytest.mark.slow
def test_the_importance_matrix_agrees_with_llama_cpp(
    rorqual, demo_model, outside_fixture, tmp_path, device
):
    text, path = outside_fixture("tiny-v4/calibration.txt"), tmp_path / "ours.gguf"
    options = ["--device", device, "--tokens", "28k", "-t", 1]
    rorqual("imatrix", "-m", demo_model, "-f", text, *options, "-o", path)
    ours = tensors_of(path)
    for name, tensor in tensors_of(outside_fixture("gguf/tiny-v4.imatrix.gguf")).items():
        theirs = tensor.data.ravel()
        if "attn_output_a" in name:  # we pool its two groups
            theirs = theirs.reshape(2, -1).sum(0) if name.endswith("sum2") else 2 * theirs
        # llama.cpp does not round its cache, which moves about one expert choice in a hundred.
        assert np.linalg.norm(ours[name].data.ravel() - theirs) < 0.02 * np.linalg.norm(theirs), (
            name
        )


def as_legacy(importance, path, calls=4):
    found = tensors_of(importance)
    names = [name.removesuffix(".counts") for name in found if name.endswith("exps.weight.counts")]
    out = struct.pack("<i", len(names))
    for name in names:
        means = found[f"{name}.in_sum2"].data / found[f"{name}.counts"].data.clip(1)
        out += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, means.size)
        out += (calls * means).astype("<f4").tobytes()
    path.write_bytes(out)
    return path


@pytest.mark.slow
def test_more_knowledge_gives_a_better_model(
    rorqual, lossless, importance, divergence, tmp_path, device
):
    def measure(*guidance):
        rorqual("convert", lossless, "--quant", "q2", *guidance, "-o", tmp_path / "m.gguf")
        return divergence(tmp_path / "m.gguf", TEXT), divergence(tmp_path / "m.gguf")

    blind = measure()
    weighted = measure("--imatrix", importance)
    legacy = measure("--imatrix", as_legacy(importance, tmp_path / "old.dat"))
    calibrated = measure("--calibrate", importance.with_name("text.txt"), "--device", device)
    assert calibrated[0] < 0.7 * weighted[0]
    assert max(weighted[0], legacy[0]) < blind[0]
    assert max(blind[1], weighted[1], legacy[1], calibrated[1]) < 0.25


@pytest.mark.slow
def test_fit_beats_one_type_for_all(rorqual, lossless, divergence, tmp_path):
    plain, fitted = tmp_path / "plain.gguf", tmp_path / "fitted.gguf"
    rorqual("convert", lossless, "--quant", "lossless", "--type", "*=Q3_K", "-o", plain)
    size = plain.stat().st_size
    rorqual("convert", lossless, "--fit", size, "--type", "blk.0.attn_kv=F16", "-o", fitted)
    assert 0.99 * size < fitted.stat().st_size <= size
    assert tensors_of(fitted)["blk.0.attn_kv.weight"].tensor_type == Type.F16
    assert divergence(fitted) < 0.7 * divergence(plain)


def test_bytes_do_not_depend_on_threads_and_unreached_experts_are_told(
    rorqual, small, folder, device
):
    outputs = []
    for threads in (1, 3):
        outputs.append(folder / f"{threads}.gguf")
        text = ["--calibrate", folder / "text.txt", "--tokens", 2, "--device", device]
        arguments = ["--quant", "agentic-q2", *text, "-t", threads, "-o", outputs[-1]]
        assert "never reached" in rorqual.run("convert", small, *arguments).stderr
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    exact = values(read_checkpoint(small), "layers.0.ffn.experts.5.w2.weight").ravel()
    rounded = decoded(tensors_of(outputs[0])["blk.0.ffn_down_exps.weight"])[-exact.size :]
    assert np.linalg.norm(rounded - exact) < 0.2 * np.linalg.norm(exact)


def peak_memory(command):
    """In bytes, mapped files included. A child's own rusage would count this process too."""
    peak = 0
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) << 10 if found else peak
            time.sleep(0.002)
    assert process.returncode == 0
    return peak


@pytest.mark.slow
@pytest.mark.parametrize("choice", [["--quant", "lossless"], ["--fit", "1G", "--dry-run"]])
def test_memory_stays_far_below_the_models_size(rorqual, tmp_path, choice):
    source, path = tmp_path / "source.gguf", tmp_path / "m.gguf"
    rorqual("synth", "tiny:mxfp4", "--layers", 4, "--experts", 512, "-o", source)
    peak = peak_memory([rorqual.path, "convert", source, *choice, "-t", 2, "-o", path])
    assert 0 < peak < source.stat().st_size / 4


DIE_AT_SECOND_FLUSH = """
#include <signal.h>
static int flushes;
int fsync(int fd) { return ++flushes == 2 ? raise(SIGKILL) : 0; }
int fdatasync(int fd) { return fsync(fd); }
"""


@pytest.fixture(scope="module")
def run_until_killed(rorqual, tmp_path_factory):
    """Kills a command at its second flush to disk. However fast it runs, it has then saved its
    progress once, and has not yet renamed its output."""
    library = tmp_path_factory.mktemp("preload") / "die.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=DIE_AT_SECOND_FLUSH, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    return lambda *arguments: rorqual.refusal(*arguments, status=-signal.SIGKILL, env=environment)


@pytest.mark.slow
def test_a_killed_conversion_carries_on(rorqual, run_until_killed, lossless, tmp_path):
    path, partial = tmp_path / "m.gguf", tmp_path / "m.gguf.partial"
    arguments = ["convert", lossless, "--quant", "q2", "-t", "1", "-o"]
    path.write_text("older")
    run_until_killed(*arguments, path)
    assert path.read_text() == "older"
    stale = shutil.copy(partial, tmp_path / "other.gguf.partial")
    assert "carried on" in rorqual.run(*arguments, path).stderr
    rorqual(*arguments, tmp_path / "fresh.gguf")
    assert path.read_bytes() == (tmp_path / "fresh.gguf").read_bytes()

    done = rorqual.run("convert", lossless, "--quant", "mxfp4", "-o", stale.with_suffix(""))
    assert done.returncode == 0 and "carried on" not in done.stderr
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_a_killed_importance_matrix_carries_on(rorqual, run_until_killed, lossless, tmp_path):
    text, path, state = tmp_path / "text.txt", tmp_path / "i.gguf", tmp_path / "i.gguf.state"
    text.write_text(TEXT * 8)
    arguments = ["imatrix", "-m", lossless, "--device", "cpu", "-t", "1", "-f", text, "-o"]
    run_until_killed(*arguments, path)
    assert not path.exists()
    shutil.copy(state, tmp_path / "other.gguf.state")
    assert "carried on" in rorqual.run(*arguments, path).stderr
    rorqual(*arguments, tmp_path / "fresh.gguf")
    assert path.read_bytes() == (tmp_path / "fresh.gguf").read_bytes()

    done = rorqual.run(*arguments, tmp_path / "other.gguf", "--chunk", 100)
    assert done.returncode == 0 and "carried on" not in done.stderr
    assert not list(tmp_path.glob("*.gguf.*"))


def test_a_full_disk_leaves_the_older_file(rorqual, lossless, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    path = tmp_path / "m.gguf"
    path.write_text("older")
    arguments = ["convert", lossless, "--quant", "lossless", "-o", path]
    assert f"cannot write {path}" in rorqual.refusal(*arguments, preexec_fn=limit_file_size)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize(
    ("name", "code", "recipe", "words"),
    [
        ("layers.0.attn.wkv.weight", 0x7F, "lossless", "blk.0.attn_kv.weight holds NaN"),
        ("layers.0.ffn.experts.2.w3.scale", 255, "lossless", "ffn_up_exps.weight holds NaN"),
        ("embed.weight", 0x4900, "q2", "too large for F16"),
    ],
)
def test_bad_weights_are_named(rorqual, small, tmp_path, name, code, recipe, words):
    tensors = read_checkpoint(small)
    array = tensors[name].array.copy()
    array[-1, -1] = code
    source = write_checkpoint(
        tmp_path / "m", tensors | {name: Stored(tensors[name].dtype, array)}, small
    )
    assert words in rorqual.refusal("convert", source, "--quant", recipe, "-o", tmp_path / "m.gguf")
    assert not list(tmp_path.glob("*.gguf*"))


def test_bad_requests_are_named(rorqual, small, lossless, importance, tmp_path):
    def refusal(source, *arguments, status=1, output=tmp_path / "m.gguf"):
        return rorqual.refusal("convert", source, *arguments, "-o", output, status=status)

    assert "unknown recipe 'q9'" in refusal(small, "--quant", "q9", status=2)
    assert "PATTERN=TYPE" in refusal(small, "--quant", "q2", "--type", "exps=IQ1_S", status=2)
    assert "matches no matrix" in refusal(small, "--quant", "q2", "--type", "zzz=F16", status=2)
    assert "either --quant" in refusal(small, status=2)
    assert "the smallest types take" in refusal(small, "--fit", "10K")
    assert "another model" in refusal(small, "--quant", "q2", "--imatrix", importance)
    assert "not an importance" in refusal(
        small, "--quant", "q2", "--imatrix", small / "config.json"
    )
    (tmp_path / "link").symlink_to(lossless)
    assert "overwrite the source" in refusal(lossless, "--quant", "q2", output=tmp_path / "link")
    assert "overwrite the source" in refusal(small, "--quant", "q2", output=small / "config.json")
    assert [path.name for path in tmp_path.iterdir()] == ["link"]


def test_imatrix_replaces_no_model(rorqual, small, lossless, importance, tmp_path):
    other = shutil.copytree(small, tmp_path / "other")
    rorqual("convert", small, "--quant", "lossless", "--split", "2M", "-o", other / "m.gguf")
    (other / "begun.gguf.partial").write_bytes(lossless.read_bytes()[:1_000_000])
    before = {path: path.read_bytes() for path in other.iterdir()}
    arguments = ("imatrix", "-m", small, "-t", 1, "-f", importance.parent / "text.txt", "-o")
    for path in before:
        output = str(path).removesuffix(".partial")
        assert "belongs to a model" in rorqual.refusal(*arguments, output)
    assert {path: path.read_bytes() for path in other.iterdir()} == before
    older = shutil.copy(importance, tmp_path / "i.gguf")
    rorqual(*arguments, older)
    assert older.read_bytes() != importance.read_bytes()


def test_the_recommended_sampling_is_carried_over(rorqual, small, tmp_path):
    source = shutil.copytree(small, tmp_path / "source")
    (source / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20}')
    for path in (tmp_path / "a.gguf", tmp_path / "b.gguf"):
        rorqual("convert", source, "--quant", "lossless", "-o", path)
        source = path
        fields = gguf.GGUFReader(path).fields
        found = {name: field.contents() for name, field in fields.items() if "sampling" in name}
        assert found == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
