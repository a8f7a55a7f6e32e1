"""Sparse files with the headers of the released models, from lists of their tensors."""

import itertools
import json
import math
import re
import shutil
import struct

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

import gguf_files
from deepseek4.gguf_names import ARCHITECTURE, gguf_name

BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "I64": 8}
INDEX = "model.safetensors.index.json"


def numbers(ranges):
    """Each of "3,5" or "0-42"; for "-", one that is not used."""
    pairs = [part.split("-") for part in ranges.split(",")] if ranges != "-" else [[0]]
    return [n for pair in pairs for n in range(int(pair[0]), int(pair[-1]) + 1)]


def read_list(folder):
    """Type and shape by name."""
    tensors = {}
    for line in (folder / "tensors.tsv").read_text().splitlines()[1:]:
        name, dtype, shape, layers, experts = line.split("\t")
        entry = dtype, [int(size) for size in shape.split("x")]
        for layer, expert in itertools.product(numbers(layers), numbers(experts)):
            tensors[name.format(L=layer, E=expert)] = entry
    return tensors


def with_fp8_experts(tensors):
    recast = dict(tensors)
    for name, (dtype, (rows, *rest)) in tensors.items():
        if dtype == "I8":
            recast[name] = "F8_E4M3", [rows, 2 * rest[0]]
            recast[name.removesuffix("weight") + "scale"] = "F32", [rows // 128, rest[0] // 64]
    return recast


def finish_sparse(path, start, size, offsets):
    """The norms are not left blank, as those of an unfinished download are."""
    with path.open("r+b") as file:
        file.truncate(start + size)
        for name, offset in offsets.items():
            if re.search(r"norm\.|engram_gate|engram\.._weight", name):
                file.seek(start + offset)
                file.write(b"\x80\x3f" * 2)


def write_shard(path, tensors):
    header, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        span = [offset, offset := offset + BYTES[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    finish_sparse(path, 8 + len(text), offset, {n: e["data_offsets"][0] for n, e in header.items()})
    return offset


def write_checkpoint(folder, tensors, config, tokenizer):
    """A shard for each layer. Returns the bytes of the tensors."""
    groups = {}
    for name, entry in tensors.items():
        groups.setdefault(re.match(r"\w+\.\d+\.|", name)[0], {})[name] = entry
    folder.mkdir(parents=True)
    places, total = {}, 0
    for number, group in enumerate(groups.values(), 1):
        shard = f"model-{number:05}-of-{len(groups):05}.safetensors"
        total += write_shard(folder / shard, group)
        places |= dict.fromkeys(group, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    shutil.copyfile(config, folder / "config.json")
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    return total


def gguf_shapes(tensors):
    """The model's tensors by GGUF name, with the experts stacked."""
    shapes = {}
    for official, (dtype, shape) in tensors.items():
        if not official.startswith("mtp.") and not official.endswith(".scale"):
            name, expert = gguf_name(official)
            if dtype == "I8":
                shape = [max(expert + 1, shapes.get(name, [0])[0]), shape[0], 2 * shape[1]]
            shapes[name] = shape
    return shapes


def unsloth_iq3_xxs(name):
    """The published counts of each type. Which layers have which is not known."""
    layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
    rules = {
        "tid2eid": Type.I32,
        r"(gate|up)_exps": Type.IQ2_XS
        if layer < 25
        else Type.IQ3_XXS
        if layer < 42
        else Type.IQ3_S,
        "down_exps": Type.IQ3_XXS if layer < 41 else Type.MXFP4,
        r"shexp|attn_q_a\.": Type.Q6_K if layer < 42 else Type.Q8_0,
        r"^token_embd|^output\.": Type.Q6_K,
        "gate_inp": Type.BF16,
        r"norm|ape|hc_|indexer\.proj|sinks|probs_b": Type.F32,
        "": Type.Q8_0,
    }
    return next(kind for pattern, kind in rules.items() if re.search(pattern, name))


def write_gguf(path, keys, shapes, type_of, architecture=ARCHITECTURE):
    """The header is the `gguf` package's. Returns the bytes of the tensors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, offsets, offset, total = gguf.GGUFWriter(path, architecture), {}, 0, 0
    writer.data_alignment = alignment = keys.get("general.alignment", [32])[0]
    for key, value in keys.items():
        gguf_files.add_key(writer, key, value)
    for name, shape in shapes.items():
        length, block_bytes = gguf.GGML_QUANT_SIZES[type_of(name)]
        size = math.prod(shape) // length * block_bytes
        writer.add_tensor_info(name, shape, np.dtype("f4"), size, type_of(name))
        offsets[name], offset, total = (
            offset,
            offset + writer.ggml_pad(size, alignment),
            total + size,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    finish_sparse(path, writer.ggml_pad(path.stat().st_size, alignment), offset, offsets)
    return total


def write_split_gguf(paths, keys, shapes, type_of):
    """As unsloth's are: the first part has the keys, and no tensors."""
    total, items = 0, list(shapes.items())
    for number, path in enumerate(paths):
        own = dict(items[number - 1 :: len(paths) - 1]) if number else {}
        split = {"split.no": number, "split.count": len(paths), "split.tensors.count": len(shapes)}
        total += write_gguf(path, split | ({} if number else keys), own, type_of)
    return total
