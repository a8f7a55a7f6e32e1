"""A long mixed load on the demo model, with a small cache and clients that leave.

It fails on any error, on a question whose greedy answer changes, and on a page unaccounted for. It
prints the server's memory as it goes. For ThreadSanitizer, give it a program built with
-DRORQUAL_SANITIZE=thread. Options that it does not know go to the server.
"""

import argparse
import itertools
import json
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server_process import PROGRAM, Json, ServerProcess

CHAT = "/v1/chat/completions"
FILLER = (
    "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again. "
)
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 5}, "maxItems": 3}
TOOL = {"name": "get_weather", "input_schema": {"properties": {"city": {"type": "string"}}}}


def ask(text: str, **settings: object) -> Json:
    return {
        "messages": [{"role": "user", "content": text}],
        "think": False,
        "max_tokens": 60,
    } | settings


class Load:
    def __init__(self) -> None:
        self.answers: dict[str, str] = {}
        self.served = itertools.count()

    def recall(self, server: ServerProcess, rng: random.Random) -> None:
        """The answer lies far back, so it needs the cached state to be right."""
        key = 48213 + 1111 * rng.randrange(6)
        distance = FILLER * rng.randrange(5, 14)
        text = f"{FILLER * 4}The pass key is {key}. {distance}What is the pass key?"
        answer = server.call(CHAT, ask(text, temperature=0))["choices"][0]["message"]["content"]
        assert self.answers.setdefault(text, answer) == answer, (answer, self.answers[text])

    def request(self, server: ServerProcess, rng: random.Random) -> None:
        kind = rng.randrange(6)
        if kind < 2:
            self.recall(server, rng)
        elif kind == 2:
            reply = server.call(
                CHAT,
                ask(
                    "Hello!",
                    response_format={"type": "json_schema", "schema": SCHEMA},
                    max_tokens=300,
                ),
            )
            assert len(json.loads(reply["choices"][0]["message"]["content"])) <= 3
        elif kind == 3:
            body = ask("What is the weather in Oslo?", tools=[TOOL], think=True)
            assert list(server.stream("/v1/messages", body))[-1]["type"] == "message_stop"
        elif kind == 4:
            server.call(
                "/v1/completions", {"prompt": [FILLER, "It was"], "echo": True, "logprobs": 2}
            )
        else:  # leaves in the queue, in the prompt or in the reply
            body = {"input": f"{rng.random()} {FILLER * rng.randrange(8)}", "ignore_eos": True}
            list(itertools.islice(server.stream("/v1/responses", body), rng.choice([1, 2, 10, 40])))
        next(self.served)

    def client(self, server: ServerProcess, seed: float, stop: threading.Event) -> None:
        rng = random.Random(seed)
        while not stop.is_set():
            self.request(server, rng)


def resident_mib(server: ServerProcess) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) >> 10


def pages(server: ServerProcess) -> float:
    metrics = server.metrics()
    return sum(metrics[f"pages_{kind}"] for kind in ("used", "cached", "free"))


def run(load: Load, server: ServerProcess, clients: int, seconds: float, kill: bool) -> None:
    stop = threading.Event()
    pool = pages(server)
    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(load.client, server, n + seconds, stop) for n in range(clients)]
        try:
            for _ in range(10):
                time.sleep(seconds / 10)
                assert pages(server) == pool
                print(resident_mib(server), end=" ", flush=True)
            print("MiB resident")
            for failed in filter(lambda client: client.done(), running):
                failed.result()
        finally:
            stop.set()
        if kill:
            server.process.kill()
            server.process.wait()
            return
    for client in running:
        client.result()
    while (metrics := server.metrics())["requests_running"] + metrics["requests_waiting"]:
        time.sleep(0.1)
    assert metrics["pages_used"] == 0 and pages(server) == pool
    print({name: value for name, value in metrics.items() if "total" in name})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rorqual", default=PROGRAM)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument(
        "--kills",
        type=int,
        default=0,
        help="times to kill the server under load and start it again",
    )
    args, extra = parser.parse_known_args()
    load = Load()
    with tempfile.TemporaryDirectory() as folder:
        small = [
            "-c1024",
            "--cache-tokens=3072",
            "--parallel=8",
            "--cache-ram=16M",
            "--cache-disk=64M",
        ]
        for start in range(args.kills + 1):
            with ServerProcess(args.rorqual, [*small, f"--cache-dir={folder}", *extra]) as server:
                seconds = args.seconds / (args.kills + 1) + random.Random(start).random()
                run(load, server, args.clients, seconds, kill=start < args.kills)
    print(f"{next(load.served)} requests, no errors")


if __name__ == "__main__":
    main()
