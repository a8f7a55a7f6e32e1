"""The training loop, and the options that both training commands take."""

import argparse
import time
from pathlib import Path

import torch

from tiny.trainer import Trainer

WARM_UP_STEPS = 200
DECAY_SHARE = 0.7  # of the run, over which the rate falls
ROUNDING_FROM = 0.7  # of the run; from there on, weights are rounded as they will be stored
REPORTS = 20


def add_training_options(parser: argparse.ArgumentParser, steps: int, rows: int) -> None:
    parser.add_argument("command", choices=["train", "evaluate"])
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seconds", type=float, help="shorten the schedule to fit in this time")
    parser.add_argument("--rows", type=int, default=rows, help="rows in a batch")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--workers", type=int, default=8, help="processes that generate data")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--seed", type=int, default=0)


def run_schedule(trainer: Trainer, args: argparse.Namespace) -> None:
    began, supply, step = time.time(), trainer.supply(args), trainer.step
    trainer.batch.copy_(next(supply))
    if args.device == "cuda":
        if not args.no_compile:
            trainer.compile()
        step = trainer.captured()
    print(f"ready after {time.time() - began:.0f} s", flush=True)

    started, done, progress, reports = time.time(), 0, 0.0, 0
    while progress < 1:
        trainer.batch.copy_(next(supply))
        rate = min((done + 1) / WARM_UP_STEPS, 1, 0.01 + (1 - progress) / DECAY_SHARE)
        trainer.optimiser.rate.fill_(rate)
        trainer.optimiser.rounding.fill_(progress > ROUNDING_FROM)
        trainer.advance(progress)
        step()
        done += 1
        progress = done / args.steps
        if args.seconds:
            allowed = max(began + args.seconds - started, 30)
            progress = max(progress, (time.time() - started) / allowed)
        if progress * REPORTS >= reports + 1:
            reports += 1
            print(f"step {done} {time.time() - started:.0f}s {trainer.report()}", flush=True)
