"""Runs `rorqual` for the checks."""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Scores:
    """Row t is predicted after ids[t]: the true next token, then the likeliest ones in order."""

    ids: Integers  # [T - 1, 1 + top]
    logprobs: Floats


@dataclass(frozen=True)
class Run:
    device: str
    exact: bool

    def __str__(self) -> str:
        return f"{self.device} {'exact' if self.exact else 'default'}"


def add_program_option(parser: argparse.ArgumentParser) -> None:
    built = Path(__file__).resolve().parents[2] / "build/rorqual"
    parser.add_argument("--rorqual", type=Path, default=built, help="the program to check")


def call(program: Path, *arguments: object) -> str:
    """Standard output of a run that must succeed."""
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"rorqual {arguments[0]} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def random_prompt(vocabulary: int, length: int) -> list[int]:
    return np.random.default_rng(0).integers(vocabulary, size=length).tolist()


def score(
    program: Path, model: Sequence[object], run: Run, ids: list[int], decoded: int, top: int
) -> Scores:
    """Prefills `ids`, but for the last `decoded`, which go one at a time."""
    options = ["--device", run.device, "-c", len(ids), "--top", top, "--decode", decoded, "--json"]
    options += ["--exact"] * run.exact + ["--ids", ",".join(map(str, ids))]
    result = json.loads(call(program, "score", *model, *options))
    rows = len(ids) - 1
    logprobs = np.column_stack([result["next_logprob"][:rows], result["top_logprobs"][:rows]])
    return Scores(np.column_stack([ids[1:], result["top_ids"][:rows]]), logprobs.astype(float))
