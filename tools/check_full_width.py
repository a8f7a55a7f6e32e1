#!/usr/bin/env python3
"""Holds `rorqual score` to the reference on random models of real width (docs/verification.md).

check_full_width.py --folder /tmp/models --devices cuda
check_full_width.py --folder /tmp/models --models flash:q2
check_full_width.py --models models/tiny-v4
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from checks import errors, program, variants
from checks.errors import Statistics
from checks.program import Floats, Run
from deepseek4.config import INDEXED_RATIO
from deepseek4.loading import load

LAYERS = 4
EXPERTS = {"flash:official": 16, "pro:official": 8, "flash:q2": 256}
TOP = 16
DECODED = 512  # a dozen tokens for each of 256 experts

# A limit is the error of the reference when it rounds as an engine may, times a margin. Float32
# errs by rare flips of a cached code, whose number varies more between runs than BF16's noise.
ROUNDING = {True: variants.other_float32, False: variants.reduced_precision}  # by `exact`
MARGIN = {True: 3.0, False: 1.5}


def model_file(name: str, folder: Path, rorqual: Path) -> Path:
    """A preset is made in `folder`, unless it is there already. Any other name is a path."""
    if name not in EXPERTS:
        return Path(name)
    path = folder / (name.replace(":", "-") + ("" if name.endswith("official") else ".gguf"))
    if not path.exists():
        shape = ["--layers", LAYERS, "--experts", EXPERTS[name]]
        program.call(rorqual, "synth", name, *shape, "-o", path)
    return path


class Check:
    """One model. The engine's runs go to `workers`, while this thread runs the reference."""

    def __init__(self, name: str, path: Path, args: argparse.Namespace, workers: Executor) -> None:
        model = load(path, args.reference_device, packed=True)
        choosing = INDEXED_RATIO * (model.cfg.index_topk + 1) - 1
        decoding = INDEXED_RATIO * model.cfg.index_topk * 3 // 2
        ids = program.random_prompt(model.cfg.vocab_size, decoding + DECODED)
        self.name = name
        self.sections = {  # and whether every fault can show there
            "prefill, all rows": (slice(0, choosing), False),
            "prefill, selecting": (slice(choosing, decoding), True),
            "decode, selecting": (slice(decoding, len(ids) - 1), True),
        }
        runs = [Run(device, exact) for device in args.devices for exact in args.modes]
        self.runs = {
            run: workers.submit(program.score, args.rorqual, ["-m", path], run, ids, DECODED, TOP)
            for run in runs
        }

        self.truth = variants.run(model, ids)
        probes = np.random.default_rng(1).integers(model.cfg.vocab_size, size=(len(ids), 1 + TOP))
        want = self.truth.logits(probes)

        def distance(change: variants.Change) -> Floats:
            return errors.position_errors(variants.run(model, ids, change).logits(probes), want)

        self.rounding = {exact: distance(ROUNDING[exact]) for exact in args.modes}
        self.faults = {fault: distance(change) for fault, change in variants.FAULTS.items()}

    def statistics(self, by_position: Floats, positions: slice) -> Statistics:
        picks = (layer[positions] for layer in self.truth.picks)
        some = by_position[positions]
        return errors.pooled(some) | errors.worst_expert(some, picks)

    def report_section(self, title: str, engine: dict[Run, Floats]) -> list[bool]:
        positions, shows_faults = self.sections[title]
        limits = {
            exact: errors.times(self.statistics(found, positions), MARGIN[exact])
            for exact, found in self.rounding.items()
        }
        span = f"{positions.start}-{positions.stop - 1}"
        errors.print_heading(f"{self.name}: {title}, {span}", next(iter(limits.values())))
        verdicts = []
        for exact, limit in limits.items():
            errors.print_row(str(Run("limit,", exact)), limit)
            for run in (run for run in engine if run.exact == exact):
                found = self.statistics(engine[run], positions)
                verdicts.append(errors.judge(str(run), found, limit))
        for fault in self.faults if shows_faults else ():
            found = self.statistics(self.faults[fault], positions)
            verdicts.append(not any(errors.within(found, limit) for limit in limits.values()))
            errors.print_row(f"planted: {fault}", found, "caught" if verdicts[-1] else "MISSED")
        return verdicts

    def report(self) -> list[bool]:
        """Waits for the engine, prints the tables and returns each row's verdict."""
        engine = {}
        for run, pending in self.runs.items():
            scores = pending.result()
            engine[run] = errors.position_errors(scores.logprobs, self.truth.logits(scores.ids))
        return [passed for title in self.sections for passed in self.report_section(title, engine)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    program.add_program_option(parser)
    parser.add_argument("--folder", type=Path, help="keeps the models, 20 GB (default: temporary)")
    parser.add_argument("--models", nargs="+", default=list(EXPERTS), help="presets or paths")
    parser.add_argument("--devices", nargs="+", default=["cpu"], choices=["cpu", "cuda"])
    parser.add_argument("--only", choices=["exact", "default"], help="leave out the other mode")
    parser.add_argument("--reference-device", help="default: cuda if it is among --devices")
    parser.add_argument("--jobs", type=int, help="engine runs at once (default: 6 on cuda, or 1)")
    args = parser.parse_args()
    args.modes = [args.only == "exact"] if args.only else [True, False]
    args.reference_device = args.reference_device or ("cuda" if "cuda" in args.devices else "cpu")
    args.jobs = args.jobs or (1 if "cpu" in args.devices else 6)
    return args


def main() -> None:
    args, began = parse_arguments(), time.monotonic()
    torch.set_float32_matmul_precision("highest")  # no TF32
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as workers:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = {n: workers.submit(model_file, n, folder, args.rorqual) for n in args.models}
        checks = []
        for name, path in paths.items():
            checks.append(Check(name, path.result(), args, workers))
            torch.cuda.empty_cache()  # the engine shares the card
            print(f"{name}: reference done at {time.monotonic() - began:.0f} s", flush=True)
        verdicts = [passed for check in checks for passed in check.report()]
    print(f"\nAfter {time.monotonic() - began:.0f} s:")
    sys.exit(errors.conclude(verdicts))


if __name__ == "__main__":
    main()
