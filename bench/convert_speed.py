"""Times `convert` beside `cp` and `llama-quantize`, in alternating runs, with each one's memory.

Example, on random weights of Flash's width:

    build/rorqual synth flash:official --layers 2 -o two-layers
    python3 bench/convert_speed.py two-layers lossless
    build/rorqual synth flash:official --layers 1 --experts 16 -o few-experts
    python3 bench/convert_speed.py few-experts q2 --text TEXT --peer PATH/llama-quantize

`convert` ends only when its file is on the disk, so `cp` is timed both alone and with a `sync`.
Both quantisers start from one lossless GGUF and one importance matrix, and make the same types.
Memory is the peak resident size, mapped files included. Outputs go to a temporary folder beside the
source.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMPORTANCE_TOKENS = 512

Command = list[str | Path | int]


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    gigabytes: float


def run(command: Command) -> Run:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-2000:]}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def evict(folder: Path) -> None:
    """A real model is larger than memory, so each run has to read it from the disk."""
    os.sync()
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def convert(arguments: argparse.Namespace, source: Path, recipe: str, path: Path) -> Command:
    options: Command = ["--quant", recipe, "--no-drafter", "-t", arguments.threads]
    return [arguments.rorqual, "convert", source, *options, "-o", path]


def copiers(arguments: argparse.Namespace, out: Path) -> dict[str, Command]:
    copy = 'cp -rL --reflink=never "$0" "$1"'
    return {
        "lossless": convert(arguments, arguments.source, "lossless", out / "m.gguf"),
        "cp": ["sh", "-c", copy, arguments.source, out],
        "cp and sync": ["sh", "-c", copy + ' && sync -f "$1"', arguments.source, out],
    }


def peer_types(ours: Command) -> Command:
    """The options that make llama-quantize choose the types that `ours` would."""
    listing = subprocess.check_output([*map(str, ours), "--dry-run"], text=True)
    options: Command = []
    for name, kind in re.findall(r"^(\S+) +\S+ +-> (\S+)", listing, re.MULTILINE):
        if kind not in ("F32", "I32"):
            options += ["--tensor-type", f"^{re.escape(name)}$={kind}"]
    return options


def quantisers(arguments: argparse.Namespace, work: Path, out: Path) -> dict[str, Command]:
    source, importance, path = work / "lossless.gguf", work / "imatrix.gguf", out / "m.gguf"
    run(convert(arguments, arguments.source, "lossless", source))
    text: Command = ["-f", arguments.text, "--tokens", IMPORTANCE_TOKENS]
    run([arguments.rorqual, "imatrix", "-m", source, *text, "-o", importance])
    ours = [*convert(arguments, source, "q2", path), "--imatrix", importance]
    commands = {"q2": ours}
    if arguments.peer:
        options: Command = ["--allow-requantize", "--imatrix", importance, *peer_types(ours)]
        files: Command = [source, path, "Q8_0", arguments.threads]
        commands["llama-quantize"] = [arguments.peer, *options, *files]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a checkpoint folder")
    parser.add_argument("recipe", choices=["lossless", "q2"])
    parser.add_argument("--text", default=ROOT / "README.md", help="for the importance matrix")
    parser.add_argument("--peer", metavar="LLAMA_QUANTIZE")
    parser.add_argument("--rorqual", default=ROOT / "build/rorqual")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.source.parent) as folder:
        work, out = Path(folder), Path(folder, "out")
        lossless = arguments.recipe == "lossless"
        commands = copiers(arguments, out) if lossless else quantisers(arguments, work, out)
        runs: dict[str, list[Run]] = {name: [] for name in commands}
        sizes = {}
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                out.mkdir()
                evict(arguments.source if lossless else work)
                runs[name].append(run(command))
                sizes[name] = sum(path.stat().st_size for path in out.rglob("*"))
                shutil.rmtree(out)

    print("| Command | Seconds (least-most) | CPU seconds | Memory, GB | Output, GB |")
    print("|---|---:|---:|---:|---:|")
    for name, each in runs.items():
        seconds = [r.seconds for r in each]
        print(
            f"| {name} | {statistics.median(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
            f" | {statistics.median(r.cpu_seconds for r in each):.1f}"
            f" | {max(r.gigabytes for r in each):.2f} | {sizes[name] / 1e9:.2f} |"
        )


if __name__ == "__main__":
    main()
