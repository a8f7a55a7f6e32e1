"""Times `rorqual tokenize` on ordinary text, and on single pieces of 1 and 10 MB.

A figure is the best of three runs in CPU time, less that of an empty text; it includes reading the
file and printing the ids.
"""

import argparse
import random
import resource
import string
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MEGABYTE = 10**6


def cpu_seconds(command: list[str], text: bytes) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with tempfile.NamedTemporaryFile() as file:
        file.write(text)
        file.flush()
        times = []
        for _ in range(3):
            before = used()
            subprocess.run([*command, "-f", file.name], check=True, stdout=subprocess.DEVNULL)
            times.append(used() - before)
    return min(times)


def samples(size: int) -> dict[str, bytes]:
    rng = random.Random(0)
    files = sorted([*ROOT.glob("src/**/*.c"), *ROOT.glob("docs/*.md")])
    own = b"".join(path.read_bytes() for path in files)
    han = [chr(code) for code in range(0x4E00, 0x9FA6)]
    return {
        "this project's code and docs": (own * (size // len(own) + 1))[:size],
        "random letters, no spaces": "".join(rng.choices(string.ascii_lowercase, k=size)).encode(),
        "random Chinese, no spaces": "".join(rng.choices(han, k=size // 3)).encode(),
        "one letter": b"a" * size,
        "only spaces": b" " * size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a tokenizer.json or a model")
    parser.add_argument("--rorqual", default=str(ROOT / "build/rorqual"))
    arguments = parser.parse_args()
    command = [arguments.rorqual, "tokenize", "-m", arguments.tokenizer]
    loading = cpu_seconds(command, b"")
    print(f"loading: {loading:.2f} s")
    for megabytes in (1, 10):
        for name, text in samples(megabytes * MEGABYTE).items():
            whole = text.decode(errors="ignore").encode()
            seconds = max(cpu_seconds(command, whole) - loading, 1e-3)
            print(f"{megabytes:3} MB  {name:30} {megabytes / seconds:6.1f} MB/s")


if __name__ == "__main__":
    main()
