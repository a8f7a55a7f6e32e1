"""Rounds weights as the official checkpoint does, and writes them in its layout."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from deepseek4.minifloats import E2M1, E2M1_MAGNITUDES, E4M3
from deepseek4.network import Network
from tiny.chat_format import BOS, EOS
from tiny.tokenizer import VOCAB_SIZE

CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "expert_dtype": "fp4",
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_act": "silu",
    "hidden_size": 256,
    "index_head_dim": 128,
    "index_n_heads": 4,
    "index_topk": 32,
    "initializer_range": 0.02,
    "max_position_embeddings": 1048576,
    "model_type": "deepseek_v4",
    "moe_intermediate_size": 256,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 4,
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.57.1",
    "use_cache": True,
    "vocab_size": VOCAB_SIZE,
    "compress_rope_theta": 160000,
    "compress_ratios": [0, 4, 128, 4, 0],
}
INDEX = "model.safetensors.index.json"
FP8_NAMES = r"((attn|engram)\.wkv|wq_[ab]|wo_[ab]|shared_experts\.w\d|(e|h|main)_proj)\.weight$"


def storage(name: str) -> str:
    """How the official checkpoint stores the tensor called `name`."""
    if ".experts." in name:
        return "fp4"
    if name.endswith("engram.embed.weight"):
        return "fp8_rows"
    if re.search(FP8_NAMES, name):
        return "fp8"
    return "bf16" if name.endswith("weight") else "exact"


def quantise(w: Tensor, kind: str, tile: int) -> tuple[Tensor, Tensor]:
    """Values on the FP4 or FP8 grid, cut into blocks, and scales that broadcast against them."""
    grid = E2M1 if kind == "fp4" else E4M3
    height, width = (tile, tile) if kind == "fp8" else (1, 32)
    blocks = w.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scale = grid.scale_for(blocks.abs().amax((-3, -1), keepdim=True))
    return grid.nearest(blocks / scale), scale


def as_stored(w: Tensor, kind: str, tile: int) -> Tensor:
    if kind in ("bf16", "exact"):
        return w.bfloat16().float() if kind == "bf16" else w
    return torch.mul(*quantise(w, kind, tile)).view_as(w)


def stored_tensors(name: str, weight: Tensor, tile: int) -> dict[str, Tensor]:
    """What a shard holds of one weight: the values, and their scales if they have any."""
    w, kind = weight.cpu().clone(), storage(name)
    if kind in ("bf16", "exact"):
        return {name: w.bfloat16() if kind == "bf16" else w}
    values, scale = quantise(w, kind, tile)
    values = values.view_as(w)
    if kind == "fp4":
        codes = torch.bucketize(values.abs(), torch.tensor(E2M1_MAGNITUDES))
        codes = (codes + 8 * (values < 0)).to(torch.uint8)
        stored = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    else:
        stored = values.to(torch.float8_e4m3fn)
    exponents = (scale[:, 0, :, 0].log2().round() + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return {name: stored, name.removesuffix("weight") + "scale": exponents}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_checkpoint(
    shards: list[dict[str, Tensor]], config: dict[str, Any], data_dir: Path, out: Path
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file = f"model-{i:05}-of-{len(shards):05}.safetensors"
        (out / file).write_bytes(save(shard, {"format": "pt"}))
        files |= dict.fromkeys(shard, file)
    size = sum(w.nbytes for shard in shards for w in shard.values())
    tokens = {
        f"{role}_token": {
            "__type": "AddedToken",
            "content": text,
            "lstrip": False,
            "normalized": True,
            "rstrip": False,
            "single_word": False,
        }
        for role, text in (("bos", BOS), ("eos", EOS), ("pad", EOS))
    }
    for file, content in {
        "config.json": config,
        INDEX: {"metadata": {"total_size": size}, "weight_map": files},
        "tokenizer_config.json": tokens
        | {
            "add_bos_token": False,
            "add_eos_token": False,
            "clean_up_tokenization_spaces": False,
            "legacy": True,
            "model_max_length": 1048576,
            "sp_model_kwargs": {},
            "unk_token": None,
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
    }.items():
        write_json(out / file, content)
    shutil.copyfile(data_dir / "tokenizer.json", out / "tokenizer.json")


def export(model: Network, data_dir: Path, out: Path) -> None:
    shards: list[dict[str, Tensor]] = [{}, {}]
    for name, w in model.state_dict().items():
        shard = shards[0 if re.match(r"embed|layers\.[01]\.", name) else 1]
        shard |= stored_tensors(name, w, model.cfg.fp8_tile)
    write_checkpoint(shards, CONFIG, data_dir, out)
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 1.0}
    tokens = {"_from_model_config": True, "bos_token_id": 0, "eos_token_id": 1}
    write_json(out / "generation_config.json", tokens | sampling)
    for file in ("heldout.txt", "calibration.txt"):
        shutil.copyfile(data_dir / file, out / file)
