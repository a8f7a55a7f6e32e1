"""Writes a checkpoint's drafter in its four GGUF forms, through the `gguf` package."""

import re
from collections import defaultdict

import numpy as np

import gguf_files
from checkpoint_files import read_checkpoint, read_config, values
from deepseek4.gguf_names import gguf_name

MIXER = {f"hc_head_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")}
# llama.cpp's names for what lies outside the layers. ds4 keeps the official ones.
MTP = MIXER | {
    "enorm": "{block}nextn.enorm",
    "hnorm": "{block}nextn.hnorm",
    "norm": "{block}nextn.shared_head_norm",
    "e_proj": "e",
    "h_proj": "h",
}
DSPARK = MIXER | {
    "main_proj": "fc",
    "main_norm": "enc.output_norm",
    "norm": "output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}


def renamed(source, outer, first_block, ds4):
    stacks = defaultdict(dict)
    for official in source:
        if not (found := re.fullmatch(r"mtp\.(\d+)\.(.+)(?<!\.scale)", official)):
            continue
        stage, rest = int(found[1]), found[2].removesuffix(".weight")
        block = f"mtp.{stage}." if ds4 else f"blk.{first_block + stage}."
        name, expert = gguf_name(rest)
        if rest not in outer:
            name = block + name
        else:
            name = (block + rest if ds4 else outer[rest].format(block=block)) + ".weight"
        stacks[name][expert] = values(source, official).astype(np.float32)
    return {
        name: s[None] if None in s else np.stack([s[e] for e in range(len(s))])
        for name, s in stacks.items()
    }


def contents(folder, dialect):
    """The architecture, keys and tensors, all exact, of the file in "llama.cpp" or "ds4" form."""
    config, source, ds4 = read_config(folder), read_checkpoint(folder), dialect == "ds4"
    layers, dspark = config["num_hidden_layers"], "dspark_block_size" in config
    tensors = renamed(source, DSPARK if dspark else MTP, 0 if dspark else layers, ds4)
    if ds4 and not dspark:
        return "deepseek4_mtp_support", {}, tensors
    if ds4:
        names = ("block_size", "markov_rank", "noise_token_id", "target_layer_ids")
        keys = {f"dspark.{name}": config[f"dspark_{name}"] for name in names}
        return "deepseek4-dspark", keys | {"dspark.stage_count": 3, "dspark.n_layers": 3}, tensors
    keys = gguf_files.model_keys(folder)
    if dspark:
        keys["block_count"], keys["block_size"] = 3, config["dspark_block_size"]
        keys["target_layers"] = [layer + 1 for layer in config["dspark_target_layer_ids"]]
        keys["tokenizer.ggml.mask_token_id"] = config["dspark_noise_token_id"]
        return "dflash", keys, tensors
    halves = [tensors.pop("e.weight"), tensors.pop("h.weight")]
    tensors[f"blk.{layers}.nextn.eh_proj.weight"] = np.hstack(halves)
    for official in ("embed.weight", "head.weight", "norm.weight"):
        tensors[gguf_name(official)[0]] = values(source, official)
    return "deepseek4", keys | {"block_count": layers + 1, "nextn_predict_layers": 1}, tensors


def write(path, architecture, keys, tensors):
    return gguf_files.write(path, keys, tensors, architecture=architecture)
