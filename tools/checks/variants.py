"""The reference, changed: by rounding that an engine may do, and by faults that it may not have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from checks.program import Floats, Integers
from deepseek4.network import Network
from deepseek4.pieces import Matrix, Notes
from deepseek4.positions import rope_rates, rope_turns

Layer: TypeAlias = nn.Module  # of either architecture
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

    def other_rates(_: Layer, inputs: tuple[Any, ...]) -> tuple[object, ...]:
        *others, ctx = inputs
        rates = rope_rates(layer.cfg, layer.attn.ratio > 0, ctx.turns)
        turns = rope_turns(jitter(rates, FLOAT32_STEP / 2), len(ctx.turns))
        return *others, ctx._replace(turns=turns)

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


def latest(visible: Tensor, count: int) -> Tensor:
    return visible & (visible.flip(-1).cumsum(-1, dtype=torch.int32).flip(-1) <= count)


def latest_rows(layer: Layer) -> AbstractContextManager[object]:
    def select(_: nn.Module, inputs: tuple[Tensor, ...], notes: Notes) -> Notes:
        return notes | {"selected": latest(inputs[2], layer.cfg.index_topk)}

    indexer = layer.attn.indexer
    return indexer.register_forward_hook(select) if indexer else nullcontext()


def other_candidates(
    choose: Callable[[Tensor, int], Tensor], layer: Layer
) -> AbstractContextManager[object]:
    def pick(_: nn.Module, inputs: tuple[Tensor, ...], notes: Notes) -> Notes:
        count = layer.cfg.candidate_topk_blocks * layer.cfg.candidate_block_size
        return notes | {"candidates": choose(inputs[2], count)}

    indexer = layer.attn.indexer
    picks = indexer and indexer.picks_candidates
    return indexer.register_forward_hook(pick) if picks else nullcontext()


no_pruning = partial(other_candidates, lambda visible, _: visible)


def stale_engram_head(layer: Layer) -> AbstractContextManager[object]:
    def lag(_: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        streams, rows = inputs
        return streams, torch.cat([rows[..., :-1], rows[..., -1:].roll(1, 1)], -1)

    return layer.engram.register_forward_pre_hook(lag) if layer.engram else nullcontext()


# Like a fault in a kernel, each is in every layer.
SELECTION_FAULTS: dict[str, Change] = {"the latest rows selected": latest_rows}
FAULTS: dict[str, Change] = {
    "two swapped experts": swapped_experts,
    "a dropped head group": dropped_head_group,
} | SELECTION_FAULTS
V41_FAULTS: dict[str, Change] = {"one Engram row of the token before": stale_engram_head}
PRUNING_FAULTS: dict[str, Change] = {
    "the latest blocks as candidates": partial(other_candidates, latest)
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


def run(model: Network, prompt: list[int], change: Change = nullcontext) -> Outcome:
    """One pass over the prompt, with that change to each layer."""
    torch.manual_seed(0)
    ids = torch.tensor([prompt], device=model.norm.weight.device)
    picks: list[Integers] = []

    def note_picks(_: nn.Module, inputs: object, out: tuple[Tensor, Tensor]) -> None:
        picks.append(out[0][0].cpu().numpy())

    with ExitStack() as changes:
        for layer in model.layers:
            changes.enter_context(change(layer))
            changes.enter_context(layer.ffn.gate.register_forward_hook(note_picks))
        return Outcome(model.head, model.hidden(ids)[0], picks)
