"""One training step of the main model and its MTP block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepseek4 import mixing
from deepseek4.model import Layer, Model
from tiny import losses
from tiny.batches import KINDS, LOSS_WEIGHTS
from tiny.optimiser import Optimiser

DRAFT_WEIGHT = 0.3  # of the multi-token prediction loss


def compile_pieces() -> None:
    """Compiles the step in small pieces that layers share, which is much quicker than as one."""
    torch._dynamo.config.recompile_limit = 16
    for scope, names in (
        (vars(losses), ("attend", "feed", "score", "lookup", "compare")),
        (vars(mixing), ("read_streams", "balance", "write_streams")),
    ):
        for name in names:
            scope[name] = torch.compile(scope[name], dynamic=False)


class Trainer:
    """One training step over fixed buffers, so that it can be replayed as a CUDA graph."""

    def __init__(self, model: Model, rows: int, length: int) -> None:
        self.model, self.optimiser = model, Optimiser(model)
        device = model.norm.weight.device
        self.batch = torch.zeros(3, rows, length, dtype=torch.long, device=device)
        self.dense = torch.ones(rows, dtype=torch.bool, device=device)
        self.weights = torch.tensor([LOSS_WEIGHTS.get(k, 1.0) for k in KINDS]).to(device)
        self.totals = torch.zeros(3, len(KINDS), device=device)  # tokens, loss, mistakes
        self.extras = torch.zeros(2, device=device)  # draft loss, auxiliary loss
        self.contexts: dict[Layer, Any] = {
            layer: model.context(layer, self.batch[0], True)._replace(
                start=self.batch[2], dense=self.dense
            )
            for layer in [*model.layers, *model.mtp]
        }

    def layer(
        self, layer: Layer, streams: Tensor, ids: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        cfg = layer.cfg
        x, controls = mixing.read_streams(cfg, streams, *layer.site("attn"))
        out, aux_loss = losses.attend(layer.attn, layer.attn_norm, x, self.contexts[layer], weight)
        streams = mixing.write_streams(streams, out, *mixing.write_gates(cfg, controls))
        x, controls = mixing.read_streams(cfg, streams, *layer.site("ffn"))
        out, load = losses.feed(layer.ffn, layer.ffn_norm, x, ids)
        if not layer.ffn.gate.hashed:  # balance the experts without an auxiliary loss
            nudge = 1e-3 * self.optimiser.rate * (load.mean() - load).sign()
            layer.ffn.gate.bias.data += nudge
        return mixing.write_streams(streams, out, *mixing.write_gates(cfg, controls)), aux_loss

    def advance(self, progress: float) -> None:
        """Attention first sees every compressed row, then more and more the indexer's picks."""
        share = 1 if progress < 0.3 else 0.5 if progress < 0.5 else 0.125 if progress < 0.9 else 0
        self.dense.copy_(torch.arange(len(self.dense)) < share * len(self.dense))

    def step(self) -> None:
        model, (ids, kinds, _) = self.model, self.batch
        targets, kinds = ids.roll(-1, 1), kinds.roll(-1, 1)
        weight = self.weights[kinds] / self.weights[kinds].sum()
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda, cache_enabled=False):
            embedded, aux_loss = losses.lookup(model.embed.weight, ids), 0
            streams = embedded[:, :, None].repeat(1, 1, model.cfg.hc_mult, 1)
            for layer in model.layers:
                streams, extra = self.layer(layer, streams, ids, weight)
                aux_loss = aux_loss + extra
            errors, wrong = losses.score(model.logits(streams, model), targets)
            draft = model.mtp[0]
            streams, _ = self.layer(
                draft, draft.join(streams, embedded.roll(-1, 1)), targets, weight
            )
            draft_errors, _ = losses.score(model.logits(streams, draft), targets.roll(-1, 1))
        draft_loss = (draft_errors * weight.roll(-1, 1)).sum()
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
