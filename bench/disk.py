"""Runs a model with a third of the host's experts on disk, and compares it with the disk's speed.

    build/rorqual synth flash:q2 --layers 5 -o five-layers.gguf
    python3 bench/disk.py five-layers.gguf --device cpu --batch 512

Options that it does not know go to each `rorqual` command. It finds the `--host-memory` that leaves
that share on disk, and drops the file from the system's cache before each run. The disk's speed is
that of four `dd` with direct reads, before and after. The peak resident size is that of a `run`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from convert_speed import ROOT, Command, run

MIB = 1 << 20
READERS, BLOCK_MIB, MOST_BLOCKS = 4, 8, 128


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_gigabytes_a_second(path: Path) -> float:
    stride = path.stat().st_size // (READERS * BLOCK_MIB * MIB)
    blocks = min(stride, MOST_BLOCKS)
    read = ["dd", f"if={path}", "of=/dev/null", "iflag=direct", "status=none", f"bs={BLOCK_MIB}M"]
    start = time.monotonic()
    readers = [
        subprocess.Popen([*read, f"count={blocks}", f"skip={i * stride}"]) for i in range(READERS)
    ]
    if sum(reader.wait() != 0 for reader in readers):
        sys.exit(f"{path} cannot be read directly; put it on a disk")
    return READERS * blocks * BLOCK_MIB * MIB / 1e9 / (time.monotonic() - start)


def output(command: Command) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def find_cap(info: Command, share: float, file_bytes: int) -> int:
    """In MiB: one that leaves that share of the host's experts on disk, to within 1% of them."""
    cap = file_bytes // MIB
    for _ in range(20):
        done = output([*info, "--json", "--host-memory", f"{cap}M"])
        if done.returncode:
            sys.exit(done.stderr)
        plan = json.loads(done.stdout)["plan"]
        experts = plan["disk_expert_bytes"] + plan["copied_expert_bytes"]
        excess = plan["disk_expert_bytes"] - share * (experts or file_bytes / 2)
        if abs(excess) < experts / 100:
            return cap
        cap += int(excess) // MIB
    sys.exit("no --host-memory leaves that share on disk; is there enough RAM?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rorqual", default=ROOT / "build/rorqual")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the experts, on disk")
    parser.add_argument("--prefill", default="512")
    parser.add_argument("--decode", default="64")
    arguments, more = parser.parse_known_args()
    model, program = arguments.model, arguments.rorqual
    options: Command = ["-m", model, "-c", "32k", "--draft", "none", "--placement", "fixed", *more]
    cap = find_cap([program, "info", *options], arguments.share, model.stat().st_size)
    options += ["--host-memory", f"{cap}M"]
    described = output([program, "info", *options])
    if described.returncode:
        sys.exit(described.stderr)
    print(described.stdout[described.stdout.find("Experts\n") :])

    evict(model)
    before = disk_gigabytes_a_second(model)
    sizes = ["--prefill", arguments.prefill, "--decode", arguments.decode]
    timed = output([program, "bench", *options, *sizes, "--json"])
    if timed.returncode:
        sys.exit(timed.stderr)
    after = disk_gigabytes_a_second(model)
    print(f"dd: {before:.2f} GB/s before, and {after:.2f} after")
    for part in ("prefill", "decode"):
        result = json.loads(timed.stdout)[0]
        rate = result.get(f"{part}_disk_gbs", 0)
        share = 2 * rate / (before + after)
        print(f"{part}: {result[f'{part}_tps']:.1f} t/s, {rate:.2f} GB/s, {share:.0%} of dd's")

    evict(model)
    prompt = " ".join(map(str, range(100, 220)))
    reply = run([program, "run", *options, "--raw", "-p", prompt, "-n", 32, "--ignore-eos"])
    print(f"peak resident size: {reply.gigabytes * 1e9 / MIB:.0f} MiB, under a cap of {cap} MiB")


if __name__ == "__main__":
    main()
