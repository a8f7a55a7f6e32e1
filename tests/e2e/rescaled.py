"""Copies of the demo model with powers of two moved about, which probe the range of F16.

Each computes the same function as the original, but for the norms' epsilon, unless it is in DIFFER.
"""

import re

import numpy as np

from checkpoint_files import Stored, read_checkpoint, read_config, write_checkpoint

DOWN_SCALES = r"\.experts\.\d+\.w2\.scale"
REAL_STREAMS = 8  # the demo model's streams reach 172, and the released model's 49,056


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.config = read_config(folder)
        self.tensors = {
            name: Stored(dtype, array.copy())
            for name, (dtype, array) in read_checkpoint(folder).items()
        }

    def find(self, pattern):
        return [stored for name, stored in self.tensors.items() if re.search(pattern, name)]

    def times(self, pattern, power, cols=slice(None)):
        """Multiplies the E8M0 scales, BF16 or F32 tensors whose names match by 2^power."""
        for dtype, whole in self.find(pattern):
            array = whole[..., cols]
            if dtype == "F8_E8M0":
                array[...] = np.clip(array.astype(int) + power, 0, 254)
            elif dtype == "BF16":
                wide = (array.astype(np.uint32) << 16).view(np.float32) * np.float32(2.0**power)
                array[...] = wide.view(np.uint32) >> 16
            else:
                assert dtype == "F32"
                array *= np.float32(2.0**power)

    def write(self, folder):
        return write_checkpoint(folder, self.tensors, self.folder, self.config)


def streams(model, power):
    model.times(r"^embed\.weight|wo_b\.scale|shared_experts\.w2\.scale|[eh]_proj\.scale", power)
    model.times("confidence_head", -power, slice(0, model.config["hidden_size"]))
    model.config["routed_scaling_factor"] *= 2.0**power


def fp4_top(model, byte):
    """Moves the down matrices' largest scale to that byte."""
    power = byte - max(int(array.max()) for _, array in model.find(DOWN_SCALES))
    model.times(DOWN_SCALES, power)
    model.config["routed_scaling_factor"] *= 2.0**-power


def between(producers, consumers):
    """Scales an activation, and makes up for it in the matrices that read it."""

    def move(model, power):
        model.times(producers, power)
        model.times(consumers, -power)

    return move


inputs = between(
    r"attn_norm\.weight|main_norm\.weight",
    r"attn\.(wq_a|wkv)\.scale|compressor\.w(kv|gate)\.weight|weights_proj",
)
expert_inputs = between(r"ffn_norm\.weight", r"ffn\.gate\.weight|\.w[13]\.scale")
hidden = between(r"\.w3\.scale", r"\.w2\.scale")
head_input = between(r"^(mtp\.\d+\.)?norm\.weight", r"^head\.weight")
latent = between(r"q_norm\.weight", r"wq_b\.scale")
groups = between(r"wo_a\.scale", r"wo_b\.scale")
keys = between(r"kv_norm\.weight|attn\.compressor\.norm\.weight", r"wo_a\.scale")


def like_real(model):
    """Streams near 5e4, norms near 0.03 and a router bias near 9, as in the released weights."""
    streams(model, REAL_STREAMS)
    inputs(model, -5)
    latent(model, -5)
    for _, bias in model.find(r"gate\.bias"):
        bias += 9


def hash_twice(model):
    """A pruned table names one expert twice."""
    for _, table in model.find("tid2eid"):
        table[:, 1] = table[:, 0]


VARIANTS = {
    "like-real": like_real,
    "eps-1e-20": lambda model: model.config.update(rms_norm_eps=1e-20),
    "hash-twice": hash_twice,
    "fp4-128": lambda model: fp4_top(model, 128),
    "fp4-129": lambda model: fp4_top(model, 129),
    "fp4-low": lambda model: fp4_top(model, 103),
    "streams-high": lambda model: streams(model, REAL_STREAMS + 7),
    "queries-high": lambda model: model.times(r"attn\.wq_b\.scale", 16),
    "index-high": lambda model: model.times(r"indexer\.wq_b\.scale", 16),
    "index-low": lambda model: model.times(r"indexer\.wq_b\.scale", -20),
    "groups-high": lambda model: groups(model, 15),
    "groups-low": lambda model: groups(model, -16),
    "inputs-low": lambda model: inputs(model, -16),
    "router-low": lambda model: model.times(r"^layers\.0\.ffn\.gate\.weight", 9),
    "inputs-high": lambda model: inputs(model, 20),
    "latent-low": lambda model: latent(model, -24),
    "expert-inputs-high": lambda model: expert_inputs(model, 20),
    "hidden-low": lambda model: hidden(model, -24),
    "head-input-low": lambda model: head_input(model, -24),
    "index-rows-high": lambda model: model.times(r"indexer\.compressor\.norm\.weight", 20),
    "index-rows-low": lambda model: model.times(r"indexer\.compressor\.norm\.weight", -28),
    "keys-low": lambda model: keys(model, -20),
}
DIFFER = {"hash-twice", "router-low", "hidden-low", "keys-low"}


def write_variant(folder, name, source):
    model = Model(source)
    VARIANTS[name](model)
    return model.write(folder / name)
