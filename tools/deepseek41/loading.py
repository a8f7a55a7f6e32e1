"""Reads a checkpoint folder, or a GGUF file in llama.cpp's dialect, into a model."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deepseek4 import loading
from deepseek4.loading import Checkpoint, GgufFile
from deepseek4.network import Network
from deepseek4.packed import Packed, plain
from deepseek41.config import Config
from deepseek41.hashing import token_classes
from deepseek41.model import Model

# config.json's keys, and GGUF's after "deepseek41."
GGUF_SETTINGS = {
    "kv_source_layer_ids": "attention.kv_source_layers",
    "index_source_layer_ids": "attention.indexer.source_layers",
    "candidate_source_layer_id": "attention.indexer.candidate_source_layer",
    "candidate_topk_blocks": "attention.indexer.candidate_top_k_blocks",
    "candidate_block_size": "attention.indexer.candidate_block_size",
    "engram_layer_ids": "ple.layers",
    "engram_max_ngram_size": "ple.ngram_size",
    "engram_n_heads": "ple.heads_per_ngram",
    "engram_head_dim": "embedding_length_per_layer_input",
    "engram_pad_token_id": "engram.pad_token_id",
}


def checkpoint_tensor(files: Checkpoint, name: str) -> Packed | Tensor:
    return files.tensor(name.replace(".markov_w1.", ".embed.").replace(".markov_w2.", ".head."))


def gguf_config(files: GgufFile, classes: list[int]) -> Config:
    """The file's multipliers and offsets are not read, so a run also tests that they are right."""
    raw = {name: files.setting(key) for name, key in GGUF_SETTINGS.items()}
    sizes = torch.tensor(files.setting("ple.head_vocab_sizes"))
    raw |= {
        "engram_num_embeddings": sizes.view(len(raw["engram_layer_ids"]), -1).sum(1).tolist(),
        "engram_vocab_size": int(sizes[0]),
        "engram_compressed_vocab_size": max(classes) + 1,
    }
    return Config.parse(files.settings | raw)


def gguf_tensor(files: GgufFile, cfg: Config, name: str) -> Packed | Tensor:
    """All tables are one tensor there, and of a gate's two weights only the product is stored."""
    found = re.fullmatch(r"layers\.(\d+)\.engram\.(embed\.weight|[qk]_weight)", name)
    if not found:
        return files.tensor(name)
    if found[2] == "q_weight":
        return files.stored[f"blk.{found[1]}.engram_gate.weight"]
    if found[2] == "k_weight":
        return plain(torch.ones(cfg.hc_mult, cfg.hidden_size))
    whole = files.stored["per_layer_token_embd.weight"]
    tables = whole.parts[0].split(cfg.engram_num_embeddings)
    return replace(whole, parts=(tables[cfg.engram_layer_ids.index(int(found[1]))],))


def load(
    path: Path, device: str = "cpu", dtype: torch.dtype = torch.float32, packed: bool = False
) -> Network:
    """It takes V4's files too, and then gives that model."""
    files = loading.open_files(path)
    tensor: Callable[[str], Packed | Tensor]
    if isinstance(files, GgufFile) and files.architecture == "deepseek41":
        classes = files.setting("engram.token_map")
        cfg = gguf_config(files, classes)
        tensor = partial(gguf_tensor, files, cfg)
    elif isinstance(files, Checkpoint) and "kv_source_layer_ids" in files.settings:
        classes = token_classes(Tokenizer.from_file(str(path / "tokenizer.json")))
        cfg, tensor = Config.parse(files.settings), partial(checkpoint_tensor, files)
    else:
        return loading.build(files, device, dtype, packed)
    with torch.device("meta"):
        model = Model(cfg, classes)
    loading.fill(model, tensor, device, dtype, packed)
    return model.to(device)
