"""Layers, the whole model and its drafters."""

from __future__ import annotations

from torch import Tensor

from deepseek4.attention import Attention
from deepseek4.config import Config
from deepseek4.experts import Mixture
from deepseek4.mixing import StreamMixer, read_streams, write_gates, write_streams
from deepseek4.network import Network, add_stage_parts
from deepseek4.pieces import Matrix, Norm, Notes
from deepseek4.positions import Context, SlotContext


class Layer(StreamMixer):
    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__(cfg)
        self.attn_norm, self.ffn_norm = Norm(cfg, cfg.hidden_size), Norm(cfg, cfg.hidden_size)
        self.attn = Attention(cfg, cfg.compress_ratios[index])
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
    """A DSpark layer."""

    def __init__(self, cfg: Config, index: int) -> None:
        super().__init__(cfg, index)
        number = index - cfg.num_hidden_layers
        add_stage_parts(self, number)
        if number == cfg.num_nextn_predict_layers - 1:
            self.add_site("head")


class Model(Network):
    def __init__(self, cfg: Config) -> None:
        depth, drafts = cfg.num_hidden_layers, cfg.num_nextn_predict_layers
        drafter = Stage if cfg.dspark_block_size else DraftLayer
        layers = [Layer(cfg, i) for i in range(depth)]
        super().__init__(cfg, layers, [drafter(cfg, depth + i) for i in range(drafts)])
        self.add_site("head")

    def streams(
        self,
        ids: Tensor,
        simulate: bool = True,
        trace: Notes | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        """The residual streams after the last layer. DSpark taps the outputs of layers."""
        streams = self.embedded(ids)
        for i, layer in enumerate(self.layers):
            streams, notes = layer(streams, ids, self.context(layer, ids, simulate))
            if trace is not None:
                trace |= {f"layers.{i}.{name}": value for name, value in notes.items()}
            if taps is not None and i in self.cfg.dspark_target_layer_ids:
                taps.append(streams.mean(2))
            del notes  # gigabytes, at real widths
        return streams

    def head_input(self, streams: Tensor, owner: Model | DraftLayer) -> Tensor:
        return owner.norm(read_streams(self.cfg, streams, *owner.site("head"))[0])

    def logits(self, streams: Tensor, owner: Model | DraftLayer) -> Tensor:
        return self.head(self.head_input(streams, owner))

    def hidden(
        self,
        ids: Tensor,
        simulate: bool = True,
        trace: Notes | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        return self.head_input(self.streams(ids, simulate, trace, taps), self)

    def draft(self, ids: Tensor, simulate: bool = True) -> Tensor:
        """Logits [B, T - 1, vocabulary]: row t, at position t, has seen ids[t + 1]."""
        layer, following = self.mtp[0], ids[:, 1:]
        streams = layer.join(self.streams(ids[:, :-1], simulate), self.embed.rows(following))
        streams, _ = layer(streams, following, self.context(layer, following, simulate))
        return self.logits(streams, layer)

    def blend_slots(self, streams: Tensor) -> Tensor:
        return read_streams(self.cfg, streams, *self.mtp[-1].site("head"))[0]

    def run_stages(self, ids: Tensor, ctx: SlotContext) -> Tensor:
        streams = self.embedded(ids)
        for stage in self.mtp:
            streams, _ = stage(streams, ids, ctx)
        return self.blend_slots(streams)
