"""Writes deep-v41: an untrained model with every part of DeepSeek-V4.1's text model and drafter.

Its bytes are the same on every machine. tests/golden/v41/README.md describes it.
"""

import hashlib
import json
import math
import shutil

import numpy as np

WIDTH, VOCAB, RANK, LAYERS, STAGES = 512, 768, 256, 12, 3
SETTINGS = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "compress_ratios": [0] * 2 + [2] * 4 + [1] * 6 + [0] * STAGES,
    "kv_source_layer_ids": [2, 4, 6],
    "index_source_layer_ids": [2, 4, 6, 8, 10],
    "index_n_heads": 32,
    "candidate_source_layer_id": 6,
    "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [3828, 7078],
    "engram_vocab_size": 100,
    "engram_n_heads": 8,
    "num_nextn_predict_layers": STAGES,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [9, 10, 11],
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}
SHA256 = "b9ef7d0efe72792c246d68a41749744a4898c2b10d94249933c3b2f559dbb9a9"

# By the end of a name, the first that fits: the mean and the deviation of the values. The embedding
# is far larger than what layers add to it. Otherwise one value that rounds the other way would
# change some selections, and those more, until correct implementations no longer agreed.
SPREADS = {
    "mtp.2.norm.weight": (0.25, 0.05),
    "norm.weight": (1.0, 0.2),
    "q_weight": (1.0, 0.4),
    "k_weight": (1.0, 0.4),
    "attn_sink": (1.0, 1.0),
    "gate.bias": (0.0, 0.1),
    "gate.bias_vl": (0.0, 0.3),
    "_base": (0.0, 1.0),
    "_scale": (0.7, 0.2),
    "engram.embed.weight": (0.0, 4.0),
    "embed.weight": (0.0, 32.0),
}
# Of other matrices, from input to output; 1 if not named. The SwiGLU limit is reached.
GAINS = {"w1": 4.0, "w3": 4.0, "w2": 1 / 128, "wo_b": 0.25, "head": 2.0, "proj": 1 / 64}
DRAFTER_GAINS = GAINS | {"w2": 1 / 8, "wo_b": 8.0}


# These four give each tensor's name, kind and shape.
def attention(layer):
    yield "attn_sink", "f32", 4
    yield "wq_a.weight", "fp8", RANK, WIDTH
    yield "q_norm.weight", "bf16", RANK
    yield "wq_b.weight", "fp8", 2048, RANK
    yield "wkv.weight", "fp8", 512, WIDTH
    yield "kv_norm.weight", "bf16", 512
    yield "wo_a.weight", "fp8", 256, 1024
    yield "wo_b.weight", "fp8", WIDTH, 256
    if layer in SETTINGS["kv_source_layer_ids"]:
        yield "compressor.wkv.weight", "bf16", 512, WIDTH
        if SETTINGS["compress_ratios"][layer] > 1:
            yield "compressor.wgate.weight", "bf16", 512, WIDTH
        yield "compressor.norm.weight", "bf16", 512
        yield "indexer.wk.weight", "bf16", 128, 512
        yield "indexer.k_norm.weight", "bf16", 128
    if layer in SETTINGS["index_source_layer_ids"]:
        yield "indexer.wq_b.weight", "fp8", 32 * 128, RANK
        yield "indexer.weights_proj.weight", "bf16", 32, WIDTH


def experts(count):
    yield "gate.weight", "bf16", count, WIDTH
    yield "gate.bias", "f32", count
    yield "gate.bias_vl", "f32", count
    for expert in [*(f"experts.{e}" for e in range(count)), "shared_experts"]:
        kind = "fp8" if expert == "shared_experts" else "fp4"
        yield f"{expert}.w1.weight", kind, 256, WIDTH
        yield f"{expert}.w2.weight", kind, WIDTH, 256
        yield f"{expert}.w3.weight", kind, 256, WIDTH


def layer_or_stage(layer):
    count = SETTINGS["n_routed_experts" if layer < LAYERS else "dspark_n_routed_experts"]
    yield from under("attn.", attention(layer))
    yield from under("ffn.", experts(count))
    for site in ("attn", "ffn"):
        yield f"{site}_norm.weight", "bf16", WIDTH
        yield f"hc_{site}_fn", "f32", 24, 4 * WIDTH
        yield f"hc_{site}_base", "f32", 24
        yield f"hc_{site}_scale", "f32", 3
    if layer in SETTINGS["engram_layer_ids"]:
        rows = SETTINGS["engram_num_embeddings"][SETTINGS["engram_layer_ids"].index(layer)]
        yield "engram.embed.weight", "table", rows, 256
        yield "engram.wkv.weight", "fp8", 5 * WIDTH, 24 * 256
        yield "engram.q_weight", "bf16", 4, WIDTH
        yield "engram.k_weight", "bf16", 4, WIDTH
    if layer == LAYERS:
        yield "main_proj.weight", "fp8", WIDTH, 3 * WIDTH
        yield "main_norm.weight", "bf16", WIDTH
    if layer == LAYERS + STAGES - 1:
        yield "norm.weight", "bf16", WIDTH
        yield "markov_head.embed.weight", "bf16", VOCAB, RANK
        yield "markov_head.head.weight", "bf16", VOCAB, RANK
        yield "confidence_head.proj.weight", "bf16", 1, WIDTH + RANK


def model():
    yield "embed.weight", "bf16", VOCAB, WIDTH
    for layer in range(LAYERS + STAGES):
        prefix = f"layers.{layer}." if layer < LAYERS else f"mtp.{layer - LAYERS}."
        yield from under(prefix, layer_or_stage(layer))
    yield "norm.weight", "bf16", WIDTH
    yield "head.weight", "bf16", VOCAB, WIDTH


def under(prefix, entries):
    return ((prefix + name, *rest) for name, *rest in entries)


def noise(name, *shape):
    stream = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return np.frombuffer(stream, np.uint8).reshape(shape)


def spread(name, shape):
    for ending, values in SPREADS.items():
        if name.endswith(ending):
            return values
    gains = DRAFTER_GAINS if name.startswith("mtp.") else GAINS
    return 0.0, gains.get(name.removesuffix(".weight").split(".")[-1], 1.0) / math.sqrt(shape[1])


def stored(name, kind, *shape):
    """By name, the safetensors type and an array with its bytes."""
    mean, deviation = spread(name, shape)
    if kind in ("f32", "bf16"):
        values = (mean + (noise(name, *shape) - 127.5) / 74 * deviation).astype("<f4")
        if kind == "f32":
            return {name: ("F32", values)}
        return {name: ("BF16", (values.view("<u4") >> 16).astype("<u2"))}
    rows, columns = shape
    if kind == "fp4":
        codes, code_rms = ("I8", noise(name, rows, columns // 2)), 2.9
    else:  # magnitudes from 2 to 30
        codes, code_rms = ("F8_E4M3", noise(name, rows, columns) & 0x9F | 0x40), 13.5
    scale = name.removesuffix("weight") + "scale"
    doubled = noise(scale, rows // 32 if kind == "fp8" else rows, columns // 32) & 1
    return {name: codes, scale: ("F8_E8M0", doubled + (126 + math.frexp(deviation / code_rms)[1]))}


def echo_main_model(tensors):
    """Makes the Markov term much like the main model's logits, so that some drafts are accepted."""
    embed, head = tensors["embed.weight"][1], tensors["head.weight"][1]
    halving = 1 << 7  # subtracted from the bits of a BF16 value
    embed[:, RANK:] -= 2 * halving
    tensors["mtp.2.markov_head.embed.weight"] = "BF16", embed[:, :RANK] - 5 * halving
    tensors["mtp.2.markov_head.head.weight"] = "BF16", head[:, :RANK]


def shard(tensors):
    header = {"__metadata__": {"format": "pt"}}
    at, widest_first = 0, sorted(tensors.items(), key=lambda item: -item[1][1].itemsize)
    for name, (kind, values) in widest_first:
        span = [at, at := at + values.nbytes]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(values.tobytes() for _, (_, values) in widest_first)
    return len(text).to_bytes(8, "little") + text + data


def write(folder, demo):
    """`demo` is tiny-v41's folder, whose tokenizer and other settings it takes."""
    tensors = {name: value for entry in model() for name, value in stored(*entry).items()}
    echo_main_model(tensors)
    data = shard(tensors)
    assert hashlib.sha256(data).hexdigest() == SHA256, "these are not the goldens' weights"
    (folder / "model.safetensors").write_bytes(data)
    config = json.loads((demo / "config.json").read_text())
    config["text_config"] |= SETTINGS
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(demo / "tokenizer.json", folder)
