"""Starts `rorqual serve` on a free port of the loopback address, and talks to it."""

import http.client
import json
import re
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROGRAM = str(Path(__file__).resolve().parents[1] / "build/rorqual")
Json = dict[str, Any]


class ServerProcess:
    def __init__(self, program: str, options: list[str]) -> None:
        command = [program, "serve", "--port=0", *options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr
        self.log: list[str] = []
        for line in self.process.stderr:
            self.log.append(line)
            if address := re.search(r"listening on .*:(\d+)", line):
                self.port = int(address[1])
            if "ready: " in line:
                self.reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
                self.reader.start()
                return
        raise SystemExit("".join(self.log))

    def __enter__(self) -> "ServerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        killed = self.process.poll() == -9
        self.process.terminate()
        status = self.process.wait()
        self.reader.join()
        if status and not killed:
            raise SystemExit("".join(self.log[-100:]))

    def connect(self, path: str, body: Json | None = None) -> http.client.HTTPConnection:
        """Sends a request, and does not wait for its response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = json.dumps(body) if body else None
        connection.request("POST" if body else "GET", path, data, {"Connection": "close"})
        return connection

    def open(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        """Closing the response closes the connection."""
        response = self.connect(path, body).getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {response.status}: {response.read()!r}")
        return response

    def call(self, path: str, body: Json) -> Json:
        with self.open(path, body) as response:
            return dict(json.load(response))

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        with self.open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    yield event

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            pairs = [
                line.split() for line in response.read().decode().splitlines() if line[0] != "#"
            ]
        return {name.removeprefix("rorqual_"): float(value) for name, value in pairs}
