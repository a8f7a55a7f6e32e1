"""Writes the V4.1 demo model in llama.cpp's and ds4's dialects, through the `gguf` package.

The constants of Engram's hashes are worked out here, as llama.cpp's converter does it.
"""

import itertools
import json
import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from tokenizers import Regex, Tokenizer, normalizers

import gguf_files
from checkpoint_files import read_checkpoint
from deepseek4 import gguf_names

ARCHITECTURE, JOINED = "deepseek41", "per_layer_token_embd.weight"
RENAMED = {
    "attn.indexer.wk.weight": "indexer.attn_k.weight",
    "attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "ffn.gate.bias_vl.weight": "exp_probs_b_vl.bias",
    "engram.embed.weight": "engram_embd.weight",
    "engram.wkv.weight": "engram_kv.weight",
    "engram.q_weight.weight": "engram_q_norm.weight",
    "engram.k_weight.weight": "engram_k_norm.weight",
}


def array(values, kind=Value.UINT32):
    return [int(value) for value in values], Value.ARRAY, kind


def token_map(folder):
    tokenizer, classes, n = Tokenizer.from_file(str(folder / "tokenizer.json")), {}, normalizers
    steps = [n.NFKD(), n.StripAccents(), n.Lowercase(), n.Replace(Regex("[ \t\r\n]+"), " ")]

    def key(token):
        text = tokenizer.decode([token], skip_special_tokens=False)
        plain = n.Sequence(steps).normalize_str(text)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token)
        return plain if plain == " " else plain.strip() or text

    return [classes.setdefault(key(t), len(classes)) for t in range(tokenizer.get_vocab_size())]


def hash_constants(settings):
    """The primes and the multipliers of all tables."""
    layers = settings["engram_layer_ids"]
    numbers = itertools.count(settings["engram_vocab_size"])
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    bound = (2**63 - 1) // settings["engram_compressed_vocab_size"] // 2
    draws = [np.random.default_rng(10007 * layer).integers(0, bound, 4) for layer in layers]
    count = len(layers) * 3 * settings["engram_n_heads"]
    return list(itertools.islice(primes, count)), 2 * np.concatenate(draws) + 1


def ds4_tensors(folder):
    """In F32, with the tables' values too."""
    tensors = {}
    for name, values in gguf_files.read_tensors(folder).items():
        block, _, rest = name.partition(".")[2].partition(".")
        tensors[f"blk.{block}.{RENAMED[rest]}" if rest in RENAMED else name] = values
    return tensors


def table_bytes(folder, layer):
    """The checkpoint's codes, [rows][8][32], and their scales, [rows][8][1]."""
    stored = read_checkpoint(folder)
    parts = (stored[f"layers.{layer}.engram.embed.{part}"] for part in ("weight", "scale"))
    return [part.array.view(np.int8).reshape(len(part.array), 8, -1) for part in parts]


def ds4(folder):
    """The keys and the tensors."""
    text = (folder / "config.json").read_text()
    settings, tensors = json.loads(text)["text_config"], ds4_tensors(folder)
    primes, multipliers = hash_constants(settings)
    for layer in settings["engram_layer_ids"]:
        parts = [part.reshape(len(part), -1) for part in table_bytes(folder, layer)]
        tensors[f"blk.{layer}.engram_embd.weight"] = np.hstack(parts)
    keys = gguf_files.vocabulary_keys(folder / "tokenizer.json")
    types = keys["tokenizer.ggml.token_type"]
    return keys | {
        "tokenizer.ggml.token_type": [
            kind if kind == 3 and i < 3 else 1 for i, kind in enumerate(types)
        ],
        "tokenizer.ggml.add_bos_token": True,
        "config": text,
        "num_hidden_layers": settings["num_hidden_layers"],
        "n_routed_experts": settings["n_routed_experts"],
        "kv_source_layer_ids": array(settings["kv_source_layer_ids"]),
        "engram.encoding": "e4m3_e8m0_32_row264",
        "engram.token_map": array(token_map(folder)),
        "engram.primes": array(primes),
        "engram.multipliers": array(multipliers, Value.UINT64),
    }, tensors


def llama_cpp(folder):
    """The keys and the tensors, of which the joined tables are the last."""
    settings = json.loads((folder / "config.json").read_text())["text_config"]
    tensors, tables = ds4_tensors(folder), []
    for layer in settings["engram_layer_ids"]:
        norms = [tensors.pop(f"blk.{layer}.engram_{part}_norm.weight") for part in "qk"]
        tensors[f"blk.{layer}.engram_gate.weight"] = norms[0] * norms[1]
        tables.append(tensors.pop(f"blk.{layer}.engram_embd.weight"))
    primes, multipliers = hash_constants(settings)
    settings |= settings["rope_scaling"] | {"type": "yarn", "num_hash_layers": 0}
    keys = {
        key: settings[name] for name, key in (gguf_names.SETTINGS | gguf_names.ROPE_SCALING).items()
    }
    return keys | gguf_files.vocabulary_keys(folder / "tokenizer.json") | {
        "attention.kv_source_layers": array(settings["kv_source_layer_ids"]),
        "attention.indexer.source_layers": array(settings["index_source_layer_ids"]),
        "attention.indexer.candidate_source_layer": settings["candidate_source_layer_id"],
        "attention.indexer.candidate_top_k_blocks": settings["candidate_topk_blocks"],
        "ple.layers": array(settings["engram_layer_ids"]),
        "ple.heads_per_ngram": settings["engram_n_heads"],
        "ple.layer_multipliers": array(multipliers, Value.UINT64),
        "ple.head_vocab_sizes": array(primes, Value.UINT64),
        "ple.head_offsets": array(np.cumsum([0, *primes[:-1]]), Value.UINT64),
        "engram.pad_token_id": settings["engram_pad_token_id"],
        "engram.token_map": array(token_map(folder), Value.INT32),
    }, tensors | {JOINED: np.vstack(tables)}


def write(path, keys, tensors, **options):
    return gguf_files.write(path, keys, tensors, architecture=ARCHITECTURE, **options)


def write_type_43(path, rows):
    """A file of only the joined tables, with these rows of bytes. The package lacks the type."""
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_tensor_info(JOINED, (len(rows), 256), np.dtype("f4"), rows.nbytes, Type.F32)
    writer.tensors[0][JOINED].dtype = 43
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = path.read_bytes()
    path.write_bytes(header + bytes(-len(header) % 32) + rows.tobytes())
    return path


def write_parts(folder, keys, tensors):
    """Two parts, of which the second holds only the tables. Returns their paths."""
    paths = [folder / f"m-{number:05}-of-00002.gguf" for number in (1, 2)]
    rest = {name: tensor for name, tensor in tensors.items() if name != JOINED}
    split = {"split.count": 2, "split.tensors.count": len(tensors)}
    write(paths[0], keys | split | {"split.no": 0}, rest)
    write(paths[1], split | {"split.no": 1}, {JOINED: tensors[JOINED]})
    return paths
