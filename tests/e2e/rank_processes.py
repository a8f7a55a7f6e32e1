"""What the tests of several ranks share: their processes and sockets, as /proc shows them."""

import ipaddress
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

from serving import events

LISTENING = "0A"
STARTED = 19  # the field of status_of() that has the time
# What the manual promises. The product's own limits set these times, and not its speed.
NOTICED_WITHIN = 10  # seconds


def require_gloo(rorqual):
    if not (rorqual.path.parent / "rorqual-gloo.so").exists():
        pytest.skip("this build has no Gloo")


def local_hosts(ranks):
    return "--hosts", ",".join(["localhost"] * (ranks - 1))


def status_of(pid):
    """The fields of /proc/PID/stat from the state on, or none if the process has gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def children(pid):
    """Oldest first."""
    every = ((status_of(path.name), int(path.name)) for path in Path("/proc").glob("[0-9]*"))
    own = [(int(status[STARTED]), child) for status, child in every if status[1:2] == [str(pid)]]
    return [child for _, child in sorted(own)]


def is_running(pid):
    return status_of(pid)[:1] not in ([], ["Z"])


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
