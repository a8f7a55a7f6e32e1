"""The modules that the others are made of."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.config import Config
from deepseek4.packed import Packed

Notes = dict[str, Tensor]  # named intermediate values


def unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Matrix(nn.Module):
    """y = x W^T. With `packed` set, W stays as stored and is expanded at each use."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.packed: Packed | None = None

    def values(self) -> Tensor:
        return self.weight if self.packed is None else self.packed.expand()

    def rows(self, ids: Tensor) -> Tensor:
        """Those rows of W, without expanding the others."""
        if self.packed is None:
            return self.weight[ids]
        return self.packed.expand(ids.flatten()).unflatten(0, ids.shape)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.values())


class GroupedMatrix(Matrix):
    """For x [B, T, groups, inputs]: each group goes through its own share of the rows."""

    def forward(self, x: Tensor) -> Tensor:
        groups = self.values().unflatten(0, (x.shape[2], -1))
        return torch.einsum("btgi,goi->btgo", x, groups).flatten(2)


class Norm(nn.Module):
    def __init__(self, cfg: Config, width: int) -> None:
        super().__init__()
        self.weight, self.eps = parameter(width), cfg.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return unit_rms(x, self.eps) * self.weight
