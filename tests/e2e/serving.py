"""A running `rorqual serve`, and what its tests share."""

import http.client
import json
import queue
import re
import socket
import subprocess
import threading
import time

PATIENCE = 300  # seconds; only there to end a hang

CHAT = "/v1/chat/completions"
WEATHER = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(text):
    return {"role": "user", "content": text}


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def events(response):
    """The data of each server-sent event, as it comes."""
    for line in response:
        if line.startswith(b"data: ") and line != b"data: [DONE]\n":
            yield json.loads(line[len("data: ") :])


class Server:
    """On a free port of the loopback address. Leaving the `with` block checks the exit status."""

    def __init__(self, rorqual, *arguments, exit_status=0, **options):
        self.exit_status = exit_status
        command = [rorqual.path, "serve", "--port=0", "--device=cpu", "-t1", "-c8192", *arguments]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, **options
        )
        self.log = []
        self.unread = queue.Queue()
        self.reader = threading.Thread(target=self.read_log, daemon=True)
        self.reader.start()
        self.url, port = self.expect(r"listening on (https?://.*:(\d+))").groups()
        self.port = int(port)
        self.expect("ready: ")

    def read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line)
                self.unread.put(line)
        self.unread.put(None)

    def expect(self, pattern):
        """Reads the log up to a line that matches."""
        while (line := self.unread.get(timeout=PATIENCE)) is not None:
            if match := re.search(pattern, line):
                return match
        raise AssertionError("".join(self.log))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        status = self.process.wait(PATIENCE)
        self.reader.join()
        assert status == self.exit_status, "".join(self.log)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, path, body):
        """A socket on which the request has been sent."""
        data = json.dumps(body).encode()
        client = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data)
        return client

    def open(self, path, body=None, headers=None, method=None):
        """The response, unread. Closing it closes the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Connection": "close"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection.getresponse()

    def call(self, path, body=None, status=200, **options):
        with self.open(path, body, **options) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def stream(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return list(events(response))

    def chat(self, messages, **settings):
        """Greedy and without thinking, unless told otherwise."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        return self.call(CHAT, {"messages": messages, "temperature": 0, "think": False} | settings)

    def endless(self, **settings):
        """A stream that has begun, and goes on until it is closed."""
        body = {"prompt": "It was", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
        return self.open("/v1/completions", body | settings)

    def metrics(self):
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        pairs = (line.removeprefix("rorqual_").split() for line in lines if line[0] != "#")
        return {name: float(value) for name, value in pairs}
