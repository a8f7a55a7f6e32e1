#!/usr/bin/env python3
"""Compares values of --draft on the same requests: speed, and tokens accepted a round.

drafts.py --drafts none,auto,model --text prose.txt -m models/tiny-v4-dspark
drafts.py --drafts none,auto --streams 32 -m flash-q2.gguf

Other options go to `rorqual serve`. There is a server for each value, and they take turns, so that
a change in the machine's load falls on all alike.
"""

import argparse
import contextlib
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server_process import PROGRAM, Json, ServerProcess

BOS = "<｜begin▁of▁sentence｜>"
PROMPT_CHARACTERS = 300
RANDOM_PROMPT_TOKENS = 4


def requests(args: argparse.Namespace, turn: int) -> list[Json]:
    rng = random.Random(turn)
    text = args.text.read_text() if args.text else ""

    def prompt() -> str | list[int]:
        if not text:
            return rng.sample(range(1000), RANDOM_PROMPT_TOKENS)
        start = rng.randrange(max(len(text) - PROMPT_CHARACTERS, 1))
        return BOS + text[start : start + PROMPT_CHARACTERS]

    settings = {"max_tokens": args.decode, "temperature": args.temp, "ignore_eos": True}
    return [
        settings | {"prompt": prompt(), "seed": rng.getrandbits(31)} for _ in range(args.streams)
    ]


def decode_rate(server: ServerProcess, bodies: list[Json]) -> float:
    with ThreadPoolExecutor(len(bodies)) as clients:
        answers = clients.map(lambda body: server.call("/v1/completions", body), bodies)
        return sum(float(answer["timings"]["predicted_per_second"]) for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rorqual", default=PROGRAM)
    parser.add_argument("--drafts", default="none,auto", help="the first is the baseline")
    parser.add_argument("--text", type=Path, help="to cut prompts from (default: random tokens)")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--decode", type=int, default=64, help="tokens in each reply")
    parser.add_argument("--temp", type=float, default=0)
    args, shared = parser.parse_known_args()

    with contextlib.ExitStack() as stack:
        options = [f"--parallel={args.streams}", "-c4k", *shared]
        servers = {
            draft: stack.enter_context(ServerProcess(args.rorqual, [f"--draft={draft}", *options]))
            for draft in args.drafts.split(",")
        }
        turns = [
            [decode_rate(server, requests(args, turn)) for server in servers.values()]
            for turn in range(args.turns)
        ]
        print("draft      median t/s  of baseline  accepted a round  rounds  drafter passes")
        for i, (draft, server) in enumerate(servers.items()):
            totals = server.metrics()
            rounds = totals["draft_rounds_total"]
            print(
                f"{draft:10} {statistics.median(rates[i] for rates in turns):10.1f} "
                f"{statistics.median(rates[i] / rates[0] for rates in turns):12.3f} "
                f"{totals['accepted_tokens_total'] / max(rounds, 1):17.2f} {rounds:7.0f} "
                f"{totals['drafter_passes_total']:15.0f}"
            )


if __name__ == "__main__":
    main()
