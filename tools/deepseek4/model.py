"""Layers, the whole model and its drafters."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.attention import Attention, SlotAttention
from deepseek4.config import Config
from deepseek4.experts import Mixture
from deepseek4.mixing import StreamMixer, read_streams, write_gates, write_streams
from deepseek4.pieces import Matrix, Norm, Notes
from deepseek4.positions import Context, SlotContext, rope_rates, rope_turns


class Layer(StreamMixer):
    def __init__(self, cfg: Config, index: int, attention: type[Attention] = Attention) -> None:
        super().__init__(cfg)
        self.attn_norm, self.ffn_norm = Norm(cfg, cfg.hidden_size), Norm(cfg, cfg.hidden_size)
        self.attn = attention(cfg, cfg.compress_ratios[index])
        self.ffn = Mixture(cfg, hashed=index < cfg.num_hash_layers)
        self.add_site("attn")
        self.add_site("ffn")

    def forward(
        self, streams: Tensor, ids: Tensor, ctx: Context | SlotContext
    ) -> tuple[Tensor, Notes]:
        attn_in, controls = read_streams(self.cfg, streams, *self.site("attn"))
        post, comb = write_gates(self.cfg, controls)
        out, notes = self.attn(self.attn_norm(attn_in), ctx)
        streams = write_streams(streams, out, post, comb)

        ffn_in, controls = read_streams(self.cfg, streams, *self.site("ffn"))
        out, ffn_notes = self.ffn(self.ffn_norm(ffn_in), ids)
        streams = write_streams(streams, out, *write_gates(self.cfg, controls))
        return streams, notes | ffn_notes | {
            "attn_in": attn_in,
            "attn_post": post,
            "attn_comb": comb,
            "ffn_in": ffn_in,
            "out": streams,
        }


class DraftLayer(Layer):
    """Multi-token prediction: from the last streams at t and token t + 1, guess token t + 2."""

    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__(cfg, index)
        width = cfg.hidden_size
        self.enorm, self.hnorm, self.norm = Norm(cfg, width), Norm(cfg, width), Norm(cfg, width)
        self.e_proj, self.h_proj = Matrix(width, width), Matrix(width, width)
        self.add_site("head")

    def join(self, streams: Tensor, embedded: Tensor) -> Tensor:
        joined = self.h_proj(self.hnorm(streams)) + self.e_proj(self.enorm(embedded))[:, :, None]
        return joined.to(streams.dtype)


class Stage(Layer):
    """A DSpark layer. The first also owns the way in from the main model, the last the heads."""

    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__(cfg, index, SlotAttention)
        width, rank = cfg.hidden_size, cfg.dspark_markov_rank
        if index == cfg.num_hidden_layers:
            self.main_proj = Matrix(len(cfg.dspark_target_layer_ids) * width, width)
            self.main_norm = Norm(cfg, width)
        if index == cfg.num_hidden_layers + cfg.num_nextn_predict_layers - 1:
            self.norm = Norm(cfg, width)
            self.markov_head = nn.ModuleDict(
                {name: Matrix(rank, cfg.vocab_size) for name in ("markov_w1", "markov_w2")}
            )
            self.confidence_head = nn.ModuleDict({"proj": Matrix(width + rank, 1)})
            self.add_site("head")


class Block(NamedTuple):
    """DSpark's drafts. Slot i of the draft at anchor t proposes ids[i + 1] for position t+2+i."""

    ids: Tensor  # [B, A, K + 1] the main model's token for t + 1, then the K proposals
    logits: Tensor  # [B, A, K, vocabulary] with the Markov term
    confidence: Tensor  # [B, A, K] before the sigmoid


def likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


class Model(StreamMixer):
    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        depth, drafts = cfg.num_hidden_layers, cfg.num_nextn_predict_layers
        self.embed = Matrix(cfg.hidden_size, cfg.vocab_size)
        self.layers = nn.ModuleList(Layer(cfg, i) for i in range(depth))
        self.norm = Norm(cfg, cfg.hidden_size)
        self.head = Matrix(cfg.hidden_size, cfg.vocab_size)
        drafter = Stage if cfg.dspark_block_size else DraftLayer
        self.mtp = nn.ModuleList(drafter(cfg, depth + i) for i in range(drafts))
        self.add_site("head")

    def context(self, layer: Layer, ids: Tensor, simulate: bool) -> Context:
        like = self.norm.weight
        turns = rope_turns(rope_rates(self.cfg, layer.attn.ratio > 0, like), ids.shape[1])
        signs = like.new_ones(1, 1)
        while len(signs) < self.cfg.index_head_dim:
            signs = torch.kron(like.new_tensor([[1, 1], [1, -1]]), signs)
        return Context(
            turns,
            signs / len(signs) ** 0.5,
            simulate,
            torch.zeros_like(ids),
            ids.new_zeros(len(ids), dtype=torch.bool),
        )

    def embedded(self, ids: Tensor) -> Tensor:
        """The streams [B, T, S, C] before the first layer."""
        return self.embed.rows(ids)[:, :, None].expand(-1, -1, self.cfg.hc_mult, -1)

    def streams(
        self,
        ids: Tensor,
        simulate: bool = True,
        trace: Notes | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        """The residual streams after the last layer.

        `trace` receives layers.<i>.<note>, and `taps` the layer outputs that DSpark reads.
        """
        streams = self.embedded(ids)
        for i, layer in enumerate(self.layers):
            streams, notes = layer(streams, ids, self.context(layer, ids, simulate))
            if trace is not None:
                trace |= {f"layers.{i}.{name}": value for name, value in notes.items()}
            if taps is not None and i in self.cfg.dspark_target_layer_ids:
                taps.append(streams.mean(2))
        return streams

    def head_input(self, streams: Tensor, owner: Model | DraftLayer) -> Tensor:
        return owner.norm(read_streams(self.cfg, streams, *owner.site("head"))[0])

    def logits(self, streams: Tensor, owner: Model | DraftLayer) -> Tensor:
        return self.head(self.head_input(streams, owner))

    def forward(self, ids: Tensor, simulate: bool = True, trace: Notes | None = None) -> Tensor:
        """Logits [B, T, vocabulary] for ids [B, T]."""
        return self.logits(self.streams(ids, simulate, trace), self)

    def draft(self, ids: Tensor, simulate: bool = True) -> Tensor:
        """Logits [B, T - 1, vocabulary]: row t, at position t, has seen ids[t + 1]."""
        layer, following = self.mtp[0], ids[:, 1:]
        streams = layer.join(self.streams(ids[:, :-1], simulate), self.embed.rows(following))
        streams, _ = layer(streams, following, self.context(layer, following, simulate))
        return self.logits(streams, layer)

    def open_slots(
        self, taps: list[Tensor], anchors: Tensor, chosen: Tensor, ctx: Context
    ) -> tuple[Tensor, SlotContext]:
        """The slots' input ids [B, A * K] and context. `ctx` must reach K positions past T."""
        cfg, first, size = self.cfg, self.mtp[0], self.cfg.dspark_block_size
        features = first.main_norm(first.main_proj(torch.cat(taps, -1)))
        at, anchor = torch.arange(features.shape[1], device=anchors.device), anchors[..., None]
        visible = (
            (at <= anchor)
            & (at > anchor - cfg.sliding_window)
            & (at >= ctx.start.gather(1, anchors)[..., None])
        )
        places = (anchor + 1 + torch.arange(size, device=at.device)).flatten(1)
        ids = F.pad(chosen[..., None], (0, size - 1), value=cfg.dspark_noise_token_id)
        return ids.flatten(1), SlotContext(
            ctx._replace(turns=ctx.turns[places]),
            ctx._replace(turns=ctx.turns[at]),
            features,
            visible,
        )

    def read_slots(self, streams: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and confidence of slots [B, N, S, C], given the token [B, N] that each follows."""
        last = self.mtp[-1]
        hidden = read_streams(self.cfg, streams, *last.site("head"))[0]
        memory = last.markov_head.markov_w1.rows(previous)
        logits = self.head(last.norm(hidden)) + last.markov_head.markov_w2(memory)
        return logits, last.confidence_head.proj(torch.cat([hidden, memory], -1))[..., 0]

    def draft_block(
        self,
        taps: list[Tensor],
        anchors: Tensor,
        chosen: Tensor,
        simulate: bool = True,
        pick: Callable[[Tensor], Tensor] = likeliest,
    ) -> Block:
        """DSpark at `anchors` [B, A], after which the main model has `chosen` [B, A]."""
        size = self.cfg.dspark_block_size
        span = anchors.new_zeros(len(anchors), taps[0].shape[1] + size)
        ids, ctx = self.open_slots(taps, anchors, chosen, self.context(self.mtp[0], span, simulate))
        streams = self.embedded(ids)
        for stage in self.mtp:
            streams, _ = stage(streams, ids, ctx)
        chain, slots = [chosen], []
        for i in range(size):
            slots.append(self.read_slots(streams[:, i::size], chain[i]))
            chain.append(pick(slots[i][0]))
        return Block(*(torch.stack(part, 2) for part in (chain, *zip(*slots, strict=True))))

    def greedy(self, ids: list[int], limit: int, simulate: bool = True) -> list[int]:
        """Up to `limit` more tokens, through the end-of-sentence token. Recomputes every step."""
        new: list[int] = []
        while len(new) < limit and self.cfg.eos_token_id not in new:
            tokens = torch.tensor([ids + new], device=self.norm.weight.device)
            new.append(int(self.logits(self.streams(tokens, simulate)[:, -1:], self).argmax()))
        return new
