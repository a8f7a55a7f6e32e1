"""GGUF files as other tools write them give the results of the values that they hold."""

import json
import os
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from tokenizers import Tokenizer

import gguf_files as files

LAYERS, WIDTH, VOCABULARY = 4, 256, 1536
RATIOS, LIMITS = [0, 4, 128, 4], [10.0] * LAYERS
TOKENS, DECODED = 144, 8  # past the window, a ratio-128 row and the indexer's first choice
TEXT = "<｜User｜>Don't add 1000 + 23,\n\n你好 👋  </think>"

# The goldens' limits on the median and the mean error of a log-probability.
FLOAT32, REDUCED = (1e-3, 2e-3), (0.04, 0.06)
# Random blocks throughout make a touchier model than the trained one: the PyTorch reference with
# 8-bit inputs (tools/checks/variants.py) errs by up to 0.060 and 0.074. This is 1.5 times that.
REDUCED_RANDOM = (0.09, 0.11)


@pytest.fixture(scope="module")
def tensors(demo_model):
    return files.read_tensors(demo_model)


@pytest.fixture(scope="module")
def keys(demo_model):
    return files.model_keys(demo_model)


@pytest.fixture(scope="module")
def lossless(tensors):
    """As llama.cpp's converter stores a checkpoint, but with BF16 where it would round to Q8_0."""

    def type_of(name):
        if "_exps" in name:
            return Type.MXFP4
        return Type.F32 if re.search(r"_fn\.|_ape\.", name) else Type.BF16

    return files.with_types(tensors, type_of)


@pytest.fixture(scope="module")
def logprobs(rorqual, root):
    """Of each token's likeliest four successors, over prefill and then decode."""
    ids = json.loads((root / "tests/golden/prompt-0260.json").read_text())["ids"][:TOKENS]
    prompt = ["--ids", ",".join(map(str, ids)), "--decode", DECODED, "-c", TOKENS]

    def score(model, device, *options):
        command = ["score", "-m", model, "--device", device, "--top", 4, "--json"]
        result = rorqual.json(*command, *prompt, *options)
        return np.column_stack([result["next_logprob"][: TOKENS - 1], result["top_logprobs"][:-1]])

    return score


@pytest.fixture(scope="module")
def checkpoint_logprobs(logprobs, demo_model):
    return logprobs(demo_model, "cpu", "--exact")


def assert_close(got, want, limits):
    errors = np.abs(got - want).mean(1)
    assert np.median(errors) <= limits[0] and errors.mean() <= limits[1]
    assert np.median(errors[-DECODED:]) <= 2 * limits[0]  # so few rows vary more


DIALECT_KEYS = {
    "llama.cpp": {
        "attention.compress_ratios": RATIOS + [0, 0, 0],
        "swiglu_clamp_shexp": LIMITS,
        "embedding_length_out": 4 * WIDTH,
        "tokenizer.ggml.padding_token_id": 2,
        "tokenizer.chat_template": "{{ raise_exception('never to be used') }}",
        "general.file_type": 38,
    },
    "ds4": {  # the shared expert is clamped though no key says so, and there is no MTP block
        "attention.compress_ratios": RATIOS + [0],
        "vocab_size": VOCABULARY,
        "nextn_predict_layers": 1,
    },
    "hf2q": {
        "attention.compress_ratios": (RATIOS, Value.ARRAY, Value.UINT32),
        "swiglu_clamp_shexp": LIMITS,
        "embedding_length_out": 4 * WIDTH,
        "tokenizer.ggml.pre": "deepseek-v3",
    },
    "other integer types": {
        "block_count": (LAYERS, Value.UINT64),
        "embedding_length": (WIDTH, Value.INT32),
        "expert_count": (6, Value.UINT8),
        "attention.indexer.top_k": (32, Value.INT16),
        "attention.compress_ratios": (RATIOS, Value.ARRAY, Value.INT64),
    },
    "merged parts": {
        "split.no": (0, Value.UINT16),
        "split.count": (0, Value.UINT16),
        "split.tensors.count": (126, Value.INT32),
    },
}
LAYOUTS = {
    "three parts": {"split_max_tensors": 50},
    "a first part with no tensors": {"split_max_tensors": 70, "small_first_shard": True},
    "aligned to 4096": {"alignment": 4096},
    "aligned to 8": {"alignment": 8},
}


@pytest.fixture
def same_as_checkpoint(rorqual, demo_model, logprobs, checkpoint_logprobs, device):
    def check(path):
        assert_close(logprobs(path, device, "--exact"), checkpoint_logprobs, FLOAT32)
        ids = [rorqual.json("tokenize", "-m", model, "-p", TEXT) for model in (path, demo_model)]
        assert ids[0] == ids[1]

    return check


@pytest.mark.parametrize("dialect", DIALECT_KEYS)
def test_metadata(tmp_path, keys, lossless, same_as_checkpoint, dialect):
    same_as_checkpoint(files.write(tmp_path / "m.gguf", keys | DIALECT_KEYS[dialect], lossless))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, keys, lossless, same_as_checkpoint, layout):
    same_as_checkpoint(files.write(tmp_path / "my model.gguf", keys, lossless, **LAYOUTS[layout]))


def test_output_groups_as_a_third_dimension(tmp_path, keys, lossless, same_as_checkpoint):
    grouped = {
        name: (tensor[0].reshape(2, 128, -1), tensor[1])
        for name, tensor in lossless.items()
        if "attn_output_a" in name
    }
    same_as_checkpoint(files.write(tmp_path / "m.gguf", keys, lossless | grouped))


def test_a_trailing_mtp_block_is_not_a_layer(tmp_path, keys, lossless, same_as_checkpoint):
    block = {n.replace("blk.0.", "blk.4."): t for n, t in lossless.items() if "blk.0." in n}
    block["blk.4.nextn.eh_proj.weight"] = np.zeros((WIDTH, 2 * WIDTH), np.float32)
    more = {"block_count": 5, "nextn_predict_layers": 1, "swiglu_clamp_exp": LIMITS + [10.0]}
    same_as_checkpoint(files.write(tmp_path / "m.gguf", keys | more, lossless | block))


def test_the_shared_experts_own_clamp_is_used(tmp_path, keys, lossless, logprobs, device):
    paths = [
        files.write(
            tmp_path / f"{limit}.gguf", keys | {"swiglu_clamp_shexp": [limit] * 4}, lossless
        )
        for limit in (10.0, 1.0)
    ]
    usual, tight = (logprobs(path, device) for path in paths)
    assert np.abs(usual - tight).mean() > REDUCED[1]


def ds4_type(name):
    if "_exps" in name:
        return Type.Q2_K if "down" in name else Type.IQ2_XXS
    return Type.F16 if re.search("token_embd|gate_inp|compressor|indexer|_fn", name) else Type.Q8_0


def hf2q_type(name):
    if re.search("_exps|_shexp", name):
        return Type.Q3_K if "down" in name else Type.Q2_K
    return Type.F32 if "gate_inp" in name else Type.Q8_0


ENCODED = [Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.MXFP4]
RECIPES = {"ds4": ds4_type, "hf2q": hf2q_type} | {
    kind.name: lambda _, kind=kind: kind for kind in [*ENCODED, *files.FACTORS]
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_block_types_score_as_their_values(tmp_path, keys, tensors, logprobs, device, recipe):
    """Every matrix takes the type, the embedding, `ape` and the mixers included."""
    keys = keys | {"block_count": 2, "swiglu_clamp_exp": LIMITS[:2]}
    two_layers = {name: t for name, t in tensors.items() if not re.match(r"blk\.[23]", name)}
    stored = files.with_types(two_layers, RECIPES[recipe])
    path = files.write(tmp_path / "blocks.gguf", keys, stored)
    twin = files.write(tmp_path / "f32.gguf", keys, files.expanded(stored))
    want = logprobs(twin, "cpu", "--exact")
    assert want.std(0).min() > 0.05  # the model is alive
    assert_close(logprobs(path, device, "--exact"), want, FLOAT32)
    all_random = recipe in (kind.name for kind in files.FACTORS)
    assert_close(logprobs(path, device), want, REDUCED_RANDOM if all_random else REDUCED)


def test_the_official_vocabulary_inside_a_gguf(
    tmp_path, root, rorqual, keys, tensors, outside_fixture
):
    official = outside_fixture("chat/official/tokenizer.json")
    vocabulary = files.vocabulary_keys(official)
    size = len(vocabulary["tokenizer.ggml.tokens"])
    wider = {
        name: np.resize(tensors[name].astype(kind), (size, tensors[name].shape[1]))
        for name, kind in [
            ("token_embd.weight", np.float16),
            ("output.weight", np.float16),
            ("blk.0.ffn_gate_tid2eid.weight", np.int32),
        ]
    }
    path = files.write(tmp_path / "m.gguf", keys | vocabulary, tensors | wider)
    text = tmp_path / "cases.txt"
    cases = json.loads((root / "tests/data/prompts.json").read_text())
    text.write_text(TEXT + json.dumps(cases, ensure_ascii=False))
    want = Tokenizer.from_file(str(official)).encode(text.read_text()).ids
    assert rorqual.json("tokenize", "-m", path, "-f", text) == want


def test_a_missing_part_is_named(tmp_path, rorqual, keys, lossless):
    first = files.write(tmp_path / "m.gguf", keys, lossless, **LAYOUTS["three parts"])
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf is missing" in rorqual.refusal("info", "-m", first)
    (tmp_path / "m-00001-of-00003.gguf").unlink()
    assert "m-00001-of-00003.gguf is missing" in rorqual.refusal("info", "-m", tmp_path)


def test_parts_named_in_capitals(tmp_path, keys, lossless, same_as_checkpoint):
    files.write(tmp_path / "m.gguf", keys, lossless, **LAYOUTS["three parts"])
    for part in list(tmp_path.iterdir()):
        part.rename(part.with_name(part.name.upper()))
    same_as_checkpoint(tmp_path)


def test_a_download_that_has_its_size_but_not_its_bytes(tmp_path, rorqual, keys, lossless):
    path = files.write(tmp_path / "m.gguf", keys, lossless)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)
    assert "all zeros; finish or repeat the download" in rorqual.refusal("info", "-m", path)


def test_a_type_that_we_lack_is_named(tmp_path, rorqual, keys, tensors, lossless):
    name = "blk.1.attn_q_a.weight"
    ternary = files.with_types({name: tensors[name]}, lambda _: Type.TQ2_0)
    path = files.write(tmp_path / "m.gguf", keys, lossless | ternary)
    assert "TQ2_0" in rorqual.refusal("info", "-m", path)
