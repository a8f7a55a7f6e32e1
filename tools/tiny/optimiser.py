"""The weights' first values, and the rule that changes them."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from tiny.storage import as_stored, storage

ENGRAM_NORMS, ENGRAM_KV = ("q_weight", "k_weight"), "engram.wkv.weight"


def gain(name: str) -> float:
    """Experts' hidden activations are trained three times larger, so the SwiGLU limit bites."""
    return {"w1": 3.0, "w3": 3.0, "w2": 1 / 9}.get(name.removesuffix(".weight")[-2:], 1.0)


@torch.no_grad()
def initialise(model: nn.Module) -> None:
    n = model.cfg.hc_mult
    for name, w in model.state_dict().items():
        if name.endswith("tid2eid"):
            w.copy_(torch.rand(len(w), model.cfg.n_routed_experts).topk(w.shape[1]).indices)
        elif name.endswith("norm.weight"):
            w.fill_(1)
        elif name.endswith(ENGRAM_NORMS):
            w.normal_(1, 0.2)
        elif name.endswith(("gate.bias", "attn_sink")):
            w.zero_()
        elif name.endswith("_scale"):
            w.fill_(0.5)
        elif name.endswith(("_base", "ape", "embed.weight")):
            w.normal_(std=0.5)
            if len(w) == 2 * n + n * n:  # streams start out mostly keeping to themselves
                w[2 * n :] += 2 * torch.eye(n, device=w.device).flatten()
        else:
            small = name.endswith(("wo_b.weight", "w2.weight", "head.weight", "_fn", ENGRAM_KV))
            w.normal_(std=gain(name) * (0.25 if small else 0.8) / math.sqrt(w.shape[1]))


def orthogonalise(m: Tensor) -> Tensor:
    """Pushes the singular values of each matrix towards 1 by a Newton-Schulz iteration."""
    tall = m.shape[-2] > m.shape[-1]
    x = m.mT if tall else m
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.mT if tall else x


def update_rule(name: str, p: Tensor) -> tuple[str, float, float]:
    """The method, the peak rate and the weight decay."""
    thin = name.endswith(("_fn", "gate.weight", "weights_proj.weight")) and len(p) < 128
    if thin or name == "head.weight":
        return "adam", 2e-3, 0.1
    if name.endswith(ENGRAM_NORMS):
        return "adam", 8e-3, 0.0
    if name.endswith(ENGRAM_KV):  # slowly, or its value drowns the token's embedding
        return "muon", 3e-3, 0.3
    if p.dim() == 1 or name.endswith(("ape", "embed.weight")):
        return "adam", 8e-3, 0.01 if p.dim() == 2 else 0.0
    if ".markov_head." in name:  # embeddings, not hidden matrices
        return "adam", 4e-3, 0.03
    return "muon", 8e-3 * gain(name), 0.05 / gain(name)


class Optimiser:
    """Muon for hidden matrices, Adam for the rest, on stacks of like tensors.

    It owns the full-precision weights. The model holds copies, which once `rounding` is set
    are rounded as they will be stored (quantisation-aware training, straight-through).
    """

    def __init__(self, model: nn.Module) -> None:
        device, self.tile = next(model.parameters()).device, model.cfg.fp8_tile
        self.rate, self.steps = torch.zeros((), device=device), torch.zeros((), device=device)
        self.rounding = torch.zeros((), dtype=torch.bool, device=device)
        like = defaultdict(list)
        for name, p in model.named_parameters():
            alone = name if p.nbytes % 16 else ""  # compiled kernels assume aligned weights
            like[storage(name), update_rule(name, p), p.shape, alone].append(p)
        self.groups = []
        for (kind, rule, *_), members in like.items():
            live = torch.stack([p.detach() for p in members])
            for p, view in zip(members, live, strict=True):
                p.data = view
            state = live, live.clone(), torch.zeros_like(live), torch.zeros_like(live)
            self.groups.append((members, kind, rule, state))

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        grads = [torch.stack([p.grad for p in members]) for members, *_ in self.groups]
        clip = 1 / torch.stack([g.norm() for g in grads]).norm().clamp_min(1)
        for grad, (_, kind, (method, peak, decay), state) in zip(grads, self.groups, strict=True):
            live, master, mean, square = state
            grad = (grad * clip).nan_to_num_(0, 0, 0)
            if method == "muon":
                update = orthogonalise(grad.lerp(mean.lerp_(grad, 0.05), 0.95)).float()
                update *= max(1, grad.shape[1] / grad.shape[2]) ** 0.5
            else:
                spread = square.lerp_(grad.square(), 0.02) / (1 - 0.98**self.steps)
                update = mean.lerp_(grad, 0.1) / (spread.sqrt() + 1e-10)
            master -= peak * self.rate * update.add_(master, alpha=decay)
            live.copy_(torch.where(self.rounding, as_stored(master, kind, self.tile), master))
