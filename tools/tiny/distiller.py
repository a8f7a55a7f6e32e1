"""One step of distilling a DSpark drafter from the frozen main model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepseek4.model import Model
from tiny import losses
from tiny.batches import KINDS
from tiny.optimiser import Optimiser
from tiny.trainer import Trainer

SLOTS = 5
SLOT_DECAY = 0.8  # a slot counts this much of the one before: it is only used if that is accepted
CONFIDENCE_WEIGHT = 0.5


class Drafter(nn.Module):
    """The stages under their checkpoint names: all of the model that training may change."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.cfg, self.mtp = model.cfg, model.mtp


class Distiller(Trainer):
    """Drafts from random anchors, the Markov head being given the text's own tokens."""

    def __init__(self, model: Model, rows: int, length: int, anchors: int) -> None:
        self.teacher = Trainer(model, rows, length)  # never stepped, and its rate stays 0
        self.teacher.dense.fill_(False)
        self.model, self.anchors, self.batch = model, anchors, self.teacher.batch
        self.optimiser, self.contexts = Optimiser(Drafter(model)), {}
        span = F.pad(self.batch[0], (0, SLOTS))
        self.context = model.context(model.mtp[0], span, True)._replace(start=self.batch[2])
        self.decay = (SLOT_DECAY ** torch.arange(SLOTS, device=span.device)).repeat(anchors)
        self.totals = torch.zeros(4, len(KINDS), device=span.device)  # slots, then compare's

    def advance(self, progress: float) -> None:
        """The stages have no compressed rows."""

    @torch.no_grad()
    def teach(self, ids: Tensor, weight: Tensor) -> tuple[list[Tensor], Tensor]:
        streams, taps = self.model.embedded(ids).contiguous(), []
        for i, layer in enumerate(self.model.layers):
            streams, _ = self.teacher.layer(layer, streams, ids, weight)
            if i in self.model.cfg.dspark_target_layer_ids:
                taps.append(streams.mean(2))
        return taps, self.model.logits(streams, self.model)

    def step(self) -> None:
        model, (ids, kinds, start) = self.model, self.batch
        worth = self.teacher.weights[kinds].clamp(max=1)
        # An anchor is drawn in proportion to the worth of the first token that it drafts.
        odds = worth[:, 2 : 1 - SLOTS]
        anchors = (odds / torch.empty_like(odds).exponential_()).topk(self.anchors).indices
        at = (anchors[..., None] + 1 + torch.arange(SLOTS, device=ids.device)).flatten(1)
        own = start.gather(1, at + 1) == start.gather(1, anchors).repeat_interleave(SLOTS, 1)
        weight = worth.gather(1, at + 1) * own * self.decay

        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda, cache_enabled=False):
            taps, wanted = self.teach(ids, worth)
            inputs, ctx = model.open_slots(taps, anchors, ids.gather(1, anchors + 1), self.context)
            streams = self.model.embedded(inputs).contiguous()
            for stage in model.mtp:
                self.contexts[stage] = ctx
                streams, _ = self.layer(stage, streams, inputs, weight)
            wanted = wanted.gather(1, at[..., None].expand(-1, -1, wanted.shape[2]))
            scores = losses.compare(model, streams, ids.gather(1, at), wanted) * weight
        divergence, accepted, doubt = scores.sum((1, 2)) / weight.sum().clamp_min(1)
        (divergence - accepted + CONFIDENCE_WEIGHT * doubt).backward()
        self.optimiser.step()
        counts = torch.cat([weight[None], scores.detach()])
        self.totals.index_add_(1, kinds.gather(1, at + 1).flatten(), counts.flatten(1))

    def report(self) -> str:
        """Chance of acceptance per kind of text, and the losses, since the last report."""
        accepted = (self.totals[2] / self.totals[0]).tolist()
        divergence, _, doubt = (self.totals[1:].sum(1) / self.totals[0].sum()).tolist()
        self.totals.zero_()
        parts = [f"{k} {accepted[i]:.3f}" for i, k in enumerate(KINDS) if i > 1]
        return " ".join(parts) + f" divergence {divergence:.3f} confidence {doubt:.3f}"
