"""Times coding agents' traffic through the server, by the client's clock.

    bench/agents.py --agents 1 8 -m flash-q2.gguf

Each agent has a 12k opening that all share, and 4k to 28k tokens of its own. A turn appends a
tool's result and generates a reply. Ids are random, so drafts gain nothing and routing is even.
Options that it does not know, such as -m and --gpu-memory, go to `rorqual serve`.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from server_process import PROGRAM, ServerProcess

OPENING, OWN_STEP = 12_000, 4_000
RESULTS = (12, 30, 70, 150, 400, 1500)  # tokens in a tool's result
REPLIES = (40, 80, 160, 320)


class Turn(NamedTuple):
    to_first_token: float
    seconds: float
    tokens: int


def ids(seed: str, count: int, vocabulary: int) -> list[int]:
    return random.Random(seed).choices(range(300, vocabulary), k=count)


def complete(server: ServerProcess, prompt: list[int], tokens: int) -> Turn:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "top_p": 0.95}
    began = time.monotonic()
    times = [time.monotonic() - began for _ in server.stream("/v1/completions", body)]
    return Turn(times[0], times[-1], tokens)


def measure(server: ServerProcess, agents: int, args: argparse.Namespace) -> str:
    def tokens(seed: str, count: int) -> list[int]:
        return ids(seed, max(1, count // args.shrink), args.vocabulary)

    histories = [
        tokens("opening", OPENING) + tokens(f"{agents}/{agent}", OWN_STEP * (1 + (agent + 4) % 7))
        for agent in range(agents)
    ]
    for history in histories:
        complete(server, history, 1)

    def work(agent: int) -> list[Turn]:
        turns = []
        for turn in range(args.turns):
            result = RESULTS[(turn + agent) % len(RESULTS)]
            histories[agent] += tokens(f"{agents}/{agent}/{turn}", result)
            reply = REPLIES[(turn + agent // 2) % len(REPLIES)]
            turns.append(complete(server, histories[agent], max(1, reply // args.shrink)))
        return turns

    began = time.monotonic()
    with ThreadPoolExecutor(agents) as clients:
        turns = [turn for done in clients.map(work, range(agents)) for turn in done]
    rate = sum(turn.tokens for turn in turns) / (time.monotonic() - began)
    return (
        f"{agents:2} agents: {rate:.1f} output t/s; a turn takes "
        f"{statistics.fmean(turn.seconds for turn in turns):.2f} s, and a median "
        f"{1e3 * statistics.median(turn.to_first_token for turn in turns):.0f} ms to start"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rorqual", default=PROGRAM)
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--turns", type=int, default=12, help="for each agent")
    parser.add_argument("--vocabulary", type=int, default=100_000, help="ids are below this")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length")
    args, serving = parser.parse_known_args()
    with ServerProcess(args.rorqual, serving) as server:
        for agents in args.agents:
            print(measure(server, agents, args), flush=True)


if __name__ == "__main__":
    main()
