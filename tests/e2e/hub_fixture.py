"""The local hub as the tests use it: with a cache of its own, and the faults of bad networks."""

import os
import threading

import pytest

import local_hub

TOKEN = "hf_a_test_token"
PAGE = b"<html>Please sign in to the network</html>"
PIECE = 5000


def asks_for_header(headers):
    """Downloads ask for all the rest, or for a gibibyte."""
    first, _, last = headers.get("Range", "bytes=0-")[6:].partition("-")
    return bool(last) and int(last) - int(first) < 1 << 29


class Handler(local_hub.Handler):
    def answer(self, hub, url):
        if hub.refusal:
            self.reply(hub.refusal[0], b"no", {"X-Error-Code": hub.refusal[1]})
        else:
            super().answer(hub, url)

    def send_file(self, hub, data):
        faults = hub.header_faults if asks_for_header(self.headers) else hub.faults
        if not faults or self.server is not hub.store:
            super().send_file(hub, data)
            return
        fault = faults.pop(0)
        start, end, status, headers = self.span(len(data))
        piece = data[start : start + PIECE]

        def part(first):
            where = f"bytes {first}-{first + PIECE - 1}/{len(data)}"
            return 206, data[first : first + PIECE], {"Content-Range": where}

        replies = {
            "rate limit": (429, b"no", {"RateLimit": '"resolvers";r=0;t=1'}),
            "retry after": (503, b"no", {"Retry-After": 1}),
            "short range": part(start),
            "early range": part(max(start - 100, 0)),
            "late range": part(start + 100),
            "ignore range": (200, data),
            "page": (200, PAGE),
            "empty page": (200, b""),
            "unsized page": (200, PAGE, {"Content-Length": None}),
            "long unsized page": (200, PAGE * 500, {"Content-Length": None}),
            "drop": (status, piece, headers),
            "stall": (status, piece, headers),
            "corrupt": (status, b"?" + data[start + 1 : end], headers),
        }
        self.reply(*replies.get(fault, (fault, b"no")))
        if fault == "stall":
            hub.over.wait()


class Hub(local_hub.Hub):
    def __init__(self, home, scratch):
        self.faults, self.header_faults, self.refusal, self.lfs_changes = [], [], None, {}
        self.over = threading.Event()
        super().__init__({}, handler=Handler)
        self.home, self.page_size = home, 2
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": self.api.url + "/",
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "TMPDIR": str(scratch),
            "no_proxy": "*",
        }

    def entry(self, path):
        entry = super().entry(path)
        return entry | ({"lfs": entry["lfs"] | self.lfs_changes} if "lfs" in entry else {})

    def close(self):
        self.over.set()
        super().close()

    @property
    def folder(self):
        return self.home / "hub" / f"models/{self.name}".replace("/", "--")

    @property
    def root(self):
        return self.folder / "snapshots" / local_hub.COMMIT

    def ranges(self):
        """Of the downloads of large files."""
        return [headers["Range"] for _, headers in self.store.seen if not asks_for_header(headers)]

    def snapshot(self):
        return {name: path.read_bytes() for name, path in local_hub.files_in(self.root).items()}


@pytest.fixture
def hub(rorqual, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    hub = Hub(tmp_path / "my cache", scratch)
    if "no libcurl" in rorqual.refusal("pull", "own/absent", env=hub.env):
        hub.close()
        pytest.skip("built without libcurl")
    hub.api.seen.clear()
    yield hub
    hub.close()
    assert not list(scratch.iterdir())
