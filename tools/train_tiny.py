#!/usr/bin/env python3
"""Trains a demo model from the reference's modules and stores it as an official checkpoint.

train_tiny.py train DATA_DIR MODEL_DIR       # DATA_DIR comes from tiny_data.py; wants a GPU
train_tiny.py evaluate DATA_DIR MODEL_DIR    # skills and perplexity of the stored weights

For tiny-v41 and not tiny-v4, give --v41 here and to tiny_data.py, and --steps 6000 --rows 12.
"""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from deepseek4.config import Config
from deepseek4.model import Model
from deepseek41.loading import load
from tiny.chat_format import Chat, Turn
from tiny.chats import Generator
from tiny.corpus import read_corpus
from tiny.optimiser import initialise
from tiny.schedule import add_training_options, run_schedule
from tiny.storage import CONFIG, export
from tiny.trainer import Trainer
from tiny41 import chats as v41_chats
from tiny41 import storage as v41_storage
from tiny41 import trainer as v41_trainer


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = v41_storage.blank_model(args.data) if args.v41 else Model(Config.parse(CONFIG))
    initialise(model.to(args.device))
    trainer = v41_trainer.Trainer if args.v41 else Trainer
    run_schedule(trainer(model, args.rows, args.length), args)
    (v41_storage.export if args.v41 else export)(model, args.data, args.model)


def skill_chats(
    g: Generator, tokenizer: Tokenizer, letters: tuple[float, float]
) -> dict[str, Callable[[], Chat]]:
    """For each skill with one right answer, a maker of chats whose last turn tests it.

    `letters` is about how many a token has, at least and at most.
    """

    def far_key(low: int, high: int) -> Chat:
        while True:
            turns = g.haystack(
                g.rng.randrange(600), g.rng.randint(int(letters[0] * low), int(letters[1] * high))
            )
            after = str(turns[0].user).rpartition(turns[0].answer.split()[-1][:-1])[2]
            if low <= len(tokenizer.encode(after).ids) <= high:
                return g.chat(turns, False)

    def either(make: Callable[[], list[Turn]]) -> Callable[[], Chat]:
        return lambda: g.chat(make(), g.chance(0.5))

    return {
        "greet": either(g.greet),
        "decline": either(g.decline),
        "repeat": either(g.repeat),
        "no tool": either(g.no_tool),
        "add to 99": lambda: g.chat(g.add(2), False),
        "add to 999": lambda: g.chat(g.add(), False),
        "add to 999, thinking": lambda: g.chat(g.add(), True),
        "one call": either(lambda: g.tool_use(count=1)[:1]),
        "two calls": either(lambda: g.tool_use("get_weather", 2)[:1]),
        "one result": either(lambda: g.tool_use(count=1)),
        "two results": either(lambda: g.tool_use("get_weather", 2)),
        "pass key, 300-800": lambda: far_key(300, 800),
        "pass key, 800-1500": lambda: far_key(800, 1500),
    }


def evaluate(args: argparse.Namespace) -> None:
    model = load(args.model, args.device)
    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))

    def logits(rows: list[list[int]]) -> Tensor:
        width = max(map(len, rows))
        return model(torch.tensor([r + [0] * (width - len(r)) for r in rows], device=args.device))

    ids, total = tokenizer.encode((args.data / "heldout.txt").read_text()).ids, 0.0
    for at in range(0, len(ids), 1023):  # windows of 1024 that begin with BOS
        part = ids[at : at + 1023]
        guesses = logits([[0] + part])[0, :-1].cpu()
        total += float(F.cross_entropy(guesses, torch.tensor(part), reduction="sum"))
    print(f"held-out perplexity {math.exp(total / len(ids)):.3f} over {len(ids)} tokens")

    maker, letters = (v41_chats.Generator, (2, 2.5)) if args.v41 else (Generator, (3, 3))
    generator = maker(read_corpus(args.data), args.seed, fresh=True)
    for skill, make in skill_chats(generator, tokenizer, letters).items():
        passed = 0
        for _ in range(0, args.trials, 10):
            chats = [[tokenizer.encode(text).ids for text, _ in make().pieces()] for _ in range(10)]
            rows = [[token for piece in pieces for token in piece] for pieces in chats]
            # Greedy decoding gives the answer exactly if each of its tokens is the top choice.
            for pieces, row, best in zip(
                chats, rows, logits(rows).argmax(-1).tolist(), strict=True
            ):
                passed += best[len(row) - len(pieces[-1]) - 1 : len(row) - 1] == pieces[-1]
        print(f"{skill}: {passed}/{-(-args.trials // 10) * 10}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_training_options(parser, steps=9000, rows=16)
    parser.add_argument("--trials", type=int, default=200, help="prompts per skill to evaluate")
    parser.add_argument("--v41", action="store_true", help="tiny-v41, not tiny-v4")
    args = parser.parse_args()
    (train if args.command == "train" else evaluate)(args)


if __name__ == "__main__":
    main()
