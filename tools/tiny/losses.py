"""The reference's sublayers as training needs them, with their losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek4.attention import Attention, head_dots
from deepseek4.experts import Mixture, swiglu
from deepseek4.network import Network
from deepseek4.pieces import Norm
from deepseek4.positions import Context


def attend(
    attn: Attention, norm: Norm, x: Tensor, ctx: Context, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention's output, and the layer's auxiliary loss."""
    out, notes = attn(norm(x), ctx)
    if attn.compressor is None:
        return out, weight.new_zeros(())
    if attn.indexer is None:
        # Left alone, so small a model ignores ratio-128 rows, and tests could not see a bug there.
        has_rows = torch.arange(x.shape[1], device=x.device) - ctx.start >= attn.ratio
        share = notes["compressed_share"].sum(-1)
        return out, 0.05 * ((0.3 / (share + 1e-6)).log().relu() * has_rows).mean()
    scores = notes["index_scores"].float()
    attended = torch.where(ctx.dense[:, None, None], scores.isfinite(), notes["selected"])
    divergence = index_loss(scores, notes["compressed_share"].detach(), attended, weight)
    return out, divergence + silence_loss(notes["index_q"], notes["index_rows"], scores.isfinite())


def index_loss(scores: Tensor, target: Tensor, attended: Tensor, weight: Tensor) -> Tensor:
    """An indexer learns where attention looks: KL divergence over the rows attended to."""
    mass = target.sum(-1, keepdim=True)
    guess = scores.float().masked_fill(~attended, -1e4).log_softmax(-1)
    target = target / (mass + 1e-9)
    divergence = (target * ((target + 1e-9).log() - guess)).sum(-1) * (mass[..., 0] + 0.05)
    return (divergence * weight).sum()


def silence_loss(q: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
    """Rows that the ReLU silences in all heads, or all but one, can tie exactly, and then the
    selection would depend on the implementation. This keeps two heads alive."""
    dots = head_dots(q, rows).float()
    second = dots.masked_fill(dots == dots.amax(2, keepdim=True), -1e4).amax(2)
    return 0.01 * ((4 - second).clamp(0, 100) * visible).sum() / visible.sum()


def feed(ffn: Mixture, norm: Norm, x: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Mixture with fixed shapes: every expert runs on every token. Also returns the loads."""
    x = norm(x)
    picks, weights = ffn.gate(x, ids)
    chosen = picks[..., None] == torch.arange(len(ffn.experts), device=x.device)
    shares = F.pad((chosen * weights[..., None]).sum(2), (0, 1), value=1.0)
    experts = [*ffn.experts, ffn.shared_experts]
    gate = F.linear(x, torch.cat([e.w1.weight for e in experts]))
    up = F.linear(x, torch.cat([e.w3.weight for e in experts]))
    inner = swiglu(gate, up, experts[0].limit).unflatten(-1, (len(experts), -1))
    out = F.linear(
        (inner * shares[..., None]).flatten(2), torch.cat([e.w2.weight for e in experts], 1)
    )
    return out, chosen.sum((0, 1, 2)).float()


def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets), logits.argmax(-1) != targets


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids]


def compare(model: Network, streams: Tensor, previous: Tensor, wanted: Tensor) -> Tensor:
    """[3, B, N]: each slot's KL divergence, chance of acceptance and confidence loss."""
    logits, confidence = model.read_slots(model.blend_slots(streams), previous)
    draft, main = logits.float().log_softmax(-1), wanted.float().log_softmax(-1)
    accepted = torch.minimum(draft, main).exp().sum(-1).clamp(max=1)
    doubt = F.binary_cross_entropy_with_logits(
        confidence.float(), accepted.detach(), reduction="none"
    )
    return torch.stack([(main.exp() * (main - draft)).sum(-1), accepted, doubt])
