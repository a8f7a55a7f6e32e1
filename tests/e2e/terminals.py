"""The program at a terminal."""

import os
import pty
import re
import select
import signal
import time
from pathlib import Path

PATIENCE = 120  # seconds; only there to end a hang


class Terminal:
    """The program on a pseudo-terminal of its own."""

    def __init__(self, *command):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execve(command[0], list(map(str, command)), os.environ | {"TERM": "xterm"})
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        os.close(self.fd)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, pattern):
        """All that is shown up to the end of the first match."""
        while not (found := re.search(pattern.encode(), self.unread)):
            assert select.select([self.fd], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.fd, 4096)
        seen, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return seen.decode(errors="replace")

    def wait_for_prompt(self):
        """Until it is blocked reading: a key pressed sooner would race with the line editor."""
        seen = self.expect("> ")
        deadline = time.monotonic() + PATIENCE
        while Path(f"/proc/{self.pid}/stat").read_text().split()[2] != "S":
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return seen
