"""Times Rorqual's CPU back end and other engines' `llama-bench` on one file, in alternating runs.

Example, on four layers of random weights:

    build/rorqual synth flash:q2 --layers 4 -o q2.gguf
    python3 bench/cpu_peers.py q2.gguf llama.cpp=PATH/llama-bench ik_llama.cpp=PATH/llama-bench

Each figure is the median over the rounds, with the slowest and the fastest. A peer runs with its
own defaults. `others` is the share of the machine that other processes used during an engine's
runs. Engines whose threads wait on each other suffer most from that, so the script waits for a
quiet machine, and repeats a run that was disturbed. `--others 1` takes the machine as it is.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Run:
    prefill: float
    decode: float
    others: float


def others_seconds() -> float:
    """The machine's busy time so far, less that of this script's children."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = (user + nice + system) / os.sysconf("SC_CLK_TCK")
    return busy - children.ru_utime - children.ru_stime


def run(command: list[str]) -> Run:
    start, before = time.monotonic(), others_seconds()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    others = (others_seconds() - before) / (time.monotonic() - start) / (os.cpu_count() or 1)
    rows = json.loads(done.stdout[done.stdout.index("[") :])
    if "prefill_tps" in rows[0]:
        return Run(rows[0]["prefill_tps"], rows[0]["decode_tps"], others)
    prefill, decode = (row["avg_ts"] for row in rows)
    return Run(prefill, decode, others)


def others_share(seconds: float) -> float:
    before = others_seconds()
    time.sleep(seconds)
    return min((others_seconds() - before) / seconds / (os.cpu_count() or 1), 1)


def quiet_run(name: str, command: list[str], most_others: float) -> Run:
    while True:
        if others_share(1) > most_others:
            continue
        result = run(command)
        print(f"{name}: {result}", file=sys.stderr)
        if result.others <= most_others:
            return result


def commands(arguments: argparse.Namespace) -> dict[str, list[str]]:
    common = ["-m", arguments.model, "-t", str(arguments.threads)]
    prefill, decode = str(arguments.prefill), str(arguments.decode)
    own = ["--device", "cpu", "--prefill", prefill, "--decode", decode, "--json"]
    theirs = ["-p", prefill, "-n", decode, "-r", "1", "-o", "json"]
    engines = {"rorqual": [arguments.rorqual, "bench", *common, *own]}
    for peer in arguments.peers:
        name, _, program = peer.rpartition("=")
        engines[name or program] = [program, *common, *theirs]
    return engines


def summary(values: list[float], own: list[float]) -> str:
    median = statistics.median(values)
    ratio = statistics.median(own) / median
    return f"{median:.1f} ({min(values):.1f}-{max(values):.1f}) | {ratio:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("peers", nargs="+", metavar="[NAME=]LLAMA_BENCH")
    parser.add_argument("--rorqual", default=str(ROOT / "build/rorqual"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--others", type=float, default=0.1, help="the most that a run tolerates")
    arguments = parser.parse_args()

    engines = commands(arguments)
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    for _ in range(arguments.rounds):
        for name, command in engines.items():
            runs[name].append(quiet_run(name, command, arguments.others))

    print("| Engine | Prefill t/s | Rorqual's ratio | Decode t/s | Rorqual's ratio | others |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, theirs in runs.items():
        prefill = summary([r.prefill for r in theirs], [r.prefill for r in runs["rorqual"]])
        decode = summary([r.decode for r in theirs], [r.decode for r in runs["rorqual"]])
        print(
            f"| {name} | {prefill} | {decode} | {statistics.mean(r.others for r in theirs):.0%} |"
        )


if __name__ == "__main__":
    main()
