"""Matrices as files store them, and their expansion to floats on any device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from deepseek4.minifloats import E2M1_MAGNITUDES


@dataclass(frozen=True)
class Packed:
    """Each of `parts` has a row for each row of the matrix; `decode` makes floats of them."""

    decode: Callable[..., Tensor]
    parts: tuple[Tensor, ...]
    dtype: torch.dtype = torch.float32

    def to(self, device: str, dtype: torch.dtype) -> Packed:
        return replace(self, parts=tuple(part.to(device) for part in self.parts), dtype=dtype)

    def expand(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.decode(*(part[rows] for part in self.parts)).to(self.dtype)


def plain(values: Tensor) -> Packed:
    return Packed(torch.Tensor.float, (values,))


# ---------------------------------------------------------------- official checkpoints


def decode_fp8(codes: Tensor, scale: Tensor) -> Tensor:
    values = codes.view(torch.float8_e4m3fn).float()
    return values * scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)


@cache
def fp4_pairs(device: torch.device) -> Tensor:
    """[256, 2]: the two values of a byte, low nibble first."""
    values = torch.tensor([*E2M1_MAGNITUDES, *(-m for m in E2M1_MAGNITUDES)], device=device)
    return torch.cartesian_prod(values, values).flip(1)


def decode_fp4(codes: Tensor, scale: Tensor) -> Tensor:
    blocks = F.embedding(codes.int(), fp4_pairs(codes.device)).view(len(codes), -1, 32)
    return blocks.mul_(scale.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1)


def scaled(weight: Tensor, scale: Tensor) -> Packed:
    """FP8 with a scale per square tile or per part of a row, or FP4 with one per 32 columns."""
    codes = weight.view(torch.uint8)
    if weight.dtype == torch.float8_e4m3fn:
        height = 1 if len(scale) == len(codes) else codes.shape[1] // scale.shape[1]
        by_row = scale.float().repeat_interleave(height, 0)[: len(codes)]
        return Packed(decode_fp8, (codes, by_row))
    return Packed(decode_fp4, (codes, scale.to(torch.float8_e8m0fnu).view(torch.uint8)))


# ---------------------------------------------------------------- GGUF
#
# The `gguf` package defines what the bytes mean, but it works on the host, at a speed that would
# take many minutes over a few layers of experts. So the types that carry a Q2 file's bytes have
# decoders here too, and each tensor that uses one is first compared with the package on a sample.


def field(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes read as a wider type. Blocks are not aligned, hence the copy."""
    return blocks.clone(memory_format=torch.contiguous_format).view(dtype)


def decode_q8_0(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(1, (-1, 34))
    scale = field(blocks[..., :2], torch.float16).float()
    return blocks[..., 2:].view(torch.int8).float().mul_(scale).flatten(1)


def decode_q2_k(rows: Tensor) -> Tensor:
    blocks = rows.reshape(-1, 84)
    factors, nibbles = field(blocks[:, 80:], torch.float16).float(), blocks[:, :16]
    scale, minimum = factors[:, :1] * (nibbles & 15), factors[:, 1:] * (nibbles >> 4)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=rows.device)[:, None]
    codes = (blocks[:, 16:80].reshape(-1, 2, 1, 32) >> shifts & 3).reshape(-1, 16, 16)
    return codes.float().mul_(scale[..., None]).sub_(minimum[..., None]).view(len(rows), -1)


@cache
def iq2_xxs_groups(device: torch.device) -> Tensor:
    """[256 * 128, 8]: each entry of the package's grid under each of its sign patterns."""
    gguf.quants.IQ2_XXS.init_grid()
    grid = torch.tensor(gguf.quants.IQ2_XXS.grid).view(-1, 1, 8)
    minus = torch.tensor(list(gguf.quants.IQ2_XXS.ksigns))[:, None] >> torch.arange(8) & 1
    return (grid * (1 - 2 * minus)).flatten(0, 1).to(device)


def decode_iq2_xxs(rows: Tensor) -> Tensor:
    blocks = rows.reshape(-1, 66)
    runs = blocks[:, 2:].unflatten(1, (8, 8))  # of 32 values: four grid entries, then a word
    word = field(runs[..., 4:], torch.int32)
    signs = word >> torch.arange(0, 28, 7, dtype=torch.int32, device=rows.device) & 127
    scale = field(blocks[:, :2], torch.float16).float()[:, None] * ((word >> 28 & 15) + 0.5) / 4
    groups = F.embedding(runs[..., :4].int() * 128 + signs, iq2_xxs_groups(rows.device))
    return groups.flatten(2).mul_(scale).view(len(rows), -1)


def decode_iq4_nl(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(1, (-1, 18))
    levels = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32, device=rows.device)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    return levels[codes.int()].mul_(field(blocks[..., :2], torch.float16).float()).flatten(1)


def decode_by_package(kind: Type, rows: Tensor) -> Tensor:
    values = gguf.quants.dequantize(rows.cpu().numpy(), kind)
    return torch.from_numpy(values).to(rows.device)


DECODERS = {
    Type.Q8_0: decode_q8_0,
    Type.Q2_K: decode_q2_k,
    Type.IQ2_XXS: decode_iq2_xxs,
    Type.IQ4_NL: decode_iq4_nl,
}
PLAIN_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
SAMPLE_ROWS = 16


def from_gguf(tensor: gguf.ReaderTensor) -> Packed:
    """The tensor as one matrix: stacked experts follow each other."""
    kind = tensor.tensor_type
    rows = torch.from_numpy(tensor.data.view(np.uint8).reshape(int(tensor.shape[1:].prod()), -1))
    if kind in PLAIN_TYPES:
        return plain(rows.view(PLAIN_TYPES[kind]))
    if kind not in DECODERS:
        return Packed(partial(decode_by_package, kind), (rows,))
    sample = rows[:: max(len(rows) // SAMPLE_ROWS, 1)]
    if not torch.equal(DECODERS[kind](sample), decode_by_package(kind, sample)):
        raise AssertionError(f"{tensor.name}: our {kind.name} decoder differs from the package's")
    return Packed(DECODERS[kind], (rows,))
