"""V4.1's attention as training needs it, with its losses."""

import torch
from torch import Tensor

from deepseek4 import attention
from deepseek4.pieces import Norm, Notes
from deepseek4.positions import Context, rotate
from deepseek41.attention import Attention, Shared
from tiny.losses import silence_loss

LEAST_SHARE = 0.25  # of a layer's attention, that compressed rows are pushed to get


def attend(
    attn: Attention, norm: Norm, x: Tensor, ctx: Context, shared: Shared
) -> tuple[Tensor, Shared, Notes]:
    """Over all rows under a mask, which keeps packed documents apart and can lift the selection.

    Also gives the layer's auxiliary loss, and what the indexers' loss needs.
    """
    shared, notes = attn.prepare(norm(x), ctx, shared)
    assert shared.keys is not None
    visible = attention.visible_rows(attn.ratio, ctx)
    attended = torch.where(ctx.dense[:, None, None], visible, shared.selected)
    mixed, shares = attention.attend(
        notes["q"],
        notes["kv"],
        shared.rows,
        attended,
        attn.attn_sink,
        attn.cfg.sliding_window,
        ctx.start,
    )
    # Left alone, so small a model may ignore compressed rows, and tests could not see a bug there.
    share = shares.mean(2)
    shortfall = (LEAST_SHARE / (share.sum(-1) + 1e-6)).log().relu() * visible.any(-1)
    kept = {"share": share.detach(), "attended": attended, "loss": 0.02 * shortfall.mean()}
    if attn.indexer is not None:  # two rows of the batch are enough to judge by
        silence = silence_loss(notes["index_q"][-2:], shared.keys[-2:], visible[-2:])
        kept |= {"scores": notes["index_scores"], "loss": kept["loss"] + silence}
    return attn.merge(rotate(mixed, ctx.turns, -1)), shared, kept
