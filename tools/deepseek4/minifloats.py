"""FP8 and FP4, and rounding to them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Minifloat(NamedTuple):
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    largest: float
    peak_floor: float  # a block whose peak is below this is scaled as if it were this

    def scale_for(self, peak: Tensor) -> Tensor:
        """The smallest power of two that brings `peak` into range (an E8M0 scale)."""
        need = peak.clamp_min(self.peak_floor) / self.largest
        scale = need.log2().ceil().exp2()
        return torch.where(scale < need, 2 * scale, scale)

    def nearest(self, x: Tensor) -> Tensor:
        """The nearest representable value, ties to even."""
        exponent = x.abs().log2().floor().clamp_min(self.min_exponent)
        step = (exponent - self.mantissa_bits).exp2()
        return ((x / step).round() * step).clamp(-self.largest, self.largest)

    def round_blocks(
        self, x: Tensor, width: int, scale_for: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Quantise and dequantise runs of `width` values. Gradients pass straight through."""
        blocks = x.detach().unflatten(-1, (-1, width))
        scale = (scale_for or self.scale_for)(blocks.abs().amax(-1, keepdim=True))
        return (self.nearest(blocks / scale) * scale).flatten(-2) + (x - x.detach())


E4M3 = Minifloat(3, -6, 448.0, 1e-4)
E2M1 = Minifloat(1, 0, 6.0, 6 * 2.0**-126)
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
