"""`rorqual chat`, from a pipe and at a terminal."""

import os
import pty
import re
import select
import signal
import termios
import time
from pathlib import Path

import pytest

GREEDY = ("--temp", "0", "-t", "1")
COUNTS = r"prompt (\d+) tokens \((\d+) cached\).*?reply (\d+) tokens"
PATIENCE = 120  # seconds; only there to end a hang


def counts(text):
    return [tuple(map(int, found)) for found in re.findall(COUNTS, text)]


@pytest.mark.parametrize("mode", ["--no-think", "--think"])
def test_a_turn_computes_only_what_is_new(rorqual, mode):
    done = rorqual.run("chat", mode, *GREEDY, input="What is 1 + 2?\nWhat is 12 + 13?\n")
    assert done.stdout == "1 + 2 = 3.\n12 + 13 = 25.\n"
    (prompt, _, reply), (_, cached, _) = counts(done.stderr)
    assert cached == (prompt - 1 if mode == "--think" else prompt + reply - 1)


def test_commands_and_a_file_from_windows(rorqual):
    script = (
        "\ufeffWhat is 1 + 2?\r\n\r\n/clear \r\n/think\r\nWhat is 1 + 2?\r\n/exit\r\nHello!\r\n"
    )
    done = rorqual.run("chat", *GREEDY, input=script)
    assert done.stdout == "1 + 2 = 3.\n" * 2 and done.stderr.count("So it is 3.") == 1
    first, second = counts(done.stderr)
    assert first[0] == second[0]


def test_a_message_of_two_lines(rorqual):
    done = rorqual.run("chat", "-n", 1, input="one\\\ntwo")
    whole = rorqual.run("run", "-n", 1, "-p", "one\ntwo")
    assert counts(done.stderr) == counts(whole.stderr)


def test_a_message_that_cannot_be_answered_is_taken_back(rorqual):
    script = b"word " * 50 + b"\n\xff\nWhat is 1 + 2?\n"
    done = rorqual.run("chat", "-c", 40, *GREEDY, input=script, text=False)
    assert done.returncode == 0 and done.stdout == b"1 + 2 = 3.\n"
    assert b"/clear" in done.stderr and b"UTF-8" in done.stderr


class Terminal:
    """The program on a pseudo-terminal of its own."""

    def __init__(self, command):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execve(command[0], command, os.environ | {"TERM": "xterm"})
        self.unread = b""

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


@pytest.fixture
def terminal(rorqual):
    # A negative penalty makes a reply go on for ever.
    screen = Terminal([str(rorqual.path), "chat", "--frequency-penalty", "-100", *GREEDY])
    yield screen
    if screen.pid:
        os.kill(screen.pid, signal.SIGKILL)
        os.waitpid(screen.pid, 0)
    os.close(screen.fd)


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(terminal):
    turns = []
    for _ in range(2):
        terminal.wait_for_prompt()
        terminal.type("What is 47 + 38?\n")
        terminal.expect(r"\?\r*\n.{8}")
        terminal.type("\x03")
        turns += counts(terminal.expect(COUNTS))
    assert turns[1][0] > turns[0][0] + 8 and turns[1][1] >= turns[0][0]


def test_ctrl_c_drops_a_line_however_soon_it_follows_a_key(terminal):
    terminal.wait_for_prompt()
    for _ in range(50):
        terminal.type("half a thought\x03")
        assert not counts(terminal.expect("half a thought") + terminal.wait_for_prompt())
    terminal.type("\x04")
    _, status = os.waitpid(terminal.pid, 0)
    terminal.pid = None
    assert status == 0
    assert termios.tcgetattr(terminal.fd)[3] & termios.ECHO
