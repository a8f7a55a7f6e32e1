"""Writes the demo model as GGUF through the `gguf` package, so that none of our code has a hand."""

import json
from collections import defaultdict

import gguf
import numpy as np
import safetensors
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from deepseek4 import gguf_names

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
REAL_SETTINGS = ("theta", "factor", "beta_fast", "beta_slow")  # config.json may write 16 for 16.0


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    size = np.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)
    return np.where(codes & 128, -size, size).astype(np.float32)


def decoded(stored):
    data = np.frombuffer(stored["data"], np.uint8)
    decode = {
        "F32": lambda: data.view(np.float32),
        "BF16": lambda: gguf.quants.dequantize(data, Type.BF16),
        "I64": lambda: data.view(np.int64).astype(np.int32),
        "F8_E4M3": lambda: e4m3(np.arange(256))[data],
        "F8_E8M0": lambda: np.exp2(data.astype(np.float32) - 127),
        "I8": lambda: E2M1[np.stack([data & 15, data >> 4], -1)],
    }
    return decode[stored["dtype"]]().reshape(*stored["shape"][:-1], -1)


def read_tensors(folder):
    """A checkpoint's values by GGUF name, with the experts stacked and without the drafter."""
    stored = {
        name: decoded(tensor)
        for shard in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(shard.read_bytes())
        if not name.startswith("mtp.")
    }
    tensors, stacks = {}, defaultdict(dict)
    for official in sorted(name for name in stored if not name.endswith(".scale")):
        values = stored[official]
        if (scale := stored.get(official.rpartition(".")[0] + ".scale")) is not None:
            for axis in (0, 1):
                scale = scale.repeat(values.shape[axis] // scale.shape[axis], axis)
            values = values * scale
        name, expert = gguf_names.gguf_name(official)
        if expert is None:
            tensors[name] = values
        else:
            stacks[name][expert] = values
    return tensors | {n: np.stack([s[e] for e in range(len(s))]) for n, s in stacks.items()}


def vocabulary_keys(tokenizer_path):
    spec = json.loads(tokenizer_path.read_text())
    tokens = {i: (text, gguf.TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    keys = {
        "model": "gpt2",
        "pre": "joyai-llm",
        "tokens": [tokens[i][0] for i in range(len(tokens))],
        "token_type": [int(tokens[i][1]) for i in range(len(tokens))],
        "merges": spec["model"]["merges"],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": False,
        "add_eos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def model_keys(folder):
    """The keys that every dialect has. Those of the architecture lack their prefix."""
    config = json.loads((folder / "config.json").read_text())
    names = gguf_names.SETTINGS | gguf_names.ROPE_SCALING
    settings = config | config["rope_scaling"]
    keys = {
        key: float(settings[name]) if name.endswith(REAL_SETTINGS) else settings[name]
        for name, key in names.items()
    }
    keys["attention.value_length"] = config["head_dim"]
    keys["expert_gating_func"] = gguf_names.SQRT_SOFTPLUS
    keys["swiglu_clamp_exp"] = [config["swiglu_limit"]] * config["num_hidden_layers"]
    return keys | vocabulary_keys(folder / "tokenizer.json")


def add_key(writer, key, value):
    """An int is written as u32, and a list of them as i32. (value, types...) says otherwise."""
    if not key.startswith(("general.", "tokenizer.", "split.", "dspark.")):
        key = f"{writer.arch}.{key}"
    if isinstance(value, tuple):
        writer.add_key_value(key, *value)
    else:
        kind = Value.UINT32 if type(value) is int else Value.get_type(value)
        writer.add_key_value(key, value, kind)


def write(path, keys, tensors, alignment=None, architecture=gguf_names.ARCHITECTURE, **splitting):
    """Returns the first part. A tensor is an array, or a pair of its bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        add_key(writer, key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def is_matrix(tensor):
    return tensor.ndim > 1 and tensor.dtype == np.float32


# The package has no encoder for these. Where their F16 factors lie, and how large each must be,
# against the first, for the values of random bytes to centre on zero.
FACTORS = {
    Type.Q2_K: {80: 1, 82: 1.5},
    Type.Q3_K: {108: 1},
    Type.Q4_K: {0: 1, 2: 7.5},
    Type.Q5_K: {0: 1, 2: 15.5},
    Type.Q6_K: {208: 1},
    Type.IQ1_M: {},  # its factor is spread over four nibbles
} | {
    Type[name]: {0: 1}
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS")
}


def set_factors(blocks, kind, factors):
    for at, ratio in FACTORS[kind].items():
        blocks[:, at : at + 2] = (factors * ratio).astype(np.float16).view(np.uint8)
    if kind == Type.IQ1_M:
        nibbles = factors.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


def as_type(values, kind, rng):
    """The values in that type or, if the package cannot encode it, random ones as large."""
    if kind not in FACTORS:
        return gguf.quants.quantize(values, kind), kind
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(values.size // length, size), dtype=np.uint8)
    sample = blocks[:64]
    set_factors(sample, kind, np.ones((len(sample), 1)))
    typical = values.std() / gguf.quants.dequantize(sample, kind).std()
    set_factors(blocks, kind, typical * rng.uniform(0.5, 1.5, (len(blocks), 1)))
    return blocks.reshape(*values.shape[:-1], -1), kind


def with_types(tensors, type_of):
    """Every matrix in the type that `type_of` gives for its name."""
    rng = np.random.default_rng(0)
    return {n: as_type(t, type_of(n), rng) if is_matrix(t) else t for n, t in tensors.items()}


def expanded(tensors):
    """The same values in F32, as the package decodes them."""
    return {
        name: gguf.quants.dequantize(*tensor) if isinstance(tensor, tuple) else tensor
        for name, tensor in tensors.items()
    }
