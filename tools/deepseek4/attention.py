"""Attention over a window and over compressed rows, which an indexer may select among."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.config import INDEXED_RATIO, Config
from deepseek4.minifloats import E2M1, E4M3
from deepseek4.pieces import GroupedMatrix, Matrix, Norm, Notes, parameter, unit_rms
from deepseek4.positions import Context, SlotContext, rotate

HEADS_AT_ONCE = 8  # bounds the memory of [T, H, R] products; no result depends on it


def as_cached(row: Tensor, ctx: Context) -> Tensor:
    """A KV row as the cache holds it: FP8 in blocks of 64, except for the rotated tail."""
    if not ctx.simulate:
        return row
    width = 2 * ctx.turns.shape[-2]
    return torch.cat([E4M3.round_blocks(row[..., :-width], 64), row[..., -width:]], -1)


def as_indexed(x: Tensor, ctx: Context) -> Tensor:
    """An index query or row as it is scored: Hadamard-rotated, then FP4 in blocks of 32."""
    x = x @ ctx.hadamard
    return E2M1.round_blocks(x, 32) if ctx.simulate else x


def head_runs(heads: int) -> list[slice]:
    return [slice(first, first + HEADS_AT_ONCE) for first in range(0, heads, HEADS_AT_ONCE)]


def head_dots(q: Tensor, rows: Tensor) -> Tensor:
    """[B, T, H, R]: every head of every token against every row."""
    return torch.einsum("bthd,brd->bthr", q, rows)


class Compressor(nn.Module):
    """Pools each complete block of `ratio` tokens into one row, by a softmax per channel.

    At ratio 4 each token is projected twice: the first half of the projection goes to the
    next block's row and the second half to its own, so a row pools 8 tokens.
    """

    def __init__(self, cfg: Config, ratio: int, width: int) -> None:
        super().__init__()
        self.ratio, self.overlap = ratio, ratio == INDEXED_RATIO
        projected = width * (2 if self.overlap else 1)
        self.wkv = Matrix(cfg.hidden_size, projected)
        self.wgate = Matrix(cfg.hidden_size, projected)
        self.ape = parameter(ratio, projected)
        self.norm = Norm(cfg, width)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        count = x.shape[1] // self.ratio
        firsts = torch.arange(count, device=x.device) * self.ratio
        blocks = x[:, : count * self.ratio].unflatten(1, (count, self.ratio))
        value, gate = self.wkv(blocks), self.wgate(blocks) + self.ape
        if self.overlap:
            (lent_value, value), (lent_gate, gate) = value.chunk(2, -1), gate.chunk(2, -1)
            opening = (firsts <= ctx.start[:, firsts])[..., None, None]  # no block before it
            value = torch.cat([lent_value.roll(1, 1), value], 2)
            gate = torch.cat([lent_gate.roll(1, 1).masked_fill(opening, -math.inf), gate], 2)
        pooled = (gate.softmax(2) * value).sum(2)
        return rotate(self.norm(pooled), ctx.turns[firsts])


class Indexer(nn.Module):
    """Scores compressed rows for each token and keeps the best `index_topk` visible ones."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg
        self.wq_b = Matrix(cfg.q_lora_rank, cfg.index_n_heads * cfg.index_head_dim)
        self.weights_proj = Matrix(cfg.hidden_size, cfg.index_n_heads)
        self.compressor = Compressor(cfg, INDEXED_RATIO, cfg.index_head_dim)

    def forward(self, x: Tensor, latent: Tensor, visible: Tensor, ctx: Context) -> Notes:
        heads, width = self.cfg.index_n_heads, self.cfg.index_head_dim
        q = as_indexed(rotate(self.wq_b(latent).unflatten(-1, (heads, width)), ctx.turns), ctx)
        rows = as_indexed(self.compressor(x, ctx), ctx)
        importance = self.weights_proj(x)[..., None] / math.sqrt(heads * width)
        scores = q.new_zeros(visible.shape)
        for some in head_runs(heads):
            scores = scores + (head_dots(q[:, :, some], rows).relu() * importance[:, :, some]).sum(
                2
            )
        scores = scores.masked_fill(~visible, -math.inf)
        best = scores.detach().topk(min(self.cfg.index_topk, rows.shape[1])).indices
        selected = torch.zeros_like(visible).scatter(-1, best, True) & visible
        return {"index_q": q, "index_rows": rows, "index_scores": scores, "selected": selected}


def sink_softmax(dots: Tensor, reach: Tensor, sink: Tensor, width: int) -> Tensor:
    """Each reachable row's share of a softmax over dots [..., H, rows] and the head's sink."""
    logits = (dots.to(sink.dtype) / math.sqrt(width)).masked_fill(~reach, -math.inf)
    return (logits - torch.logaddexp(logits.logsumexp(-1), sink)[..., None]).exp()


def attend(
    q: Tensor, kv: Tensor, rows: Tensor, allowed: Tensor, sink: Tensor, window: int, start: Tensor
) -> tuple[Tensor, Tensor]:
    """One softmax over the last `window` rows of kv, the allowed compressed rows and the sink.

    Every row is both key and value, for all heads; the sink takes probability and gives
    nothing. Returns the output [B, T, H, D] and the compressed rows' shares [B, T, H, R].
    """
    length, width = q.shape[1], q.shape[3]
    spare = -length % window

    def tiled(x: Tensor) -> Tensor:  # [B, T, ...] -> [B, tiles, W, ...]
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, spare)).unflatten(1, (-1, window))

    def untiled(x: Tensor) -> Tensor:
        return x.flatten(1, 2)[:, :length]

    # A tile of W queries can only reach its own tile of keys and the one before.
    near = torch.cat([tiled(kv).roll(1, 1), tiled(kv)], 2)
    at = torch.arange(length, device=q.device)[:, None]
    key_at = (at // window - 1) * window + torch.arange(2 * window, device=q.device)
    in_window = (key_at <= at) & (key_at > at - window) & (key_at >= start[..., None])

    dots, reach = untiled(torch.einsum("bnqhd,bnkd->bnqhk", tiled(q), near)), in_window
    if rows.shape[1]:
        dots = torch.cat([dots, head_dots(q, rows)], -1)
        reach = torch.cat([in_window, allowed], -1)
    shares = sink_softmax(dots, reach[:, :, None], sink, width)
    near_share, far_share = shares[..., : 2 * window], shares[..., 2 * window :]
    out = untiled(torch.einsum("bnqhk,bnkd->bnqhd", tiled(near_share), near))
    if rows.shape[1]:
        out = out + torch.einsum("bthr,brd->bthd", far_share, rows)
    return out, far_share


def visible_rows(ratio: int, ctx: Context) -> Tensor:
    """[B, T, R]: a compressed row is visible from the last token of its block onwards."""
    at = torch.arange(ctx.start.shape[1], device=ctx.start.device)
    firsts = at[: len(at) // ratio if ratio else 0] * ratio
    return (firsts + ratio - 1 <= at[:, None]) & (firsts >= ctx.start[..., None])


class Projections(nn.Module):
    """The ways into and out of attention, which every kind of layer has."""

    def __init__(self, cfg: Config, ratio: int) -> None:
        super().__init__()
        self.cfg, self.ratio = cfg, ratio
        all_heads = cfg.num_attention_heads * cfg.head_dim
        self.wq_a = Matrix(cfg.hidden_size, cfg.q_lora_rank)
        self.q_norm = Norm(cfg, cfg.q_lora_rank)
        self.wq_b = Matrix(cfg.q_lora_rank, all_heads)
        self.wkv = Matrix(cfg.hidden_size, cfg.head_dim)
        self.kv_norm = Norm(cfg, cfg.head_dim)
        self.attn_sink = parameter(cfg.num_attention_heads)
        self.wo_a = GroupedMatrix(all_heads // cfg.o_groups, cfg.o_groups * cfg.o_lora_rank)
        self.wo_b = Matrix(cfg.o_groups * cfg.o_lora_rank, cfg.hidden_size)

    def raw_queries(self, latent: Tensor) -> Tensor:
        return self.wq_b(latent).unflatten(-1, (-1, self.cfg.head_dim))

    def raw_rows(self, x: Tensor, ctx: Context) -> Tensor:
        return rotate(self.kv_norm(self.wkv(x)), ctx.turns)

    def merge(self, heads: Tensor) -> Tensor:
        return self.wo_b(self.wo_a(heads.flatten(2).unflatten(-1, (self.cfg.o_groups, -1))))

    def attend_slots(self, x: Tensor, ctx: SlotContext) -> Tensor:
        """Each slot of a draft sees the window that ends at its anchor, and all K slots."""
        size = self.cfg.dspark_block_size
        q = self.queries(self.q_norm(self.wq_a(x)), ctx.slots).unflatten(1, (-1, size))
        own = self.kv_rows(x, ctx.slots).unflatten(1, (-1, size))
        past = self.kv_rows(ctx.features, ctx.past)
        dots = torch.cat(
            [torch.einsum("bakhd,btd->bakht", q, past), torch.einsum("bakhd,bajd->bakhj", q, own)],
            -1,
        )
        reach = F.pad(ctx.visible, (0, size), value=True)[:, :, None, None]
        shares = sink_softmax(dots, reach, self.attn_sink, self.cfg.head_dim)
        heads = torch.einsum("bakht,btd->bakhd", shares[..., :-size], past) + torch.einsum(
            "bakhj,bajd->bakhd", shares[..., -size:], own
        )
        return self.merge(rotate(heads.flatten(1, 2), ctx.slots.turns, -1))


class Attention(Projections):
    def __init__(self, cfg: Config, ratio: int) -> None:
        super().__init__(cfg, ratio)
        self.compressor = Compressor(cfg, ratio, cfg.head_dim) if ratio else None
        self.indexer = Indexer(cfg) if ratio == INDEXED_RATIO else None

    def queries(self, latent: Tensor, ctx: Context) -> Tensor:
        return rotate(unit_rms(self.raw_queries(latent), self.cfg.rms_norm_eps), ctx.turns)

    def kv_rows(self, x: Tensor, ctx: Context) -> Tensor:
        return as_cached(self.raw_rows(x, ctx), ctx)

    def forward(self, x: Tensor, ctx: Context | SlotContext) -> tuple[Tensor, Notes]:
        if isinstance(ctx, SlotContext):
            return self.attend_slots(x, ctx), {}
        cfg = self.cfg
        latent = self.q_norm(self.wq_a(x))
        q, kv = self.queries(latent, ctx), self.kv_rows(x, ctx)
        notes = {"q": q, "kv": kv}

        rows = kv[:, :0]
        if self.compressor is not None:
            rows = notes["compressed_rows"] = as_cached(self.compressor(x, ctx), ctx)
        allowed = visible_rows(self.ratio, ctx)
        if self.indexer is not None:
            notes |= self.indexer(x.detach(), latent.detach(), allowed, ctx)
            allowed = torch.where(ctx.dense[:, None, None], allowed, notes["selected"])

        heads = torch.empty_like(q)
        share = self.attn_sink.new_zeros(allowed.shape)  # of each compressed row, over all heads
        for some in head_runs(cfg.num_attention_heads):
            mixed, shares = attend(
                q[:, :, some],
                kv,
                rows,
                allowed,
                self.attn_sink[some],
                cfg.sliding_window,
                ctx.start,
            )
            heads[:, :, some] = rotate(mixed, ctx.turns, -1)  # values carried their own positions
            share = share + shares.sum(2) / cfg.num_attention_heads
        out = self.merge(heads)
        return out, notes | {"compressed_share": share, "attn_heads": heads, "attn_out": out}
