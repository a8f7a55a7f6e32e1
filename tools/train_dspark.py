#!/usr/bin/env python3
"""Distils a DSpark drafter from the frozen tiny-v4 and stores what differs from it.

train_dspark.py train DATA_DIR TINY_V4_DIR OUT_DIR  # DATA_DIR is tiny_data.py's
train_dspark.py evaluate DATA_DIR MODEL_DIR         # accepted lengths, once assembled
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from torch import Tensor

from deepseek4.config import Config
from deepseek4.loading import load
from deepseek4.model import Model
from deepseek4.network import likeliest
from tiny.chat_format import BOS, Turn
from tiny.chats import Generator
from tiny.corpus import read_corpus
from tiny.distiller import SLOTS, Distiller, Drafter
from tiny.optimiser import initialise
from tiny.schedule import add_training_options, run_schedule
from tiny.storage import CONFIG, INDEX, stored_tensors, write_json

STAGES = 3
DSPARK_CONFIG = CONFIG | {
    "compress_ratios": CONFIG["compress_ratios"][:-1] + [0] * STAGES,
    "dspark_block_size": SLOTS,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 256,
}
SHARD = "model-dspark.safetensors"


def export_drafter(drafter: Drafter, base: Path, out: Path) -> None:
    """Its shard, and a configuration and an index that join it to the shards in `base`."""
    out.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, Tensor] = {}
    for name, w in drafter.state_dict().items():
        tensors |= stored_tensors(name, w, drafter.cfg.fp8_tile)
    (out / SHARD).write_bytes(save(tensors, {"format": "pt"}))
    files, size = {}, 0
    for shard in [*sorted(base.glob("*.safetensors")), out / SHARD]:
        for name, w in load_file(shard).items():
            if name.startswith("mtp.") == (shard.name == SHARD):
                files[name], size = shard.name, size + w.nbytes
    write_json(out / "config.json", DSPARK_CONFIG)
    write_json(out / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = Model(Config.parse(DSPARK_CONFIG | {"num_nextn_predict_layers": STAGES}))
    frozen = {
        name: w for name, w in load(args.model).state_dict().items() if not name.startswith("mtp.")
    }
    drafter = Drafter(model.to(args.device).requires_grad_(False)).requires_grad_(True)
    initialise(drafter)
    model.load_state_dict(frozen | drafter.state_dict())
    run_schedule(Distiller(model, args.rows, args.length, args.anchors), args)
    export_drafter(drafter, args.model, args.out)
    if not all(torch.equal(w, model.state_dict()[name].cpu()) for name, w in frozen.items()):
        raise RuntimeError("the main model changed during training")


def speculate(
    model: Model, prompt: list[int], limit: int, temperature: float
) -> Iterator[tuple[int, Tensor]]:
    """Speculative decoding. Yields each round's count of accepted tokens and its confidences."""

    def chances(logits: Tensor) -> Tensor:
        if temperature:
            return (logits / temperature).softmax(-1)
        return F.one_hot(likeliest(logits), logits.shape[-1]).to(logits.dtype)

    def draw(p: Tensor) -> Tensor:
        return torch.distributions.Categorical(p).sample()

    def run(ids: Tensor, last: int) -> tuple[list[Tensor], Tensor]:
        taps: list[Tensor] = []
        streams = model.streams(ids[None], taps=taps)
        return taps, chances(model.logits(streams[:, -last:], model)[0])

    ids = torch.tensor(prompt, device=model.norm.weight.device)
    taps, main = run(ids, 1)
    ids = torch.cat([ids, draw(main)])
    while len(ids) < len(prompt) + limit and model.cfg.eos_token_id not in ids[len(prompt) :]:
        block = model.draft_block(
            taps,
            ids.new_tensor([[len(ids) - 2]]),
            ids[None, -1:],
            pick=lambda logits: draw(chances(logits)),
        )
        proposed, draft = block.ids[0, 0, 1:], F.pad(chances(block.logits[0, 0]), (0, 0, 0, 1))
        taps, main = run(torch.cat([ids, proposed]), len(draft))
        count = 0
        for token in proposed.tolist():
            if float(torch.rand(())) * draft[count, token] >= main[count, token]:
                break
            count += 1
            if token == model.cfg.eos_token_id:
                break
        ids = torch.cat([ids, proposed[:count], draw((main - draft)[count, None].relu() + 1e-30)])
        yield count, block.confidence[0, 0].sigmoid().cpu()


def evaluate(args: argparse.Namespace) -> None:
    model = load(args.model, args.device)
    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    g = Generator(read_corpus(args.data), args.seed, fresh=True)

    def chat(turns: list[Turn]) -> str:
        return "".join(text for text, _ in g.chat(turns, g.chance(0.5)).pieces()[:-1])

    def tools() -> str:
        return chat(g.tool_use()[: g.rng.randint(1, 2)])

    cases: list[tuple[str, Callable[[], str], int, int]] = [
        ("chats", lambda: chat(g.small_talk(1)), args.trials, 256),
        ("tool chats", tools, args.trials // 5, 256),
        ("prose", lambda: BOS + g.prose(300), args.trials // 3, 64),
    ]
    for name, make, trials, limit in cases:
        prompts = [tokenizer.encode(make()).ids for _ in range(trials)]
        for temperature in (0, 1):
            torch.manual_seed(args.seed)
            rounds = [r for prompt in prompts for r in speculate(model, prompt, limit, temperature)]
            counts = torch.tensor([count for count, _ in rounds])
            first = torch.stack([confidence[0] for _, confidence in rounds])
            sure = first > 0.5
            print(
                f"{name}, temperature {temperature}: {counts.float().mean():.2f} accepted over "
                f"{len(rounds)} rounds of {trials} prompts; first slot: mean confidence "
                f"{first.mean():.2f}, accepted {(counts > 0).float().mean():.2f} "
                f"({(counts[sure] > 0).float().mean():.2f} above confidence 0.5, "
                f"{(counts[~sure] > 0).float().mean():.2f} below)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_training_options(parser, steps=12000, rows=8)
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("--anchors", type=int, default=320, help="drafts in a row")
    parser.add_argument("--trials", type=int, default=150, help="chats to evaluate")
    args = parser.parse_args()
    if (args.command == "train") != (args.out is not None):
        parser.error("train needs OUT_DIR, and evaluate takes none")
    (train if args.command == "train" else evaluate)(args)


if __name__ == "__main__":
    main()
