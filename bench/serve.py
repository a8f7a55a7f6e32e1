"""Times the server over HTTP, by the client's clock, beside `rorqual bench` on the same model.

    rorqual synth flash:q2 --tokenizer tokenizer.json -o flash-q2.gguf
    bench/serve.py -m flash-q2.gguf

Options that it does not know, such as -m, --device and -t, go to both commands.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server_process import PROGRAM, Json, ServerProcess

CHAT = "/v1/chat/completions"
SAMPLING = {"temperature": 1, "top_p": 0.95, "ignore_eos": True, "think": False}
TURN_TOKENS = 512
TURN_FRAME = 6  # of them, the last answer and the markers
BESIDE = 4  # streams that decode while the long prompt is read
PROMPTS = 3  # that --prompt reads
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "kind": {"enum": ["whale", "dolphin", "porpoise"]},
        "notes": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "kind", "notes"],
}
ENDLESS_LIST = {"type": "array", "items": RECORD, "minItems": 10**6}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": ENDLESS_LIST}}}


def message(server: ServerProcess, tokens: int, seed: int) -> Json:
    """A user's message of about so many tokens, which shares no start with other seeds'."""
    words = "the of and to in was that her it not be with had for but as you his at have"
    text = " ".join([str(seed), *random.Random(seed).choices(words.split(), k=tokens)])
    ids = server.call("/tokenize", {"prompt": text})["tokens"][:tokens]
    return {"role": "user", "content": server.call("/detokenize", {"tokens": ids})["prompt"]}


def first_token(server: ServerProcess, messages: list[Json]) -> str:
    start = time.monotonic()
    reply = server.call(CHAT, {"messages": messages, "max_tokens": 1} | SAMPLING)
    seconds = time.monotonic() - start
    timings = reply["timings"]
    return (
        f"{1e3 * seconds:.0f} ms, {timings['prompt_ms']:.0f} of them to compute "
        f"{timings['prompt_n']} tokens after {timings['cache_n']} cached"
    )


def first_turns(server: ServerProcess, streams: int, tokens: int) -> list[Json]:
    return [{"messages": [message(server, tokens, seed)]} for seed in range(streams)]


def decode_rate(server: ServerProcess, bodies: list[Json], tokens: int) -> float:
    """All streams' tokens a second, from sending the requests to the last one's end."""

    def generate(body: Json) -> None:
        settings = {"max_tokens": tokens, "stream_options": {"include_usage": True}}
        *chunks, last = server.stream(CHAT, body | SAMPLING | settings)
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert last["usage"]["completion_tokens"] == tokens, last
        assert "response_format" not in body or text.startswith("["), text

    with ThreadPoolExecutor(len(bodies)) as clients:
        start = time.monotonic()
        list(clients.map(generate, bodies))
        return len(bodies) * tokens / (time.monotonic() - start)


def watched_rate(server: ServerProcess, bodies: list[Json], tokens: int) -> float:
    """The same while a client asks for /status each second, which is all that an open page does."""
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            with server.open("/status") as response:
                response.read()
            done.wait(1)

    with ThreadPoolExecutor(1) as page:
        watching = page.submit(watch)
        try:
            return decode_rate(server, bodies, tokens)
        finally:
            done.set()
            watching.result()


def compare_with_page(server: ServerProcess, bodies: list[Json], tokens: int, pairs: int) -> None:
    """Rounds with and without the page take turns at going first, so that a drift cancels."""
    decode_rate(server, bodies, tokens)  # reads the prompts, and warms up
    alone: list[float] = []
    watched: list[float] = []
    rounds = [(alone, decode_rate), (watched, watched_rate)]
    for _ in range(pairs):
        for rates, measure in rounds:
            rates.append(measure(server, bodies, tokens))
        rounds.reverse()
    shares = [a / b for a, b in zip(watched, alone, strict=True)]
    print(
        f"{len(bodies):2} streams: {statistics.median(alone):7.1f} t/s, and "
        f"{statistics.median(shares):.1%} of that with the page open "
        f"(median of {pairs}; {min(shares):.1%} to {max(shares):.1%})"
    )


def read_beside_streams(server: ServerProcess, messages: list[Json], streams: int) -> None:
    done = threading.Event()
    begun = threading.Barrier(streams + 1)

    def longest_pause(seed: int) -> float:
        times = []
        try:
            for _ in server.stream(CHAT, {"messages": [message(server, 16, -seed)]} | SAMPLING):
                times.append(time.monotonic())
                if len(times) == 2:  # the first event comes before any token
                    begun.wait()
                if done.is_set():
                    return max(b - a for a, b in itertools.pairwise(times[1:]))
            raise RuntimeError("a stream ended before the long prompt was read; raise -c")
        finally:
            begun.abort()

    with ThreadPoolExecutor(streams) as clients:
        pauses = clients.map(longest_pause, range(1, streams + 1))
        try:
            begun.wait()
            print(f"a long prompt beside {streams} streams: {first_token(server, messages)}")
        finally:
            done.set()
            print(f"their longest pause: {1e3 * max(pauses):.0f} ms")


def evict(folder: str) -> None:
    """Drops the folder's files from the system's page cache, so that they come from the disk."""
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rorqual", default=PROGRAM)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--depth", type=int, default=2048, help="tokens in each stream's prompt")
    parser.add_argument("--decode", type=int, default=512, help="tokens in each reply")
    parser.add_argument("--long", type=int, default=100_000, help="tokens in the long conversation")
    parser.add_argument(
        "--page", type=int, metavar="N", help="time only N rounds with and without the page open"
    )
    parser.add_argument("--prompt", type=int, metavar="N", help="time only prompts of N tokens")
    parser.add_argument("--cache-dir", help="where to make a temporary folder for the disk cache")
    args, shared = parser.parse_known_args()
    if args.streams < 2:
        parser.error("--streams must be 2 or more")

    serving = [f"--parallel={args.streams}", "--draft=none", *shared]
    if args.page:
        with ServerProcess(
            args.rorqual, [f"-c{2 * (args.depth + args.decode)}", *serving]
        ) as server:
            for streams in (1, args.streams):
                bodies = first_turns(server, streams, args.depth)
                compare_with_page(server, bodies, args.decode, args.page)
        return

    if args.prompt:
        with ServerProcess(args.rorqual, serving) as server:
            for seed in range(PROMPTS):
                print(f"a prompt: {first_token(server, [message(server, args.prompt, seed)])}")
        return

    cases = [f"--depth={args.depth}", f"--streams=1,{args.streams}", f"--decode={args.decode}"]
    bench = json.loads(
        subprocess.check_output([args.rorqual, "bench", "--json", "--prefill=0", *cases, *shared])
    )
    with tempfile.TemporaryDirectory(dir=args.cache_dir) as folder:
        context = 2 * max(args.long + TURN_TOKENS, args.depth + args.decode)
        options = [f"-c{context}", f"--cache-dir={folder}", *serving]
        with ServerProcess(args.rorqual, options) as server:
            for case, (name, extra) in itertools.product(bench, [("free", {}), ("schema", SCHEMA)]):
                streams = case["streams"]
                bodies = [body | extra for body in first_turns(server, streams, args.depth)]
                decode_rate(server, bodies, args.decode)  # reads the prompts, and warms up
                rate = decode_rate(server, bodies, args.decode)
                share = f"{rate / case['decode_tps']:.0%} of bench's {case['decode_tps']:.1f}"
                print(f"{streams:2} streams, {name:6}: {rate:7.1f} t/s, {share}")

            conversation = [message(server, args.long, args.streams)]
            read_beside_streams(server, conversation, min(BESIDE, args.streams - 1))
            for turn in range(1, 4):
                conversation += [
                    {"role": "assistant", "content": "Yes."},
                    message(server, TURN_TOKENS - TURN_FRAME, turn),
                ]
                print(f"a turn that adds {TURN_TOKENS} tokens: {first_token(server, conversation)}")
        for source in ("the page cache", "the disk"):
            with ServerProcess(args.rorqual, options) as server:
                first_token(server, [message(server, 16, 0)])
                if source == "the disk":
                    evict(folder)
                print(f"after a restart, from {source}: {first_token(server, conversation)}")


if __name__ == "__main__":
    main()
