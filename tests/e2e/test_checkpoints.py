"""Checkpoint folders as other tools save them, and as downloads leave them."""

import json
import re
import shutil

import numpy as np
import pytest

from checkpoint_files import (
    Stored,
    powers_of_two,
    read_checkpoint,
    read_config,
    values,
    widened,
    write_checkpoint,
)

IDS = ",".join(str(7 * i % 1500) for i in range(140))  # past the window and the first selection
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"

TOP_LEVEL = [(r"^embed\.", "embed_tokens."), (r"^hc_head_", "hc_head.hc_")]
DEFAULT_SAVE = [*TOP_LEVEL, (r"attn\.kv_norm", "attn.norm"), (r"^(?!head\.)", "model.")]
MODULE_NAMES = [
    *TOP_LEVEL,
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.ffn_norm", ".post_attention_layernorm"),
    (r"hc_(attn|ffn)_", r"\1_hc."),
    (r"indexer\.compressor", "compressor.indexer"),
    (r"attn\.indexer", "attn.compressor.indexer"),
    (r"weights_proj", "scorer.weights_proj"),
    (r"(compressor|indexer)\.norm", r"\1.kv_norm"),
    (r"\.w([qo])_([ab])\.", r".\1_\2_proj."),
    (r"\.w(kv|gate)\.", r".\1_proj."),
    (r"\.q_norm", ".q_a_norm"),
    (r"attn_sink", "sinks"),
    (r"\.ape", ".position_bias"),
    (r"gate\.bias", "gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"_proj\.scale", "_proj.weight_scale_inv"),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"^head\.", "lm_head."),
    (r"^(?!lm_head\.)", "model."),
]


def renamed(tensors, rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): stored for name, stored in tensors.items() if "mtp." not in name}


def fused_experts(tensors):
    """A layer's experts in two stacks, with gate and up in one."""
    fused = {name: stored for name, stored in tensors.items() if ".experts." not in name}
    for prefix in (f"layers.{layer}.ffn.experts" for layer in range(4)):
        gate, up, down = (
            np.stack([tensors[f"{prefix}.{e}.{role}.weight"].array for e in range(6)])
            for role in ("w1", "w3", "w2")
        )
        fused[f"{prefix}.gate_up_proj"] = Stored("BF16", np.concatenate([gate, up], 1))
        fused[f"{prefix}.down_proj"] = Stored("BF16", down)
    return fused


def other_storage(tensors):
    """F32 scales as in Flash-Base, U8 for packed codes, and I32 hash tables."""

    def store(dtype, array):
        if dtype == "F8_E8M0":
            return Stored("F32", powers_of_two(array))
        if dtype == "I64":
            return Stored("I32", array.astype("<i4"))
        return Stored("U8" if dtype == "I8" else dtype, array)

    return {name: store(*stored) for name, stored in tensors.items()}


def transformers_config(config):
    kinds = {
        0: "sliding_attention",
        4: "compressed_sparse_attention",
        128: "heavily_compressed_attention",
    }
    yarn = config.pop("rope_scaling")
    yarn |= {"rope_type": yarn.pop("type"), "rope_theta": config["compress_rope_theta"]}
    hashed = config.pop("num_hash_layers")
    return config | {
        "layer_types": [kinds[ratio] for ratio in config.pop("compress_ratios")[:4]],
        "compress_rates": {kinds[4]: 4, kinds[128]: 128},
        "mlp_layer_types": ["hash_moe"] * hashed + ["moe"] * (4 - hashed),
        "rope_parameters": {"main": {"rope_theta": config["rope_theta"]}, "compress": yarn},
    }


@pytest.fixture(scope="module")
def tensors(demo_model):
    return read_checkpoint(demo_model)


@pytest.fixture(scope="module")
def predictions(rorqual):
    def score(model):
        arguments = ["score", "-m", model, "--device", "cpu", "--exact", "--ids", IDS, "--json"]
        return rorqual.json(*arguments)["top_logprobs"]

    return score


@pytest.fixture
def copy(demo_model, tmp_path):
    return shutil.copytree(demo_model, tmp_path / "my model [1]")


@pytest.mark.parametrize(
    ("storage", "change"),
    [
        pytest.param(dict, other_storage, id="other storage"),
        pytest.param(dict, lambda t: renamed(t, MODULE_NAMES), id="module names"),
        pytest.param(widened, lambda t: renamed(t, DEFAULT_SAVE), id="default save"),
        pytest.param(widened, lambda t: renamed(fused_experts(t), MODULE_NAMES), id="fused"),
    ],
)
def test_variants_are_the_same_model(storage, change, tensors, predictions, demo_model, tmp_path):
    config = transformers_config(read_config(demo_model))
    official = write_checkpoint(tmp_path / "official", storage(tensors), demo_model)
    variant = write_checkpoint(tmp_path / "variant", change(storage(tensors)), demo_model, config)
    assert predictions(variant) == predictions(official)


def recast_to_fp8(tensors):
    """FP4 experts as FP8 with 128 x 128 scales, which is exact while a tile's scales are close."""
    codes = np.arange(127, dtype="u1")[None]
    one = Stored("F32", np.ones((1, 1), "<f4"))
    table = {"weight": Stored("F8_E4M3", np.pad(codes, ((0, 0), (0, 1)))), "scale": one}
    levels, recast = values(table, "weight")[0, :127], dict(tensors)
    for name in (name for name, stored in tensors.items() if stored.dtype == "I8"):
        exact = values(tensors, name)
        scale = np.exp2(np.ceil(np.log2(np.abs(exact).max() / 448))).astype("<f4")
        array = np.searchsorted(levels, np.abs(exact) / scale) | np.signbit(exact) << 7
        recast[name] = Stored("F8_E4M3", array.astype("u1"))
        tiles = np.full((exact.shape[0] // 128, exact.shape[1] // 128), scale)
        recast[name.removesuffix("weight") + "scale"] = Stored("F32", tiles)
        assert np.array_equal(values(recast, name), exact)
    return recast


def test_sglangs_fp8_is_the_same_model(tensors, predictions, demo_model, tmp_path):
    absent = ("rope_theta", "routed_scaling_factor", "rms_norm_eps", "swiglu_limit", "expert_dtype")
    config = {key: value for key, value in read_config(demo_model).items() if key not in absent}
    config["model_type"] = "deepseek_ref"
    recast = recast_to_fp8(tensors)
    theirs = write_checkpoint(tmp_path / "theirs", recast, demo_model, config)
    assert predictions(theirs) == predictions(write_checkpoint(tmp_path / "a", recast, demo_model))


def test_nvfp4_is_known_by_its_tensors_too(rorqual, tensors, demo_model, tmp_path):
    stem = "layers.0.ffn.experts.0.w1."
    changed = {name: stored for name, stored in tensors.items() if name != stem + "scale"}
    changed[stem + "weight_scale"] = Stored("F8_E4M3", np.zeros((256, 16), "u1"))
    changed[stem + "weight_scale_2"] = Stored("F32", np.ones(1, "<f4"))
    message = rorqual.refusal("info", "-m", write_checkpoint(tmp_path, changed, demo_model))
    assert "NVIDIA's NVFP4" in message and "missing" not in message


def test_windows_text_and_pairs_of_merges(rorqual, copy, demo_model):
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = [merge.split(" ") for merge in tokenizer["model"]["merges"]]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer, indent=1))
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    text = "the <think>rain in Spain"
    ids = rorqual("tokenize", "-m", demo_model, "-p", text)
    for path in (copy, copy / "config.json", copy / SHARD):
        assert rorqual("tokenize", "-m", path, "-p", text) == ids


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def place_head(shard):
    return lambda f: edit_json(f / INDEX, lambda i: i["weight_map"].update({"head.weight": shard}))


def change_tokenizer(**members):
    return lambda f: edit_json(f / "tokenizer.json", lambda t: t.update(members))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / SHARD).unlink(), f"missing 1 of its 2 shards, the first being {SHARD}"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), "is truncated"),
        (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / "config.json").write_text('{"a": 1,\n'), "line 2, column 1; repair it"),
        (lambda f: [(f / n).unlink() for n in (SHARD, INDEX)], "missing 1 of its 2 shards"),
        (lambda f: (f / INDEX).write_text("[" + "{}," * 2_000_000), "too many JSON values"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (place_head("../elsewhere.safetensors"), "not a file inside the folder"),
        (place_head(7), "not a file inside the folder"),
        (change_tokenizer(pre_tokenizer={"type": "Metaspace"}), "splits text by other rules"),
        (change_tokenizer(normalizer={"type": "NFC"}), "normalises"),
        (change_tokenizer(added_tokens=[{"id": 1 << 30, "content": "x"}]), "out of range"),
        (change_tokenizer(added_tokens=[{"id": 2000, "content": "x"}]), "the model only 1536"),
    ],
)
def test_damaged_folders_are_explained(rorqual, copy, damage, words):
    damage(copy)
    assert words in rorqual.refusal("score", "-m", copy, "--device", "cpu", "-p", "Hello there")


def test_one_message_lists_every_bad_tensor(rorqual, tensors, demo_model, tmp_path):
    broken = {name: stored for name, stored in tensors.items() if "attn_sink" not in name}
    del broken["layers.1.attn.wkv.scale"]
    broken["head.weight"] = Stored("F8_E5M2", np.zeros((1536, 256), "u1"))
    broken["norm.weight"] = Stored("F32", np.zeros(255, "<f4"))
    broken["layers.2.ffn.experts.3.w1.weight"] = Stored("F32", np.zeros((256, 256), "<f4"))
    message = rorqual.refusal("info", "-m", write_checkpoint(tmp_path, broken, demo_model))
    for words in (
        "layers.0.attn.attn_sink is missing (and 3 more like it)",
        "layers.1.attn.wkv.scale is missing",
        "head.weight has the unsupported type F8_E5M2",
        "norm.weight has the shape [1, 1, 255], not [1, 1, 256]",
        "experts.3.w1.weight is stored differently",
    ):
        assert words in message


def test_hash_tables_are_checked(rorqual, tensors, demo_model, tmp_path):
    table = tensors["layers.0.ffn.gate.tid2eid"].array.copy()
    table[1535, 1] = 6
    broken = tensors | {"layers.0.ffn.gate.tid2eid": Stored("I64", table)}
    message = rorqual.refusal("info", "-m", write_checkpoint(tmp_path, broken, demo_model))
    assert "token 1535 to expert 6" in message


@pytest.mark.parametrize("sampling", [["--temp=0"], ["--top-p=0.9"]])
def test_weights_that_give_no_numbers_end_the_reply(
    rorqual, tensors, demo_model, tmp_path, device, sampling
):
    broken = tensors | {"layers.3.hc_ffn_fn": Stored("F32", np.full((24, 1024), np.nan, "<f4"))}
    model = write_checkpoint(tmp_path, broken, demo_model)
    command = ["run", "-m", model, "--device", device, "-p", "Hello!", "-n", 8, *sampling]
    assert "not finite" in rorqual.refusal(*command)
