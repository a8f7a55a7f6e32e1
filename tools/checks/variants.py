"""The reference, changed: by rounding that an engine may do, and by faults that it may not have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from checks.program import Floats, Integers
from deepseek4.model import Layer, Model
from deepseek4.pieces import Matrix, Notes
from deepseek4.positions import Context, rope_rates, rope_turns

Change = Callable[[Layer], AbstractContextManager[object]]

FLOAT32_STEP = 2.0**-23
POSITIONS_AT_ONCE = 256


def matrices(layer: Layer) -> list[tuple[str, Matrix]]:
    return [(name, m) for name, m in layer.named_modules() if isinstance(m, Matrix)]


def jitter(x: Tensor, size: float) -> Tensor:
    return x + size * x * torch.randn_like(x)


@contextmanager
def other_float32(layer: Layer) -> Iterator[None]:
    """Float32 in another order: a sum of n products is off by about sqrt(n) / 4 steps when it is
    taken one by one, and a rotary rate by half a step."""

    def sum_in_order(_: Matrix, inputs: tuple[Tensor], out: Tensor) -> Tensor:
        return jitter(out, inputs[0].shape[-1] ** 0.5 / 4 * FLOAT32_STEP)

    def other_rates(_: Layer, inputs: tuple[Tensor, Tensor, Context]) -> tuple[object, ...]:
        streams, ids, ctx = inputs
        rates = jitter(rope_rates(layer.cfg, layer.attn.ratio > 0, streams), FLOAT32_STEP / 2)
        return streams, ids, ctx._replace(turns=rope_turns(rates, ids.shape[1]))

    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_pre_hook(other_rates))
        for _, matrix in matrices(layer):
            hooks.enter_context(matrix.register_forward_hook(sum_in_order))
        yield


def as_int8(x: Tensor, run: int) -> Tensor:
    blocks = x.unflatten(-1, (-1, run))
    step = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (blocks / step).round_().mul_(step).flatten(-2)


@contextmanager
def reduced_precision(layer: Layer) -> Iterator[None]:
    """The coarsest that a back end may be: matrices take 8-bit integers with a scale for every 32
    (routed experts: 256), and give BF16."""

    def round_input(run: int, _: Matrix, inputs: tuple[Tensor]) -> Tensor:
        return as_int8(inputs[0], run)

    with ExitStack() as hooks:
        for name, matrix in matrices(layer):
            run = 256 if name.startswith("ffn.experts.") else 32
            hooks.enter_context(matrix.register_forward_pre_hook(partial(round_input, run)))
            hooks.enter_context(matrix.register_forward_hook(lambda _, x, y: y.bfloat16().float()))
        yield


@contextmanager
def swapped_experts(layer: Layer) -> Iterator[None]:
    experts = layer.ffn.experts
    experts[0], experts[1] = experts[1], experts[0]
    yield
    experts[0], experts[1] = experts[1], experts[0]


def dropped_head_group(layer: Layer) -> AbstractContextManager[object]:
    def drop_last(_: Matrix, inputs: tuple[Tensor]) -> Tensor:
        groups = inputs[0].clone()
        groups[:, :, -1] = 0
        return groups

    return layer.attn.wo_a.register_forward_pre_hook(drop_last)


def latest_rows(layer: Layer) -> AbstractContextManager[object]:
    def select(_: nn.Module, inputs: tuple[Tensor, ...], notes: Notes) -> Notes:
        visible = inputs[2]
        later_rows = visible.sum(-1, keepdim=True) - visible.cumsum(-1)
        return notes | {"selected": visible & (later_rows < layer.cfg.index_topk)}

    indexer = layer.attn.indexer
    return indexer.register_forward_hook(select) if indexer else nullcontext()


# Like a fault in a kernel, each is in every layer.
FAULTS: dict[str, Change] = {
    "two swapped experts": swapped_experts,
    "a dropped head group": dropped_head_group,
    "the latest rows selected": latest_rows,
}


@dataclass(frozen=True)
class Outcome:
    """What the head is given. A few of its rows make any logits that are asked for."""

    head: Matrix
    hidden: Tensor  # [T, C]
    picks: list[Integers]  # [T, experts used] for each layer

    def logits(self, ids: Integers) -> Floats:
        """For `ids` [positions, any number]."""
        wanted = torch.from_numpy(ids).to(self.hidden.device).split(POSITIONS_AT_ONCE)
        hidden = self.hidden[: len(ids), :, None].split(POSITIONS_AT_ONCE)
        parts = [self.head.rows(some) @ x for some, x in zip(wanted, hidden, strict=True)]
        return torch.cat(parts)[..., 0].double().cpu().numpy()


def run(model: Model, prompt: list[int], change: Change = nullcontext) -> Outcome:
    """One pass over the prompt, with that change to each layer."""
    torch.manual_seed(0)
    ids = torch.tensor([prompt], device=model.norm.weight.device)
    streams, picks = model.embedded(ids), []
    for layer in model.layers:
        with change(layer):
            streams, notes = layer(streams, ids, model.context(layer, ids, True))
        picks.append(notes["router_picks"][0].cpu().numpy())
        del notes  # gigabytes, at real widths
    return Outcome(model.head, model.head_input(streams, model)[0], picks)
