"""Attention over a layer's own window, and over compressed rows that layers share."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.attention import Projections, head_dots, sink_softmax, visible_rows
from deepseek4.minifloats import E2M1, E4M3
from deepseek4.pieces import Matrix, Norm, Notes
from deepseek4.positions import Context, SlotContext, rotate
from deepseek41.config import Config

TOKENS_AT_ONCE = 1024  # bounds the memory of a long prompt's products; no result depends on it


@dataclass(frozen=True)
class Shared:
    """What layers hand to later ones. Each part stands until another layer replaces it."""

    rows: Tensor | None = None  # [B, R, D] from the last KV source
    keys: Tensor | None = None  # [B, R, index width] the same rows, as indexers see them
    candidates: Tensor | None = None  # [B, T, R] the rows that later indexers may choose from
    selected: Tensor | None = None  # [B, T, R] the last indexer's choice


def as_window_row(x: Tensor, ctx: Context) -> Tensor:
    return E4M3.round_blocks(x, 32) if ctx.simulate else x


def as_compressed_row(x: Tensor, ctx: Context) -> Tensor:
    def nearest_scale(peak: Tensor) -> Tensor:  # it may round down, and the peak then clips
        return E4M3.nearest(peak.clamp_min(6 * 2.0**-9) / peak.new_full((), 6))

    return E2M1.round_blocks(x, 16, nearest_scale) if ctx.simulate else x


def as_indexed(x: Tensor, ctx: Context) -> Tensor:
    return E2M1.round_blocks(x, 32) if ctx.simulate else x


def token_runs(length: int) -> list[slice]:
    return [slice(first, first + TOKENS_AT_ONCE) for first in range(0, length, TOKENS_AT_ONCE)]


def best(scores: Tensor, count: int) -> Tensor:
    """Marks the `count` highest scores that are not -inf. Among equals the first wins."""
    if scores.shape[-1] <= count:
        return scores > -math.inf
    cut = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    above, level = scores > cut, (scores == cut) & (scores > -math.inf)
    return above | level & (
        level.cumsum(-1, dtype=torch.int32) <= count - above.sum(-1, keepdim=True)
    )


def candidate_rows(cfg: Config, scores: Tensor, visible: Tensor) -> Tensor:
    """Marks the best blocks' rows. A block scores as its best row; the newest is always kept."""
    size, count = cfg.candidate_block_size, scores.shape[-1]
    if count <= size * cfg.candidate_topk_blocks:
        return visible
    blocks = F.pad(scores, (0, -count % size), value=-math.inf).unflatten(-1, (-1, size)).amax(-1)
    newest = (visible * torch.arange(count, device=scores.device)).amax(-1, keepdim=True)
    pinned = torch.arange(blocks.shape[-1], device=scores.device) == newest // size
    kept = best(blocks.masked_fill(pinned, math.inf), cfg.candidate_topk_blocks)
    return kept.repeat_interleave(size, -1)[..., :count] & visible


class Compressor(nn.Module):
    """Makes a latent of each complete group of `ratio` tokens, pooling by a softmax per channel."""

    def __init__(self, cfg: Config, ratio: int) -> None:
        super().__init__()
        self.ratio = ratio
        self.wkv = Matrix(cfg.hidden_size, cfg.head_dim)
        self.wgate = Matrix(cfg.hidden_size, cfg.head_dim) if ratio > 1 else None
        self.norm = Norm(cfg, cfg.head_dim)

    def forward(self, x: Tensor) -> Tensor:
        if self.wgate is None:
            return self.norm(self.wkv(x))
        count = x.shape[1] // self.ratio
        groups = x[:, : count * self.ratio].unflatten(1, (count, self.ratio))
        return self.norm((self.wgate(groups).softmax(2) * self.wkv(groups)).sum(2))


class Indexer(nn.Module):
    """Selects compressed rows for each token. In a KV source it also makes their keys."""

    def __init__(self, cfg: Config, layer: int) -> None:
        super().__init__()
        self.cfg, self.picks_candidates = cfg, layer == cfg.candidate_source_layer_id
        self.wq_b = Matrix(cfg.q_lora_rank, cfg.index_n_heads * cfg.index_head_dim)
        self.weights_proj = Matrix(cfg.hidden_size, cfg.index_n_heads)
        if layer in cfg.kv_source_layer_ids:
            self.wk = Matrix(cfg.head_dim, cfg.index_head_dim)
            self.k_norm = Norm(cfg, cfg.index_head_dim)

    def keys(self, latents: Tensor, ctx: Context) -> Tensor:
        """`latents` are neither rotated nor rounded."""
        return as_indexed(rotate(self.k_norm(self.wk(latents)), ctx.turns), ctx)

    def choose(self, scores: Tensor, visible: Tensor, candidates: Tensor | None) -> Notes:
        allowed = visible if candidates is None else visible & candidates
        scores = scores.detach().masked_fill(~allowed, -math.inf)
        notes = {"selected": best(scores, self.cfg.index_topk)}
        if self.picks_candidates:  # for later layers: its own choice is not narrowed
            notes["candidates"] = candidate_rows(self.cfg, scores, visible)
        return notes

    def forward(
        self, x: Tensor, latent: Tensor, visible: Tensor, ctx: Context, shared: Shared
    ) -> Notes:
        heads, width = self.cfg.index_n_heads, self.cfg.index_head_dim
        q = as_indexed(rotate(self.wq_b(latent).unflatten(-1, (heads, width)), ctx.turns), ctx)
        importance = self.weights_proj(x) / math.sqrt(heads * width)
        parts = []
        for some in token_runs(x.shape[1]):
            dots = head_dots(q[:, some], shared.keys).relu()
            scores = torch.einsum("bthr,bth->btr", dots, importance[:, some])
            candidates = None if shared.candidates is None else shared.candidates[:, some]
            parts.append(
                self.choose(scores, visible[:, some], candidates) | {"index_scores": scores}
            )
        return {"index_q": q} | {name: torch.cat([p[name] for p in parts], 1) for name in parts[0]}


class Attention(Projections):
    def __init__(self, cfg: Config, layer: int) -> None:
        super().__init__(cfg, cfg.compress_ratios[layer])
        self.compressor = Compressor(cfg, self.ratio) if layer in cfg.kv_source_layer_ids else None
        self.indexer = Indexer(cfg, layer) if layer in cfg.index_source_layer_ids else None

    def queries(self, latent: Tensor, ctx: Context) -> Tensor:
        return rotate(self.raw_queries(latent), ctx.turns)

    def kv_rows(self, x: Tensor, ctx: Context) -> Tensor:
        return as_window_row(self.raw_rows(x, ctx), ctx)

    def prepare(self, x: Tensor, ctx: Context, shared: Shared) -> tuple[Shared, Notes]:
        """All that comes before the softmax: queries, rows, and which of them each token reads."""
        latent = self.q_norm(self.wq_a(x))
        notes = {"q": self.queries(latent, ctx), "kv": self.kv_rows(x, ctx)}
        if self.indexer is None:
            return shared, notes
        if self.compressor is not None:
            pooled = self.compressor(x)
            firsts = ctx._replace(turns=ctx.turns[:: self.ratio][: pooled.shape[1]])
            rows = notes["compressed_rows"] = as_compressed_row(rotate(pooled, firsts.turns), ctx)
            keys = notes["index_rows"] = self.indexer.keys(pooled.detach(), firsts)
            shared = replace(shared, rows=rows, keys=keys)
        visible = visible_rows(self.ratio, ctx)
        notes |= self.indexer(x.detach(), latent.detach(), visible, ctx, shared)
        candidates = notes.get("candidates", shared.candidates)
        return replace(shared, selected=notes["selected"], candidates=candidates), notes

    def attend(self, q: Tensor, kv: Tensor, shared: Shared, some: slice) -> Tensor:
        """For those tokens. Each gathers its rows, so the work does not grow with the context."""
        cfg, device = self.cfg, q.device
        at = torch.arange(kv.shape[1], device=device)[some, None]
        near = at - torch.arange(cfg.sliding_window, device=device)
        rows, reach = kv[:, near.clamp_min(0)], (near >= 0).expand(len(kv), -1, -1)
        if self.ratio:
            assert shared.rows is not None and shared.selected is not None
            count = min(cfg.index_topk, shared.rows.shape[1])
            marks, far = shared.selected[:, some].float().topk(count)
            batch = torch.arange(len(kv), device=device)[:, None, None]
            rows = torch.cat([rows, shared.rows[batch, far]], 2)
            reach = torch.cat([reach, marks.bool()], 2)
        dots = torch.einsum("bthd,btrd->bthr", q[:, some], rows)
        shares = sink_softmax(dots, reach[:, :, None], self.attn_sink, cfg.head_dim)
        return torch.einsum("bthr,btrd->bthd", shares, rows)

    def forward(
        self, x: Tensor, ctx: Context | SlotContext, shared: Shared
    ) -> tuple[Tensor, Shared, Notes]:
        if isinstance(ctx, SlotContext):
            return self.attend_slots(x, ctx), shared, {}
        shared, notes = self.prepare(x, ctx, shared)
        runs = token_runs(x.shape[1])
        mixed = torch.cat([self.attend(notes["q"], notes["kv"], shared, some) for some in runs], 1)
        heads = rotate(mixed, ctx.turns, -1)  # values carried their own positions
        out = self.merge(heads)
        return out, shared, notes | {"attn_heads": heads, "attn_out": out}
