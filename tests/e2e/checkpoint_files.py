"""Reads and writes checkpoints as raw bytes, since NumPy lacks most of their types."""

import json
import shutil
import struct
from typing import NamedTuple

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}


class Stored(NamedTuple):
    dtype: str
    array: np.ndarray


def read_checkpoint(folder):
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    tensors = {}
    for shard in sorted(set(places.values())):
        raw = (folder / shard).read_bytes()
        start = 8 + struct.unpack_from("<Q", raw)[0]
        for name, entry in json.loads(raw[8:start]).items():
            if places.get(name) == shard:
                first, end = (start + offset for offset in entry["data_offsets"])
                array = np.frombuffer(raw[first:end], STORAGE.get(entry["dtype"], "u1"))
                tensors[name] = Stored(entry["dtype"], array.reshape(entry["shape"]))
    return tensors


def write_checkpoint(folder, tensors, like, config=None):
    """One file and no index, with the tokenizer and, by default, the config of folder `like`."""
    header, offset = {}, 0
    for name, (dtype, array) in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)  # an odd length, so that no tensor is aligned
    data = b"".join(array.tobytes() for _, array in tensors.values())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    shutil.copy(like / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(config or read_config(like)))
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def powers_of_two(codes):
    return np.ldexp(np.float32(1), codes.astype(np.int32) - 127)


def values(tensors, name):
    """The exact values of a tensor, its scales applied."""
    dtype, array = tensors[name]
    if dtype == "BF16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    if dtype in STORAGE:
        return array
    scale_type, scales = tensors[name.removesuffix("weight") + "scale"]
    scales = scales if scale_type == "F32" else powers_of_two(scales)
    if dtype == "I8":
        codes = np.stack([array & 15, array >> 4], -1).reshape(len(array), -1)
        return E2M1[codes] * scales.repeat(32, 1)
    exponent, mantissa = (array >> 3 & 15).astype(np.int32), (array & 7).astype(np.float32)
    size = np.ldexp(np.where(exponent > 0, mantissa + 8, mantissa), exponent.clip(1) - 10)
    return np.where(array & 128, -size, size) * scales.repeat(128, 0).repeat(128, 1)[: len(array)]


def widened(tensors):
    """The same model with every scaled tensor in BF16, which is exact."""
    plain = {}
    for name, stored in tensors.items():
        if stored.dtype in ("I8", "F8_E4M3"):
            plain[name] = Stored("BF16", (values(tensors, name).view("<u4") >> 16).astype("<u2"))
        elif not name.endswith(".scale"):
            plain[name] = stored
    return plain
