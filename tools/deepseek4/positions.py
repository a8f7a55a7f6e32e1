"""Rotary positions, and the context that carries them through a layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from deepseek4.config import Config


class Context(NamedTuple):
    """What one layer needs to know about a pass besides its input."""

    turns: Tensor  # [(B,) T, rope/2, 2] cosine and sine of each position's angles
    hadamard: (
        Tensor  # orthonormal Sylvester matrix of the index head's width; V4.1 has no use for it
    )
    simulate: bool  # round cached rows as the official model does
    start: Tensor  # [B, T] where each token's document begins (0 unless training packs several)
    dense: Tensor  # [B] attend to every compressed row (False except when training the indexer)


class SlotContext(NamedTuple):
    """The same for a DSpark stage, whose A * K input rows are the slots of A separate drafts."""

    slots: Context  # turns at the slots' positions
    past: Context  # turns at the main model's positions
    features: Tensor  # [B, T, C] what the main model hands over at each of its positions
    visible: Tensor  # [B, A, T] the positions that each draft attends to


def rope_rates(cfg: Config, compressed: bool, like: Tensor) -> Tensor:
    """Radians per token of each pair. Only compressed layers use YaRN, and with no gain."""
    width = cfg.qk_rope_head_dim
    pair = torch.arange(width // 2, dtype=like.dtype, device=like.device)
    theta = cfg.compress_rope_theta if compressed else cfg.rope_theta
    rates = 1 / theta ** (2 * pair / width)
    if not compressed:
        return rates
    yarn = cfg.rope_scaling

    def pair_turning(times: float) -> float:
        span = yarn["original_max_position_embeddings"]
        return width / 2 * math.log(span / (2 * math.pi * times), theta)

    first = max(math.floor(pair_turning(yarn["beta_fast"])), 0)
    last = min(math.ceil(pair_turning(yarn["beta_slow"])), width - 1)
    slowed = ((pair - first) / max(last - first, 1e-3)).clamp(0, 1)
    return rates.lerp(rates / yarn["factor"], slowed)


def rope_turns(rates: Tensor, length: int) -> Tensor:
    """Context.turns for positions 0 to length - 1."""
    angles = torch.arange(length, device=rates.device)[:, None] * rates
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotate(x: Tensor, turns: Tensor, sign: int = 1) -> Tensor:
    """RoPE on adjacent pairs at the tail of x [B, T, (H,) D]; sign -1 undoes it."""
    cos, sin = (turns.unsqueeze(-3) if x.dim() == 4 else turns).unbind(-1)
    width = 2 * cos.shape[-1]
    a, b = x[..., -width:].unflatten(-1, (-1, 2)).unbind(-1)
    tail = torch.stack([a * cos - sign * b * sin, b * cos + sign * a * sin], -1)
    return torch.cat([x[..., :-width], tail.flatten(-2).to(x.dtype)], -1)
