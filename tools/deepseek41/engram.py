"""Engram: rows of a table, found by hashing the last few tokens, are gated into the streams."""

import math
from itertools import accumulate

import torch
from torch import Tensor, nn

from deepseek4.pieces import Matrix, Notes, parameter, unit_rms
from deepseek41.config import Config
from deepseek41.hashing import bucket_counts, multipliers

SMALLEST_MATCH = 1e-6


def recent_classes(cfg: Config, classes: Tensor, ids: Tensor, start: Tensor) -> Tensor:
    """[B, T, n]: the class of each token, of the one before, and so on; padding before `start`."""
    at, padding = torch.arange(ids.shape[1], device=ids.device), cfg.engram_pad_token_id
    earlier = [
        ids.roll(back, 1).masked_fill(at - back < start, padding)
        for back in range(cfg.engram_max_ngram_size)
    ]
    return classes[torch.stack(earlier, -1)]


class Engram(nn.Module):
    def __init__(self, cfg: Config, layer: int) -> None:
        super().__init__()
        self.cfg, streams, width = cfg, cfg.hc_mult, cfg.hidden_size
        self.multipliers, self.buckets = multipliers(cfg, layer), bucket_counts(cfg, layer)
        *self.offsets, rows = accumulate(self.buckets, initial=0)
        if rows != cfg.engram_num_embeddings[cfg.engram_layer_ids.index(layer)]:
            raise ValueError(f"the Engram table of layer {layer} should have {rows} rows")
        self.embed = Matrix(cfg.engram_head_dim, rows)
        self.wkv = Matrix(cfg.engram_columns * cfg.engram_head_dim, (streams + 1) * width)
        self.q_weight, self.k_weight = parameter(streams, width), parameter(streams, width)

    def row_numbers(self, recent: Tensor) -> Tensor:
        """[B, T, N]: first each head's row for the 2-gram, then for the 3-gram, and so on."""
        terms = (recent[..., back] * factor for back, factor in enumerate(self.multipliers))
        hashes = list(accumulate(terms, torch.bitwise_xor))[1:]
        columns = [
            offset + hashes[column // self.cfg.engram_n_heads] % size
            for column, (offset, size) in enumerate(zip(self.offsets, self.buckets, strict=True))
        ]
        return torch.stack(columns, -1)

    def forward(self, streams: Tensor, rows: Tensor) -> tuple[Tensor, Notes]:
        eps, width = self.cfg.rms_norm_eps, self.cfg.hidden_size
        parts = self.wkv(self.embed.rows(rows).flatten(2)).unflatten(-1, (-1, width))
        keys, value = parts[:, :, :-1], parts[:, :, -1:]  # a key for each stream, one value for all
        products = unit_rms(streams, eps) * self.q_weight * unit_rms(keys, eps) * self.k_weight
        match = products.sum(-1) / math.sqrt(width)
        root = match.abs().clamp_min(SMALLEST_MATCH).sqrt()
        gate = torch.where(match < 0, -root, root).sigmoid()
        streams = streams + gate[..., None] * value
        notes = {"rows": rows, "value": value[:, :, 0], "gate": gate, "out": streams}
        return streams, {f"engram_{name}": note for name, note in notes.items()}
