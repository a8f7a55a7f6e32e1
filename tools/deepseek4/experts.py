"""The mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.config import Config
from deepseek4.pieces import Matrix, Notes, parameter

LEAST_SCORE_SUM = 1e-20


def swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


class Expert(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        outer, inner, self.limit = cfg.hidden_size, cfg.moe_intermediate_size, cfg.swiglu_limit
        self.w1, self.w3, self.w2 = Matrix(outer, inner), Matrix(outer, inner), Matrix(inner, outer)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x), self.w3(x), self.limit))


class Router(nn.Module):
    """Picks experts by token id or by biased score; weighs them by unbiased score either way."""

    def __init__(self, cfg: Config, hashed: bool) -> None:
        super().__init__()
        self.cfg, self.hashed = cfg, hashed
        self.weight = parameter(cfg.n_routed_experts, cfg.hidden_size)
        if hashed:
            self.tid2eid = nn.Buffer(torch.empty(cfg.vocab_size, cfg.num_experts_per_tok).long())
        else:
            self.bias = nn.Buffer(torch.empty(cfg.n_routed_experts))

    def forward(self, x: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = F.softplus(F.linear(x, self.weight).to(self.weight.dtype)).sqrt()
        if self.hashed:
            picks = self.tid2eid[ids]
        else:
            picks = (scores.detach() + self.bias).topk(self.cfg.num_experts_per_tok).indices
        weights = scores.gather(-1, picks)
        total = weights.sum(-1, keepdim=True) + LEAST_SCORE_SUM
        return picks, weights / total * self.cfg.routed_scaling_factor


class Mixture(nn.Module):
    def __init__(self, cfg: Config, hashed: bool) -> None:
        super().__init__()
        self.gate = Router(cfg, hashed)
        self.experts = nn.ModuleList(Expert(cfg) for _ in range(cfg.n_routed_experts))
        self.shared_experts = Expert(cfg)

    def forward(self, x: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Notes]:
        picks, weights = self.gate(x, ids)
        out = self.shared_experts(x)
        for expert in picks.unique().tolist():
            b, t, slot = (picks == expert).nonzero(as_tuple=True)
            part = self.experts[expert](x[b, t]) * weights[b, t, slot, None]
            out.index_put_((b, t), part, accumulate=True)
        return out, {"router_picks": picks, "router_weights": weights, "ffn_out": out}
