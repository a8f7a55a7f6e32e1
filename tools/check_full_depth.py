#!/usr/bin/env python3
"""Holds CUDA to the CPU on every layer of a random model (docs/verification.md).

check_full_depth.py                           # flash:q2 takes 87 GB, on the host and the GPU
check_full_depth.py --layers 8 --experts 32
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from checks import errors, program
from checks.program import Floats, Run, Scores

VOCABULARY = 129280
PREFILLED, DECODED = 72, 24
SECTIONS = {"prefill": slice(0, PREFILLED), "decode": slice(PREFILLED, None)}
COMPARED, LISTED = 16, 1024

# A limit is the distance between the CPU's two modes, times a margin. Two back ends that both
# reduce precision are about equally far from float32; another float32 must be nearer.
MARGIN = {True: 1.0, False: 2.0}  # by `exact`


def distance(got: Scores, truth: Scores) -> Floats:
    """Over the next token and the truth's likeliest. One that `got` does not list is taken at the
    end of its list."""
    wanted = truth.ids[:, : 1 + COMPARED]
    matches = wanted[:, :, None] == got.ids[:, None, :]
    columns = np.where(matches.any(2), matches.argmax(2), -1)
    logprobs = np.take_along_axis(got.logprobs, columns, 1)
    return errors.position_errors(logprobs, truth.logprobs[:, : 1 + COMPARED])


def report(results: dict[Run, Scores]) -> list[bool]:
    truth = results.pop(Run("cpu", True))
    yardstick = distance(results.pop(Run("cpu", False)), truth)
    unrelated = distance(Scores(np.roll(truth.ids, 1, 0), np.roll(truth.logprobs, 1, 0)), truth)
    verdicts = []
    for title, positions in SECTIONS.items():
        unit, control = errors.pooled(yardstick[positions]), errors.pooled(unrelated[positions])
        errors.print_heading(f"{title}, against cpu exact", unit)
        errors.print_row("cpu default", unit)
        for run, scores in results.items():
            limit = errors.times(unit, MARGIN[run.exact])
            errors.print_row(str(Run("limit,", run.exact)), limit)
            found = errors.pooled(distance(scores, truth)[positions])
            verdicts.append(errors.judge(str(run), found, limit))
        verdicts.append(not errors.within(control, errors.times(unit, max(MARGIN.values()))))
        errors.print_row("planted: off by a row", control, "caught" if verdicts[-1] else "MISSED")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    program.add_program_option(parser)
    parser.add_argument("--synthetic", default="flash:q2", metavar="PRESET:QUANT")
    parser.add_argument("-m", "--model", help="a file from `rorqual synth`, in its place")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    args, began = parser.parse_args(), time.monotonic()
    model = ["-m", args.model] if args.model else ["--synthetic", args.synthetic]
    model += ["--layers", args.layers] if args.layers else []
    model += ["--experts", args.experts] if args.experts else []
    ids = program.random_prompt(VOCABULARY, PREFILLED + DECODED)

    def both_modes(device: str) -> dict[Run, Scores]:
        decoded = 0 if device == "cpu" else DECODED
        runs = [Run(device, exact) for exact in (True, False)]
        return {r: program.score(args.rorqual, model, r, ids, decoded, LISTED) for r in runs}

    with ThreadPoolExecutor() as workers:
        cpu, cuda = workers.map(both_modes, ["cpu", "cuda"])
    verdicts = report(cpu | cuda)
    print(f"\nAfter {time.monotonic() - began:.0f} s:")
    sys.exit(errors.conclude(verdicts))


if __name__ == "__main__":
    main()
