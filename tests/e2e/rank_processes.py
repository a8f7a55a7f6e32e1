"""What the tests of several ranks share: their processes and sockets, as /proc shows them."""

import ipaddress
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

from serving import events

LISTENING = "0A"
# What the manual promises. The product's own limits set these times, and not its speed.
NOTICED_WITHIN = 10  # seconds


def require_gloo(rorqual):
    if not (rorqual.path.parent / "rorqual-gloo.so").exists():
        pytest.skip("this build has no Gloo")


def local_hosts(ranks):
    return "--hosts", ",".join(["localhost"] * (ranks - 1))


def children(pid):
    """Oldest first, by the kernel's list for each thread."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def sockets(pid):
    """The address, port and state of each TCP socket that the process has."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    found = []
    for table in filter(Path.exists, (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            words, port = row[1].split(":")
            number = b"".join(
                socket.ntohl(int(words[at : at + 8], 16)).to_bytes(4, "big")
                for at in range(0, len(words), 8)
            )
            if f"socket:[{row[9]}]" in held:
                found.append((str(ipaddress.ip_address(number)), int(port, 16), row[3]))
    return found


def error_after(mishap, server):
    """The error that ends a stream, once `mishap` has struck in the middle of it."""
    with server.endless() as response:
        stream = events(response)
        next(stream)
        mishap()
        start = time.monotonic()
        *_, last = stream
        assert time.monotonic() - start < NOTICED_WITHIN
    return last["error"]["message"]
