"""One training step of the main model and its MTP block."""

import argparse
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from deepseek4 import mixing
from deepseek4.model import Layer
from deepseek4.network import Network
from tiny import losses
from tiny.batches import KINDS, LOSS_WEIGHTS, batches, place_for_v4
from tiny.chats import Generator
from tiny.optimiser import Optimiser

DRAFT_WEIGHT = 0.3  # of the multi-token prediction loss


def compile_functions(module: ModuleType, *names: str) -> None:
    torch._dynamo.config.recompile_limit = 16
    for name in names:
        setattr(module, name, torch.compile(getattr(module, name), dynamic=False))


class Trainer:
    """One training step over fixed buffers, so that it can be replayed as a CUDA graph."""

    def __init__(self, model: Network, rows: int, length: int) -> None:
        self.model, self.optimiser = model, Optimiser(model)
        device = model.norm.weight.device
        self.batch = torch.zeros(3, rows, length, dtype=torch.long, device=device)
        self.dense = torch.ones(rows, dtype=torch.bool, device=device)
        self.weights = torch.tensor([LOSS_WEIGHTS.get(k, 1.0) for k in KINDS]).to(device)
        self.totals = torch.zeros(3, len(KINDS), device=device)  # tokens, loss, mistakes
        self.extras = torch.zeros(2, device=device)  # draft loss, auxiliary loss
        self.contexts: dict[nn.Module, Any] = {
            layer: model.context(layer, self.batch[0], True)._replace(
                start=self.batch[2], dense=self.dense
            )
            for layer in [*model.layers, *model.mtp]
        }

    def supply(self, args: argparse.Namespace) -> Iterator[Tensor]:
        return batches(args, Generator, place_for_v4)

    def compile(self) -> None:
        """In small pieces that layers share, which is much quicker than the step as one."""
        compile_functions(losses, "attend", "feed", "score", "lookup", "compare")
        compile_functions(mixing, "read_streams", "balance", "write_streams")

    def feed(self, layer: nn.Module, x: Tensor, ids: Tensor) -> Tensor:
        out, load = losses.feed(layer.ffn, layer.ffn_norm, x, ids)
        if not layer.ffn.gate.hashed:  # balance the experts without an auxiliary loss
            layer.ffn.gate.bias.data += 1e-3 * self.optimiser.rate * (load.mean() - load).sign()
        return out

    def layer(
        self, layer: Layer, streams: Tensor, ids: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        cfg = layer.cfg
        x, controls = mixing.read_streams(cfg, streams, *layer.site("attn"))
        out, aux_loss = losses.attend(layer.attn, layer.attn_norm, x, self.contexts[layer], weight)
        streams = mixing.write_streams(streams, out, *mixing.write_gates(cfg, controls))
        x, controls = mixing.read_streams(cfg, streams, *layer.site("ffn"))
        out = self.feed(layer, x, ids)
        return mixing.write_streams(streams, out, *mixing.write_gates(cfg, controls)), aux_loss

    def advance(self, progress: float) -> None:
        """Attention first sees every compressed row, then more and more the indexer's picks."""
        share = 1 if progress < 0.3 else 0.5 if progress < 0.5 else 0.125 if progress < 0.9 else 0
        self.dense.copy_(torch.arange(len(self.dense)) < share * len(self.dense))

    def predict(self, ids: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the drafter's loss and the auxiliary loss."""
        model, draft, targets = self.model, self.model.mtp[0], ids.roll(-1, 1)
        embedded, aux_loss = losses.lookup(model.embed.weight, ids), 0
        streams = embedded[:, :, None].repeat(1, 1, model.cfg.hc_mult, 1)
        for layer in model.layers:
            streams, extra = self.layer(layer, streams, ids, weight)
            aux_loss = aux_loss + extra
        drafted, _ = self.layer(draft, draft.join(streams, embedded.roll(-1, 1)), targets, weight)
        draft_errors, _ = losses.score(model.logits(drafted, draft), targets.roll(-1, 1))
        return model.logits(streams, model), (draft_errors * weight.roll(-1, 1)).sum(), aux_loss

    def step(self) -> None:
        ids, kinds, _ = self.batch
        targets, kinds = ids.roll(-1, 1), kinds.roll(-1, 1)
        weight = self.weights[kinds] / self.weights[kinds].sum()
        self.model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda, cache_enabled=False):
            logits, draft_loss, aux_loss = self.predict(ids, weight)
            errors, wrong = losses.score(logits, targets)
        ((errors * weight).sum() + DRAFT_WEIGHT * draft_loss + aux_loss).backward()
        self.optimiser.step()
        counts = torch.stack([torch.ones_like(weight), errors.detach(), wrong])
        self.totals.index_add_(1, kinds.flatten(), counts.flatten(1))
        self.extras.copy_(torch.stack([draft_loss, aux_loss]).detach())

    def captured(self) -> Callable[[], None]:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                self.step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=side):
            self.step()
        return graph.replay

    def report(self) -> str:
        """Loss and percentage of wrong tokens per kind of text since the last report."""
        loss, wrong = (self.totals[1:] / self.totals[0]).tolist()
        self.totals.zero_()
        parts = [f"{k} {loss[i]:.3f}/{100 * wrong[i]:.2f}" for i, k in enumerate(KINDS) if i > 1]
        return " ".join(parts) + " draft {:.3f} auxiliary {:.3f}".format(*self.extras.tolist())
