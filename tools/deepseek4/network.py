"""What V4 and V4.1 have in common around their layers: the two ends, and DSpark."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.config import Config
from deepseek4.mixing import StreamMixer
from deepseek4.pieces import Matrix, Norm, Notes
from deepseek4.positions import Context, SlotContext, rope_rates, rope_turns


def add_stage_parts(stage: StreamMixer, number: int) -> None:
    """DSpark's first layer also owns the way in from the main model, and its last the heads."""
    cfg = stage.cfg
    width, rank = cfg.hidden_size, cfg.dspark_markov_rank
    if number == 0:
        stage.main_proj = Matrix(len(cfg.dspark_target_layer_ids) * width, width)
        stage.main_norm = Norm(cfg, width)
    if number == cfg.num_nextn_predict_layers - 1:
        stage.norm = Norm(cfg, width)
        stage.markov_head = nn.ModuleDict(
            {name: Matrix(rank, cfg.vocab_size) for name in ("markov_w1", "markov_w2")}
        )
        stage.confidence_head = nn.ModuleDict({"proj": Matrix(width + rank, 1)})


class Block(NamedTuple):
    """DSpark's drafts. Slot i of the draft at anchor t proposes ids[i + 1] for position t+2+i."""

    ids: Tensor  # [B, A, K + 1] the main model's token for t + 1, then the K proposals
    logits: Tensor  # [B, A, K, vocabulary] with the Markov term
    confidence: Tensor  # [B, A, K] before the sigmoid


def likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


class Network(StreamMixer):
    def __init__(self, cfg: Config, layers: list[nn.Module], drafter: list[nn.Module]) -> None:
        super().__init__(cfg)
        self.embed = Matrix(cfg.hidden_size, cfg.vocab_size)
        self.layers = nn.ModuleList(layers)
        self.norm = Norm(cfg, cfg.hidden_size)
        self.head = Matrix(cfg.hidden_size, cfg.vocab_size)
        self.mtp = nn.ModuleList(drafter)

    def hidden(
        self,
        ids: Tensor,
        simulate: bool = True,
        trace: Notes | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        """What the head reads, [B, T, C].

        `trace` receives layers.<i>.<note>, and `taps` what DSpark reads of the streams.
        """
        raise NotImplementedError

    def run_stages(self, ids: Tensor, ctx: SlotContext) -> Tensor:
        """DSpark's last blend of the streams, [B, A * K, C], before its norm."""
        raise NotImplementedError

    def context(self, layer: nn.Module, ids: Tensor, simulate: bool) -> Context:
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

    def forward(self, ids: Tensor, simulate: bool = True, trace: Notes | None = None) -> Tensor:
        """Logits [B, T, vocabulary] for ids [B, T]."""
        return self.head(self.hidden(ids, simulate, trace))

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

    def read_slots(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and confidence of slots [B, N, C], given the token [B, N] that each follows."""
        last = self.mtp[-1]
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
        hidden = self.run_stages(ids, ctx)
        chain, slots = [chosen], []
        for i in range(size):
            slots.append(self.read_slots(hidden[:, i::size], chain[i]))
            chain.append(pick(slots[i][0]))
        return Block(*(torch.stack(part, 2) for part in (chain, *zip(*slots, strict=True))))

    def greedy(self, ids: list[int], limit: int, simulate: bool = True) -> list[int]:
        """Up to `limit` more tokens, through the end-of-sentence token. Recomputes every step."""
        new: list[int] = []
        while len(new) < limit and self.cfg.eos_token_id not in new:
            tokens = torch.tensor([ids + new], device=self.norm.weight.device)
            new.append(int(self.head(self.hidden(tokens, simulate)[:, -1]).argmax()))
        return new
