"""DeepSeek-V4.1 as GGUF: reading both dialects, the tables' own file, `convert` and `pull`."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import hub_fixture
import local_hub
import released_files
import test_convert
import v41_files
from serving import Server
from test_convert import OTHER_TEXT, TEXT, decoded, key, peak_memory, tensors_of
from v41_files import JOINED, array

hub, run_until_killed = hub_fixture.hub, test_convert.run_until_killed
QUICK = ("--device", "cpu", "-t", 1)
PERPLEXITY = 10.515  # llama-perplexity -c 1024, at commit f5e6915c2


@pytest.fixture(scope="module")
def tiny(root):
    return root / "models/tiny-v41"


@pytest.fixture(scope="module")
def llama(tiny):
    return v41_files.llama_cpp(tiny)


@pytest.fixture(scope="module")
def ds4(tiny):
    return v41_files.ds4(tiny)


@pytest.fixture(scope="module")
def parts(llama, tmp_path_factory):
    return v41_files.write_parts(tmp_path_factory.mktemp("parts"), *llama)


@pytest.fixture
def tableless(parts, tmp_path):
    (tmp_path / parts[0].name).symlink_to(parts[0])
    return tmp_path / parts[0].name


@pytest.fixture(scope="module")
def divergence(rorqual, tiny):
    def measure(path, *options, text=OTHER_TEXT):
        arguments = ["-m", path, "--against", tiny, *QUICK, "--exact", "-p", text, "--json"]
        return rorqual.json("score", *arguments, *options)["mean_kl"]

    return measure


def field(text, name):
    return re.search(f"^  {name} +(.*)", text, re.MULTILINE)[1]


def test_llama_cpps_dialect_is_the_checkpoint(parts, divergence):
    assert divergence(parts[0].parent) < 1e-9


def test_ds4s_dialect_is_the_checkpoint_with_its_markers(rorqual, tiny, ds4, divergence, tmp_path):
    path = v41_files.write(tmp_path / "m.gguf", *ds4, alignment=16384)
    assert divergence(path) < 1e-9
    rorqual("convert", path, "--quant", "mxfp4", "-t", 1, "-o", tmp_path / "ours.gguf")
    assert key(tmp_path / "ours.gguf", "tokenizer.ggml.add_bos_token") is False
    ids = [rorqual("tokenize", "-m", m, "-p", TEXT) for m in (tiny, path, tmp_path / "ours.gguf")]
    assert ids[0] == ids[1] == ids[2]


def test_pruned_files_run_alike(rorqual, llama, ds4, tmp_path):
    """ds4's copy of config.json still has all the experts."""
    scores = []
    for (keys, tensors), count in ((llama, "expert_count"), (ds4, "n_routed_experts")):
        kept = {
            n: t[:2] if re.search("_exps|gate_inp|probs_b", n) else t for n, t in tensors.items()
        }
        path = v41_files.write(tmp_path / "m.gguf", keys | {count: 2}, kept)
        scores.append(rorqual.json("score", "-m", path, *QUICK, "-p", TEXT, "--json")["perplexity"])
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_llama_cpps_own_file_has_its_perplexity(rorqual, outside_fixture, device):
    model = ["-m", outside_fixture("gguf/tiny-v41-Q4_K_M.gguf"), "--device", device, "-t", 1]
    text = outside_fixture("tiny-v4/heldout.txt")
    result = rorqual.json("score", *model, "-f", text, "--window", 1024, "--json")
    assert result["perplexity"] == pytest.approx(PERPLEXITY, rel=0.005)


def test_the_table_may_be_named_apart(tiny, ds4, parts, tableless, divergence, tmp_path):
    codes, scales = v41_files.table_bytes(tiny, 1)
    mxfp8 = np.concatenate([scales, codes], -1).reshape(-1, 264)
    own = {name: tensor for name, tensor in ds4[1].items() if "engram_embd" in name}
    for table in (
        parts[1],
        tiny,
        tiny / "model-00002-of-00002.safetensors",
        v41_files.write(tmp_path / "as ds4 has it.gguf", {}, own),
        v41_files.write_type_43(tmp_path / "mxfp8.gguf", mxfp8),
    ):
        assert divergence(tableless, "--engram", table, text="It was a fine morning") < 1e-9


def test_a_swapped_table_counts_and_changes_the_caches_key(
    rorqual, llama, parts, tableless, tmp_path
):
    """As another release's would: the same header, and other bytes."""
    split = {"split.no": 4, "split.count": 5, "split.tensors.count": 1043}
    v41_files.write(tmp_path / parts[1].name, split, {JOINED: -llama[1][JOINED]})
    body, replies = {"prompt": [5, 300, 400] * 100, "max_tokens": 1, "logprobs": 1, "seed": 1}, []
    for apart in ([], ["--engram", parts[1]], []):
        with Server(rorqual, "-m", tableless, "--cache-dir", tmp_path / "cache", *apart) as server:
            replies.append(server.call("/v1/completions", body))
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert cached == [False, False, True]
    assert replies[0]["choices"] != replies[1]["choices"]


def test_a_missing_or_wrong_table_is_named(
    rorqual, tiny, demo_model, llama, parts, tableless, tmp_path
):
    table = llama[1][JOINED]
    short = v41_files.write(tmp_path / "Engram-short.gguf", {}, {JOINED: table[1:]})
    unscaled = v41_files.write_type_43(tmp_path / "f8.gguf", np.ones(table.shape, np.int8))
    for arguments, words in [
        ([tableless], "00002-of-00002.gguf is missing, and with it Engram's table"),
        (
            [tableless, "--engram", short],
            f"{JOINED} has the shape [1, 802, 256], not [1, 803, 256]",
        ),
        ([tableless, "--engram", unscaled], "the unsupported type F8_E4M3 (43)"),
        ([tableless, "--engram", parts[0]], "holds no Engram table"),
        ([tableless, "--engram", tmp_path / "none"], "there is no Engram table at"),
        ([short], "holds only Engram's tables"),
    ]:
        assert words in rorqual.refusal("info", "-m", *arguments)
    assert "no use for" in rorqual.refusal("info", "-m", demo_model, "--engram", tiny, status=2)


def one_class_more(classes):
    return array([*classes[:-1], max(classes[:-1]) + 1 if classes[-1] < max(classes) else 0])


@pytest.mark.parametrize(
    ("dialect", "name", "change", "words"),
    [
        ("llama", "attention.kv_source_layers", None, "the early GGUF dialect"),
        ("llama", "ple.layers", None, "deepseek41.ple.layers is not a list"),
        ("llama", "attention.kv_source_layers", lambda _: [0, 1, 2], "not an index source"),
        ("llama", "attention.indexer.candidate_source_layer", lambda _: 0, "not the last KV"),
        ("llama", "engram.token_map", lambda m: one_class_more(m[0]), "token classes, but"),
        ("llama", "engram.token_map", lambda m: array(m[0][:-1]), "does not give token classes"),
        ("llama", "ple.head_vocab_sizes", lambda _: [263, 269, 270], "hashes need 803"),
        ("llama", "ple.head_offsets", lambda _: [0, 264, 533], "leaves gaps"),
        ("llama", JOINED, None, "Engram's table is missing"),
        ("ds4", "kv_source_layer_ids", lambda _: [2], "layer 0 has no KV source"),
        ("ds4", "engram.token_map", lambda m: one_class_more(m[0]), "vocab_size is 617"),
        ("ds4", "engram.primes", lambda _: [269, 263, 271], "successive primes"),
        ("ds4", "engram.encoding", lambda _: "other", "the unsupported type I8"),
        ("ds4", "config", None, "deepseek41.config"),
        ("ds4", "blk.1.engram_embd.weight", lambda table: table[1:], "has the shape"),
    ],
)
def test_a_wrong_file_is_refused_by_name(rorqual, request, tmp_path, dialect, name, change, words):
    contents = [dict(part) for part in request.getfixturevalue(dialect)]
    holder = contents[name.endswith(".weight")]
    value = holder.pop(name)
    if change:
        holder[name] = change(value)
    path = v41_files.write(tmp_path / "m.gguf", *contents)
    assert words in rorqual.refusal("info", "-m", path)
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("dialect", "table"), [("llama.cpp", "103.0 GiB"), ("ds4", "188.8 GiB")])
def test_the_released_headers_bind(rorqual, outside_fixture, tmp_path, dialect, table):
    """The file is a hole. Its token map is made up, with the real number of classes."""
    listed = json.loads(outside_fixture("chat-v41/gguf-tensors.json").read_text())
    kinds = {"u32": "UINT32", "i32": "INT32", "u64": "UINT64", "f32": "FLOAT32"}
    keys, shapes, types = {}, {}, {}
    for name, kind, value in listed["keys"][dialect][1:]:
        if name.endswith("token_map"):
            value = [token % 99_092 for token in range(129_280)]
        number = gguf.GGUFValueType[kinds.get(kind.rstrip("[]"), kind.rstrip("[]").upper())]
        if value is not None:
            both = (gguf.GGUFValueType.ARRAY, number) if kind.endswith("[]") else (number,)
            keys[name.removeprefix("deepseek41.")] = (value, *both)
    for entry in (entry for entry in listed["tensors"] if dialect in entry):
        for layer in released_files.numbers(entry.get("N", "-")):
            name = entry["name"].format(N=layer)
            shapes[name], types[name] = entry["shape"][::-1], Type[entry[dialect]]
    path = tmp_path / "m.gguf"
    try:
        size = released_files.write_gguf(path, keys, shapes, types.get, v41_files.ARCHITECTURE)
        text = rorqual("info", "-m", path, *QUICK, "-c", 4096)
    finally:
        path.unlink(missing_ok=True)
    assert (len(shapes), size) == (listed["tensor_count"][dialect], listed["tensor_bytes"][dialect])
    weights, engram = field(text, "weights"), field(text, "Engram")
    assert engram.startswith(table)
    assert float(weights.split()[0]) + float(table.split()[0]) == pytest.approx(
        size / 2**30, abs=0.1
    )


def test_lossless_writes_what_llama_cpps_converter_would(rorqual, tiny, llama, tmp_path):
    path, (keys, tensors) = tmp_path / "m.gguf", llama
    rorqual("convert", tiny, "--quant", "lossless", "-t", 1, "-o", path)
    reader = gguf.GGUFReader(path)
    ours = {tensor.name: tensor for tensor in reader.tensors}
    assert ours.keys() == tensors.keys()
    assert all(np.array_equal(decoded(ours[name]), t.ravel()) for name, t in tensors.items())
    for name, value in keys.items():
        if re.match(r"ple\.|engram\.|.*source", name):
            wanted = value[0] if isinstance(value, tuple) else value
            assert reader.fields[f"deepseek41.{name}"].contents() == wanted
    assert "Reasoning Effort" in reader.fields["tokenizer.chat_template"].contents()


def test_tables_have_a_type_and_a_part_of_their_own(rorqual, tiny, tmp_path):
    def table_type(source, *options):
        text = rorqual("convert", source, *options, "-t", 1, "--dry-run")
        return re.search(f"^{JOINED} +\\S+ +-> (\\S+)", text, re.MULTILINE)[1]

    assert table_type(tiny, "--quant", "q2", "--type", "token_embd=F32") == "Q4_K"
    options = ["--quant", "mxfp4", "--type", "per_layer=Q3_K", "--split", "1G", "-t", 1]
    rorqual("convert", tiny, *options, "-o", tmp_path / "m.gguf")
    first, last = sorted(tmp_path.iterdir())
    assert list(tensors_of(last)) == [JOINED]
    assert table_type(first, "--quant", "q2") == "Q3_K"


@pytest.fixture(scope="module")
def random_model(rorqual, tmp_path_factory):
    """It has two tables, every kind of layer, and DSpark."""
    folder = tmp_path_factory.mktemp("random") / "v41"
    rorqual("synth", "tiny-v41:official", "--draft", "dspark", "-t", 1, "-o", folder)
    return folder


def test_the_drafter_drafts_alike_from_each_file(rorqual, random_model, demo_model, tmp_path):
    ours, theirs = tmp_path / "m.gguf", tmp_path / "dspark-s.gguf"
    rorqual("convert", random_model, "--quant", "lossless", "-t", 1, "-o", ours)
    assert key(tmp_path / "dspark-m.gguf", "dflash.target_layers") == [6, 7, 8]
    assert key(tmp_path / "dspark-m.gguf", "dflash.hyper_connection.single_pass") is True
    rorqual("synth", "tiny-v41:mxfp4", "--draft", "dspark", "-t", 1, "-o", tmp_path / "s.gguf")
    assert key(theirs, "dspark.target_layer_ids") == [6, 7, 8]
    body = {"prompt": [5, 300, 400], "max_tokens": 4, "temperature": 0, "logprobs": 2}
    replies = []
    for model, draft in ((random_model, "dspark"), (ours, "dspark"), (ours, theirs)):
        with Server(rorqual, "-m", model, "--exact", "--draft", draft) as server:
            replies.append(server.call("/v1/completions", body))
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]
    assert all(reply["timings"]["draft_n"] > 0 for reply in replies)
    for drafter in (tmp_path / "dspark-m.gguf", theirs):
        assert "the other V4.1" in rorqual.refusal("info", "-m", demo_model, "--draft", drafter)


@pytest.mark.slow
def test_memory_stays_far_below_the_tables_size(rorqual, tmp_path):
    source = tmp_path / "source"
    rorqual("synth", "tiny-v41:official", "--layers", 4, "--engram-size", "128M", "-o", source)
    command = ["convert", source, "--quant", "lossless", "-t", 2, "-o", tmp_path / "m.gguf"]
    assert 0 < peak_memory([rorqual.path, *command]) < 48 << 20
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_calibration_and_fit_give_a_better_model(rorqual, tiny, divergence, tmp_path):
    text, path = tmp_path / "text.txt", tmp_path / "m.gguf"
    text.write_text(TEXT + OTHER_TEXT)
    rorqual("imatrix", "-m", tiny, *QUICK, "-f", text, "-o", tmp_path / "i.gguf")
    losses = []
    for method in ([], ["--imatrix", tmp_path / "i.gguf"], ["--calibrate", text]):
        rorqual(
            "convert",
            tiny,
            "--quant",
            "lossless",
            "--type",
            "blk.3*=Q2_K",
            "--type",
            "engram_kv=Q2_K",
            *method,
            *QUICK,
            "-o",
            path,
        )
        losses.append(divergence(path))
    assert losses[0] > losses[1] > losses[2]
    plan = rorqual("convert", tiny, "--fit", "4M", "-t", 1, "--dry-run")
    table, total = re.search(rf"{JOINED}.* (\d+)\n.*: (\d+) bytes", plan).groups()
    assert 0.98 * (4 << 20) < int(total) - int(table) <= 4 << 20


def test_the_importance_matrix_is_alike_on_each_device(rorqual, tiny, tmp_path, device):
    """The text is long enough for candidates to be picked."""
    text, found = tmp_path / "text.txt", []
    text.write_text(TEXT + OTHER_TEXT + TEXT)
    for options in (["--device", device], ["--device", "cpu", "--exact"]):
        path = tmp_path / f"{len(found)}.gguf"
        rorqual("imatrix", "-m", tiny, "-f", text, "-t", 1, *options, "-o", path)
        found.append(tensors_of(path))
    for name in ("output", "blk.1.engram_kv", "blk.2.indexer.attn_k", "blk.3.attn_output_b"):
        fast, exact = (each[f"{name}.weight.in_sum2"].data for each in found)
        assert np.linalg.norm(fast - exact) < 0.02 * np.linalg.norm(exact), name
        assert found[0][f"{name}.weight.counts"].data.sum() > 36 * 8


@pytest.mark.slow
def test_killed_runs_carry_on_with_what_layers_share(rorqual, run_until_killed, tiny, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    for command in (
        ["imatrix", "-m", tiny, "-f", tmp_path / "text.txt"],
        ["convert", tiny, "--quant", "mxfp4"],
    ):
        results = []
        for name in ("resumed", "fresh"):
            folder = tmp_path / command[0] / name
            folder.mkdir(parents=True)
            arguments = [*command, *QUICK, "-o", folder / "m.gguf"]
            if name == "resumed":
                run_until_killed(*arguments)
            done = rorqual.run(*arguments)
            assert done.returncode == 0 and ("carried on" in done.stderr) == (name == "resumed")
            results.append({path.name: path.read_bytes() for path in folder.iterdir()})
        assert results[0] == results[1]


def serve(hub, files):
    hub.files = files
    hub.digests = {name: local_hub.digest_of(data) for name, data in files.items()}


def test_pull_links_a_shared_table_in_as_the_last_part(rorqual, hub, llama, parts, tmp_path):
    table, first = llama[1][JOINED], f"Q/{parts[0].name}"
    wrong = v41_files.write(tmp_path / "wrong.gguf", {}, {JOINED: table[1:]})
    wide = v41_files.write(tmp_path / "wide.gguf", {}, {JOINED: table})
    narrow = v41_files.write(tmp_path / "narrow.gguf", {}, {JOINED: table.astype(np.float16)})
    tables = {"Engram-F32.gguf": wide, "Engram-F16.gguf": narrow, "Engram-old.gguf": wrong}
    serve(hub, {name: path.read_bytes() for name, path in (tables | {first: parts[0]}).items()})
    assert "in F16" in field(rorqual("info", "-m", hub.name, *QUICK, env=hub.env), "Engram")
    path = rorqual("pull", hub.name, env=hub.env).strip()
    assert set(hub.snapshot()) == {first, "Engram-F16.gguf", f"Q/{parts[1].name}"}
    assert "in F16" in field(rorqual("info", "-m", path, *QUICK), "Engram")
    other = rorqual("pull", f"{hub.name}:Engram-F32", env=hub.env).strip()
    assert "in F32" in field(rorqual("info", "-m", path, "--engram", other, *QUICK), "Engram")
    rorqual("rm", hub.name, env=hub.env)
    assert set(hub.snapshot()) == {"Engram-F32.gguf"}
    assert len(list((hub.folder / "blobs").iterdir())) == 1


def test_pull_can_leave_the_tables_part_out(rorqual, hub, parts):
    serve(hub, {path.name: path.read_bytes() for path in parts})
    rorqual("pull", hub.name, "--no-engram", env=hub.env)
    assert set(hub.snapshot()) == {parts[0].name}
    assert rorqual("info", "-m", hub.name, "--engram", parts[1], *QUICK, env=hub.env)


def test_pull_tells_of_a_table_that_the_repository_lacks(rorqual, hub, parts):
    serve(hub, {parts[0].name: parts[0].read_bytes()})
    done = rorqual.run("pull", hub.name, "--dry-run", env=hub.env)
    assert done.returncode == 0 and "has no Engram table" in done.stderr
    assert field(done.stdout, "Engram").startswith("missing")
