"""Hyper-connections: how a sublayer reads the residual streams and writes them back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.config import Config
from deepseek4.pieces import parameter, unit_rms


class StreamMixer(nn.Module):
    """Owns hyper-connections, stored as hc_<site>_fn, hc_<site>_scale and hc_<site>_base."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg

    def add_site(self, site: str) -> None:
        n = self.cfg.hc_mult
        outputs, scales = (n, 1) if site == "head" else (2 * n + n * n, 3)
        setattr(self, f"hc_{site}_fn", parameter(outputs, n * self.cfg.hidden_size))
        setattr(self, f"hc_{site}_scale", parameter(scales))
        setattr(self, f"hc_{site}_base", parameter(outputs))

    def site(self, site: str) -> list[Tensor]:
        return [getattr(self, f"hc_{site}_{part}") for part in ("fn", "scale", "base")]


def site_controls(
    cfg: Config, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights [B, T, S] of a blend of the streams [B, T, S, C], and the controls left over."""
    n = cfg.hc_mult
    controls = F.linear(unit_rms(streams.flatten(2), cfg.rms_norm_eps), fn)
    gains = torch.cat([gain.expand(size) for gain, size in zip(scale, (n, n, n * n), strict=False)])
    controls = controls * gains + base
    return controls[..., :n].sigmoid() + cfg.hc_eps, controls[..., n:]


def blend(streams: Tensor, pre: Tensor) -> Tensor:
    return (pre[..., None] * streams).sum(2)


def read_streams(
    cfg: Config, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor
) -> tuple[Tensor, Tensor]:
    """Blends the streams into one vector as the site says; also returns the controls left over."""
    pre, controls = site_controls(cfg, streams, fn, scale, base)
    return blend(streams, pre), controls


def balance(m: Tensor, eps: float) -> Tensor:
    """One Sinkhorn iteration: rows, then columns."""
    m = m / (m.sum(-1, keepdim=True) + eps)
    return m / (m.sum(-2, keepdim=True) + eps)


def write_gates(cfg: Config, controls: Tensor) -> tuple[Tensor, Tensor]:
    """post[j]: how much of the sublayer's output stream j gets; comb[i, j]: from stream i to j."""
    n = cfg.hc_mult
    comb = controls[..., n:].unflatten(-1, (n, n)).softmax(-1) + cfg.hc_eps
    comb = comb / (comb.sum(-2, keepdim=True) + cfg.hc_eps)
    for _ in range(cfg.hc_sinkhorn_iters - 1):
        comb = balance(comb, cfg.hc_eps)
    return 2 * controls[..., :n].sigmoid(), comb


def write_streams(streams: Tensor, out: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed = post[..., None] * out[:, :, None]
    for source in range(streams.shape[2]):
        mixed = mixed + comb[:, :, source, :, None] * streams[:, :, source, None]
    return mixed
