#!/usr/bin/env python3
"""Holds `rorqual score` to the reference on random models of real width (docs/verification.md).

check_full_width.py --folder /tmp/models --devices cuda
check_full_width.py --folder /tmp/models --models flash:q2 v41:official
check_full_width.py --models models/tiny-v4
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from checks import errors, muting, program, variants
from checks.errors import Statistics
from checks.program import Floats, Integers, Run
from deepseek4.config import INDEXED_RATIO, Config
from deepseek41 import config as v41
from deepseek41.loading import load

# The options of `synth`. V4.1's prompt is long, and a small vocabulary keeps its logits cheap.
V41_SHAPE = "--vocab 4096 --engram-size 64M"
MUTED = ":candidates"  # the official types, with only the indexer that reads candidates heard
PRESETS = {
    "flash:official": "--layers 4 --experts 16",
    "pro:official": "--layers 4 --experts 8",
    "flash:q2": "--layers 4 --experts 256",
    "v41:official": f"{V41_SHAPE} --layers 5 --experts 16",
    "v41:q2": f"{V41_SHAPE} --layers 5 --experts 64",
    "v41:candidates": f"{V41_SHAPE} --layers 3 --experts 8",
    "tiny-v41:candidates": "--layers 3",
}
TOP = 16
FLASH_TOP_K = 512  # among more rows than these, a wrong choice takes a longer prompt to show
DECODED = 512  # a dozen tokens for each of 256 experts

# A limit is the error of the reference when it rounds as an engine may, times a margin. Float32
# errs by rare flips of a cached code, whose number varies more between runs than BF16's noise.
ROUNDING = {True: variants.other_float32, False: variants.reduced_precision}  # by `exact`
MARGIN = {True: 3.0, False: 1.5}
# Wrong candidates change too few rows to stand out from rounding. But they let in rows that should
# be pruned, and so move the logits a good part of the way to those of a run that prunes nothing.
DRIFT_MARGIN = 0.1  # added to the drift that rounding gives


def model_file(name: str, folder: Path, rorqual: Path) -> Path:
    """A preset is made in `folder`, unless it is there already. Any other name is a path."""
    if name not in PRESETS:
        return Path(name)
    made = name.replace(MUTED, ":official")
    path = folder / (name.replace(":", "-") + ("" if made.endswith("official") else ".gguf"))
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        program.call(rorqual, "synth", made, *PRESETS[name].split(), "-o", unfinished)
        if name.endswith(MUTED):
            muting.mute_all_but_last_attention(unfinished)
        unfinished.rename(path)
    return path


class Section(NamedTuple):
    positions: slice
    faults: dict[str, variants.Change]  # those that must show there
    drifts: bool = False  # whether drift is judged


def sections(cfg: Config, muted: bool) -> dict[str, Section]:
    """Decoding starts well past the length at which the last choice begins. Nearer to it too few
    rows are left out for a wrong choice to stand out from rounding."""
    if not isinstance(cfg, v41.Config):
        choosing = INDEXED_RATIO * (cfg.index_topk + 1) - 1
        decoding = INDEXED_RATIO * cfg.index_topk * (3 if cfg.index_topk > FLASH_TOP_K else 2)
        return {
            "prefill, all rows": Section(slice(0, choosing), {}),
            "prefill, selecting": Section(slice(choosing, decoding), variants.FAULTS),
            "decode, selecting": Section(slice(decoding, decoding + DECODED - 1), variants.FAULTS),
        }
    pruning = cfg.candidate_topk_blocks * cfg.candidate_block_size
    decoding = pruning * 3 // 2
    selecting, pruned = slice(cfg.index_topk, pruning), slice(pruning, decoding)
    decoded = slice(decoding, decoding + DECODED - 1)
    if muted:
        faults = variants.SELECTION_FAULTS | variants.PRUNING_FAULTS
        return {
            "prefill, selecting": Section(selecting, variants.SELECTION_FAULTS),
            "prefill, pruning": Section(pruned, faults, drifts=True),
            "decode, pruning": Section(decoded, faults, drifts=True),
        }
    faults = variants.FAULTS | variants.V41_FAULTS
    return {
        "prefill, all rows": Section(slice(0, cfg.index_topk), {}),
        "prefill, selecting": Section(selecting, faults),
        "prefill, pruning": Section(pruned, faults),
        "decode, pruning": Section(decoded, faults),
    }


class Found(NamedTuple):
    """Of one run, at each position."""

    errors: Floats
    drifts: Floats


class Check:
    """One model. The engine's runs go to `workers`, while this thread runs the reference."""

    def __init__(self, name: str, path: Path, args: argparse.Namespace, workers: Executor) -> None:
        model = load(path, args.reference_device, packed=True)
        muted = name.endswith(MUTED)
        self.name, self.sections = name, sections(model.cfg, muted)
        *_, last = self.sections.values()
        ids = program.random_prompt(model.cfg.vocab_size, last.positions.stop + 1)
        runs = [Run(device, exact) for device in args.devices for exact in args.modes]
        self.runs = {
            run: workers.submit(program.score, args.rorqual, ["-m", path], run, ids, DECODED, TOP)
            for run in runs
        }

        self.truth = variants.run(model, ids)
        self.unpruned = variants.run(model, ids, variants.no_pruning) if last.drifts else self.truth
        probes = np.random.default_rng(1).integers(model.cfg.vocab_size, size=(len(ids), 1 + TOP))

        def distance(change: variants.Change) -> Found:
            return self.compare(variants.run(model, ids, change).logits(probes), probes)

        # Muted, float32 flips too few codes to measure them by, so both modes have the same limits.
        self.limited_as = {exact: exact and not muted for exact in args.modes}
        self.rounding = {mode: distance(ROUNDING[mode]) for mode in set(self.limited_as.values())}
        self.faults = {fault: distance(change) for fault, change in last.faults.items()}

    def compare(self, got: Floats, ids: Integers) -> Found:
        want = self.truth.logits(ids)
        drifts = errors.position_drifts(got, want, self.unpruned.logits(ids))
        return Found(errors.position_errors(got, want), drifts)

    def statistics(self, found: Found, section: Section) -> Statistics:
        picks = (layer[section.positions] for layer in self.truth.picks)
        some = found.errors[section.positions]
        drift = {"drift": float(np.median(found.drifts[section.positions]))}
        return (
            errors.pooled(some)
            | errors.worst_expert(some, picks)
            | (drift if section.drifts else {})
        )

    def limit(self, exact: bool, section: Section) -> Statistics:
        rounding = self.statistics(self.rounding[exact], section)
        limit = errors.times(rounding, MARGIN[exact])
        return limit | {"drift": rounding["drift"] + DRIFT_MARGIN} if section.drifts else limit

    def report_section(self, title: str, engine: dict[Run, Found]) -> list[bool]:
        section = self.sections[title]
        limits = {exact: self.limit(mode, section) for exact, mode in self.limited_as.items()}
        if len(limits) == 2:  # float32 may never err more than reduced precision may
            limits[True] = {
                name: min(most, limits[False][name]) for name, most in limits[True].items()
            }
        span = f"{section.positions.start}-{section.positions.stop - 1}"
        errors.print_heading(f"{self.name}: {title}, {span}", next(iter(limits.values())))
        verdicts = []
        for exact, limit in limits.items():
            errors.print_row(str(Run("limit,", exact)), limit)
            for run in (run for run in engine if run.exact == exact):
                found = self.statistics(engine[run], section)
                verdicts.append(errors.judge(str(run), found, limit))
        for fault in section.faults:
            found = self.statistics(self.faults[fault], section)
            verdicts.append(not any(errors.within(found, limit) for limit in limits.values()))
            errors.print_row(f"planted: {fault}", found, "caught" if verdicts[-1] else "MISSED")
        return verdicts

    def report(self) -> list[bool]:
        """Waits for the engine, prints the tables and returns each row's verdict."""
        engine = {}
        for run, pending in self.runs.items():
            scores = pending.result()
            engine[run] = self.compare(scores.logprobs, scores.ids)
        return [passed for title in self.sections for passed in self.report_section(title, engine)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    program.add_program_option(parser)
    parser.add_argument("--folder", type=Path, help="keeps the models, 30 GB (default: temporary)")
    parser.add_argument("--models", nargs="+", default=list(PRESETS)[:-1], help="presets or paths")
    parser.add_argument("--devices", nargs="+", default=["cpu"], choices=["cpu", "cuda", "vulkan"])
    parser.add_argument("--only", choices=["exact", "default"], help="leave out the other mode")
    parser.add_argument("--reference-device", help="default: cuda if it is among --devices")
    parser.add_argument("--jobs", type=int, help="engine runs at once (default: 6 on a GPU, or 1)")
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
