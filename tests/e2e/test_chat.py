"""`rorqual chat`, from a pipe and at a terminal."""

import os
import re
import termios

import pytest

from terminals import Terminal

GREEDY = ("--temp", "0", "-t", "1")
COUNTS = r"prompt (\d+) tokens \((\d+) cached\).*?reply (\d+) tokens"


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


@pytest.fixture
def terminal(rorqual):
    # A negative penalty makes a reply go on for ever.
    with Terminal(rorqual.path, "chat", "--frequency-penalty", "-100", *GREEDY) as screen:
        yield screen


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(terminal):
    turns = []
    for _ in range(2):
        terminal.wait_for_prompt()
        terminal.type("What is 47 + 38?\n")
        terminal.expect(r"\?\r*\n(\033\[\?2004l)?[^\033]{8}")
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


CODE = "if a:\n\tb \\\n\n\t\té /exit"


@pytest.mark.parametrize(
    "keys",
    [
        f"\033[200~{CODE}\033[201~\r",
        f"\033[200~{CODE}\033[201~\r".replace("\n", "\r"),
        f"\033[200~{CODE}\033[201~\r".replace("\n", "\r\n"),
        f"{CODE}\r".replace("\n", "\r"),
    ],
    ids=["marked", "marked-cr", "marked-crlf", "unmarked"],
)
def test_a_paste_is_one_message_and_keeps_its_tabs(rorqual, tmp_path, keys):
    """Its prompt is found, to the last token, in the cache that `run` left for the same text."""
    options = ("-n", 1, "--cache-dir", tmp_path, *GREEDY)
    ((length, _, _),) = counts(rorqual.run("run", "-p", CODE, *options).stderr)
    with Terminal(rorqual.path, "chat", *options) as screen:
        if "\033[?2004h" not in screen.wait_for_prompt() and "\033" in keys:
            pytest.skip("built without libedit, so terminals are not asked to mark pastes")
        screen.type(keys)
        assert counts(screen.expect(COUNTS)) == [(length, length - 1, 1)]
