"""One training step of tiny-v41. Every layer must have compressed rows."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from deepseek4 import mixing
from deepseek4.pieces import Notes
from deepseek41.engram import recent_classes
from deepseek41.model import Layer, Model, State
from tiny import losses, trainer
from tiny.batches import batches
from tiny41 import losses as v41_losses
from tiny41.chats import Generator


def place(at: int, size: int) -> int:
    """On a whole pair and a whole block of candidates."""
    return at + -at % 8


class Trainer(trainer.Trainer):
    model: Model

    def supply(self, args: argparse.Namespace) -> Iterator[Tensor]:
        return batches(args, Generator, place)

    def compile(self) -> None:
        trainer.compile_functions(v41_losses, "attend")
        trainer.compile_functions(losses, "index_loss", "feed", "score", "lookup")
        trainer.compile_functions(mixing, "site_controls", "blend", "balance", "write_streams")

    def advance_state(self, layer: Layer, state: State, ids: Tensor) -> tuple[State, Notes]:
        x, ctx = mixing.blend(state.streams, state.pre), self.contexts[layer]
        out, shared, notes = v41_losses.attend(layer.attn, layer.attn_norm, x, ctx, state.shared)
        streams, pre = layer.write("attn", state.streams, out)
        out = self.feed(layer, mixing.blend(streams, pre), ids)
        return State(*layer.write("ffn", streams, out), shared), notes

    def index_losses(self, notes: list[Notes], weight: Tensor) -> Iterator[Tensor]:
        """An indexer serves the layers up to the next; the candidates' source all later ones."""
        cfg = self.model.cfg
        sources = cfg.index_source_layer_ids
        for source, end in zip(sources, [*sources[1:], None], strict=True):
            served = notes[source : None if source == cfg.candidate_source_layer_id else end]
            shares, masks = (torch.stack([n[key] for n in served]) for key in ("share", "attended"))
            yield losses.index_loss(notes[source]["scores"], shares.mean(0), masks.any(0), weight)

    def predict(self, ids: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model, notes = self.model, []
        recent = recent_classes(model.cfg, model.classes, ids, self.batch[2])
        embedded = losses.lookup(model.embed.weight, ids)
        state = model.opening(embedded[:, :, None].repeat(1, 1, model.cfg.hc_mult, 1))
        for layer in model.layers:
            if layer.engram is not None:
                streams, _ = layer.engram(state.streams, layer.engram.row_numbers(recent))
                state = state._replace(streams=streams)
            state, more = self.advance_state(layer, state, ids)
            notes.append(more)
        logits = model.head(model.norm(mixing.blend(state.streams, state.pre)))
        extras = [*(n["loss"] for n in notes), *self.index_losses(notes, weight)]
        return logits, weight.new_zeros(()), torch.stack(extras).sum()
