"""The time to the first token of a modest prompt: alone, beside a long prompt, and beside a long
prompt and a stream that decodes. Options that it does not know go to the server.
"""

import argparse
import contextlib
import random
import time
from collections.abc import Iterator

from server_process import PROGRAM, ServerProcess

PATH = "/v1/completions"


def prompt(length: int) -> list[int]:
    return [random.randrange(100, 1000) for _ in range(length)]


@contextlib.contextmanager
def running(server: ServerProcess, length: int) -> Iterator[None]:
    """A request of that length that goes on until the block ends."""
    before = server.metrics()
    body = {"prompt": prompt(length), "ignore_eos": True, "max_tokens": 10**6, "stream": True}
    with contextlib.closing(server.connect(PATH, body)):
        while server.metrics()["prompt_tokens_total"] == before["prompt_tokens_total"]:
            time.sleep(0.01)
        yield
    while server.metrics()["requests_running"] > before["requests_running"]:
        time.sleep(0.01)


def first_token_seconds(server: ServerProcess, length: int) -> float:
    body = {"prompt": prompt(length), "max_tokens": 1}
    start = time.monotonic()
    server.call(PATH, body)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rorqual", default=PROGRAM)
    parser.add_argument("--long", type=int, default=32000)
    parser.add_argument("--lengths", type=int, nargs="+", default=[400, 1100, 4000])
    args, extra = parser.parse_known_args()
    with ServerProcess(args.rorqual, [f"-c{2 * args.long}", *extra]) as server:
        first_token_seconds(server, min(args.lengths))
        print("tokens   alone  beside  and a stream")
        for length in args.lengths:
            seconds = [first_token_seconds(server, length)]
            with running(server, args.long):
                seconds.append(first_token_seconds(server, length))
            with running(server, 2), running(server, args.long):
                seconds.append(first_token_seconds(server, length))
            print(f"{length:6}" + "".join(f"{value:8.2f}" for value in seconds), flush=True)


if __name__ == "__main__":
    main()
