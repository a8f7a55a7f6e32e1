"""Layers, the whole model and its drafter."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek4 import mixing
from deepseek4.experts import Mixture
from deepseek4.network import Network, add_stage_parts
from deepseek4.pieces import Norm, Notes
from deepseek4.positions import Context, SlotContext
from deepseek41.attention import Attention, Shared
from deepseek41.config import Config
from deepseek41.engram import Engram, recent_classes


class State(NamedTuple):
    """All that passes from one layer to the next."""

    streams: Tensor  # [B, T, S, C]
    pre: Tensor  # [B, T, S] the blend that the last sublayer chose for the next
    shared: Shared


class Layer(mixing.StreamMixer):
    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__(cfg)
        self.engram = Engram(cfg, index) if index in cfg.engram_layer_ids else None
        self.attn_norm, self.ffn_norm = Norm(cfg, cfg.hidden_size), Norm(cfg, cfg.hidden_size)
        self.attn, self.ffn = Attention(cfg, index), Mixture(cfg, hashed=False)
        self.add_site("attn")
        self.add_site("ffn")

    def write(self, site: str, streams: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """The streams after a sublayer, and the blend that its site chooses for the next one."""
        pre, controls = mixing.site_controls(self.cfg, streams, *self.site(site))
        return mixing.write_streams(streams, out, *mixing.write_gates(self.cfg, controls)), pre

    def forward(self, state: State, ctx: Context | SlotContext) -> tuple[State, Notes]:
        """Engram, if the layer has it, is already in the streams."""
        attn_in = mixing.blend(state.streams, state.pre)
        out, shared, notes = self.attn(self.attn_norm(attn_in), ctx, state.shared)
        streams, attn_pre = self.write("attn", state.streams, out)

        ffn_in = mixing.blend(streams, attn_pre)
        out, ffn_notes = self.ffn(self.ffn_norm(ffn_in))
        streams, ffn_pre = self.write("ffn", streams, out)
        return State(streams, ffn_pre, shared), notes | ffn_notes | {
            "attn_in": attn_in,
            "attn_pre": attn_pre,
            "ffn_in": ffn_in,
            "ffn_pre": ffn_pre,
            "out": streams,
        }


class Model(Network):
    cfg: Config

    def __init__(self, cfg: Config, token_classes: list[int]) -> None:
        if max(token_classes) + 1 != cfg.engram_compressed_vocab_size:
            raise ValueError("the tokenizer does not have engram_compressed_vocab_size classes")
        depth = cfg.num_hidden_layers
        stages = [Layer(cfg.of_stages(), depth + i) for i in range(cfg.num_nextn_predict_layers)]
        for number, stage in enumerate(stages):
            add_stage_parts(stage, number)
        super().__init__(cfg, [Layer(cfg, i) for i in range(depth)], stages)
        self.register_buffer("classes", torch.tensor(token_classes, device="cpu"), persistent=False)

    def opening(self, streams: Tensor) -> State:
        """Before the first layer, which reads the first stream alone."""
        pre = F.pad(torch.ones_like(streams[:, :, :1, 0]), (0, self.cfg.hc_mult - 1))
        return State(streams, pre, Shared())

    def hidden(
        self,
        ids: Tensor,
        simulate: bool = True,
        trace: Notes | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        """DSpark taps the inputs of layers."""
        state = self.opening(self.embedded(ids))
        recent = recent_classes(self.cfg, self.classes, ids, torch.zeros_like(ids))
        for i, layer in enumerate(self.layers):
            recalled: Notes = {}
            if layer.engram is not None:
                streams, recalled = layer.engram(state.streams, layer.engram.row_numbers(recent))
                state = state._replace(streams=streams)
            if taps is not None and i in self.cfg.dspark_target_layer_ids:
                taps.append(state.streams.mean(2))
            state, notes = layer(state, self.context(layer, ids, simulate))
            if trace is not None:
                trace |= {f"layers.{i}.{name}": v for name, v in (recalled | notes).items()}
            del notes  # gigabytes, at real widths
        return self.norm(mixing.blend(state.streams, state.pre))

    def run_stages(self, ids: Tensor, ctx: SlotContext) -> Tensor:
        state = self.opening(self.embedded(ids))
        for stage in self.mtp:
            state, _ = stage(state, ctx)
        return mixing.blend(state.streams, state.pre)
