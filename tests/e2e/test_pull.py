"""`pull`, against local servers that behave as the Hub does, and as bad networks do."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

COMMIT = "c0ffee" * 6 + "1234"
TOKEN = "hf_a_test_token"
PAGE = 2
LARGE = 1000  # larger files are kept in LFS, and served by the store
WEIGHTS = bytes(range(256)) * 400


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        self.server.seen.append((url.path, self.headers))
        name = unquote(url.path).partition(f"/resolve/{COMMIT}/")[2]
        if self.server is hub.store:
            self.send_file(hub, hub.files[name])
        elif hub.refusal:
            self.reply(hub.refusal[0], b"no", {"X-Error-Code": hub.refusal[1]})
        elif url.path == "/api/models/own/repo/revision/main":
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif url.path == f"/api/models/own/repo/tree/{COMMIT}":
            self.send_page(hub, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif len(hub.files[name]) > LARGE:
            self.reply(302, b"Found", {"Location": hub.store.url + url.path})
        elif not url.path.startswith("/cache/"):
            self.reply(307, b"", {"Location": "/cache" + url.path})
        else:
            self.reply(200, hub.files[name])

    def send_page(self, hub, first):
        entries = [{"type": "directory", "path": "encoding", "oid": COMMIT}]
        for path, data in hub.files.items():
            git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            entry = {"type": "file", "path": path, "size": len(data), "oid": git_hash}
            large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)} | hub.lfs_changes
            entries.append(entry | ({"lfs": large} if len(data) > LARGE else {}))
        here = hub.api.url + urlsplit(self.path).path
        link = f'<{here}>; rel="first", <{here}?cursor={first + PAGE}>; rel="next"'
        more = {"Link": link} if first + PAGE < len(entries) else {}
        self.reply(200, json.dumps(entries[first : first + PAGE]).encode(), more)

    def send_file(self, hub, data):
        fault = hub.faults.pop(0) if hub.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if isinstance(fault, int):
            self.reply(fault, b"no")
        elif fault == "rate limit":
            self.reply(429, b"no", {"RateLimit": '"resolvers";r=0;t=1'})
        elif fault == "short range":
            piece = f"bytes {start}-{start + 4999}/{len(data)}"
            self.reply(206, data[start : start + 5000], {"Content-Range": piece})
        elif fault == "ignore range":
            self.reply(200, data)
        else:
            rest = data[start:]
            sent = {"drop": rest[:5000], "stall": rest[:5000], "corrupt": b"?" + rest[1:]}
            headers = {"Content-Length": len(rest)}
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            self.reply(206 if start else 200, sent.get(fault, rest), headers)
            if fault == "stall":
                hub.over.wait()


class Hub:
    """An API server, and a file store at another address."""

    def __init__(self, home):
        self.files = {"README.md": b"hi", "m-Q2_K.gguf": WEIGHTS}
        self.faults, self.refusal, self.commit, self.lfs_changes = [], None, COMMIT, {}
        self.over = threading.Event()
        self.api, self.store = self.serve(), self.serve()
        self.folder = home / "hub/models--own--repo"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": self.api.url + "/",
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "no_proxy": "*",
        }

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.seen, server.url = self, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def close(self):
        self.over.set()
        for server in (self.api, self.store):
            server.shutdown()
            server.server_close()

    def ranges(self):
        return [headers["Range"] for _, headers in self.store.seen]

    def snapshot(self):
        root = self.folder / "snapshots" / COMMIT
        return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture
def hub(rorqual, tmp_path):
    hub = Hub(tmp_path / "my cache")
    hub.refusal = (404, "RepoNotFound")
    lacking = "no libcurl" in rorqual.refusal("pull", "own/repo", env=hub.env)
    hub.refusal = None
    if lacking:
        hub.close()
        pytest.skip("built without libcurl")
    yield hub
    hub.close()


def test_a_checkpoint_comes_without_its_extras(rorqual, hub, demo_model):
    needed = {p.name: p.read_bytes() for p in demo_model.glob("*") if p.suffix != ".md"}
    needed["encoding/encoding_dsv4.py"] = b"REASONING_EFFORT_PROMPTS = {}"
    hub.files = needed | {"inference/config.json": b"{}", "paper.pdf": WEIGHTS}
    path = Path(rorqual("pull", "own/repo", env=hub.env).strip())
    assert path == hub.folder / "snapshots" / COMMIT
    assert hub.snapshot() == needed
    assert (hub.folder / "refs/main").read_text() == COMMIT
    digest = hashlib.sha256(needed["tokenizer.json"]).hexdigest()
    assert (path / "tokenizer.json").readlink() == Path("../../blobs", digest)
    assert "0731" in rorqual("info", "-m", path, "--device", "cpu")


def test_the_token_stays_with_the_endpoint(rorqual, hub):
    rorqual("pull", "own/repo", env=hub.env)
    assert {headers["Authorization"] for _, headers in hub.api.seen} == {f"Bearer {TOKEN}"}
    assert [headers["Authorization"] for _, headers in hub.store.seen] == [None]


def test_a_quant_brings_its_parts_and_no_others(rorqual, hub):
    parts = {f"a b/m-Q2_K-0000{n}-of-00002.gguf": WEIGHTS * n for n in (1, 2)}
    others = ("m-Q2_K_S.gguf", "mtp-m-Q2_K.gguf", "m-IQ2XXS-w2Q2K-chat.gguf")
    hub.files = parts | dict.fromkeys(others, b"other")
    assert rorqual("pull", "own/repo:q2_k", env=hub.env).endswith("-00001-of-00002.gguf\n")
    assert hub.snapshot() == parts
    assert rorqual("pull", "own/repo:IQ2XXS", env=hub.env).endswith("-chat.gguf\n")
    assert "several models" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert "\n  m-Q2_K_S\n" in rorqual.refusal("pull", "own/repo:Q9", env=hub.env)


def test_m_downloads_once_and_then_needs_no_network(rorqual, hub, tmp_path):
    rorqual("synth", "tiny:q2", "--layers", 1, "-o", tmp_path / "m.gguf")
    hub.files = {"m-Q2.gguf": (tmp_path / "m.gguf").read_bytes()}
    ids = rorqual("tokenize", "-m", tmp_path / "m.gguf", "-p", "hello")
    assert rorqual("tokenize", "-m", "own/repo:Q2", "-p", "hello", env=hub.env) == ids
    hub.api.seen.clear()
    assert rorqual("tokenize", "-m", "own/repo:Q2", "-p", "hello", env=hub.env) == ids
    assert "no model at" in rorqual.refusal("info", "-m", "own/repo", env=hub.env)
    assert not hub.api.seen


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["drop"] * 7, [None] + [f"bytes={5000 * n}-" for n in range(1, 8)]),
        (["stall"], [None, "bytes=5000-"]),
        ([503, 429], [None] * 3),
        (["short range"] * 2, [None, "bytes=5000-", "bytes=10000-"]),
        (["drop", "ignore range"], [None, "bytes=5000-"]),
        (["drop", "corrupt"], [None, "bytes=5000-", None]),
    ],
)
def test_a_bad_network_is_outlasted(rorqual, hub, faults, ranges):
    hub.faults = faults
    assert (
        Path(rorqual("pull", "own/repo", "--timeout", 1, env=hub.env)[:-1]).read_bytes() == WEIGHTS
    )
    assert hub.ranges() == ranges


def test_a_rate_limit_is_waited_out(rorqual, hub):
    hub.faults = ["rate limit"]
    start = time.monotonic()
    rorqual("pull", "own/repo", env=hub.env)
    assert time.monotonic() - start > 1


def test_a_large_file_is_asked_for_in_pieces(rorqual, hub):
    hub.faults, hub.lfs_changes = ["short range", 403], {"size": (1 << 30) + 4000}
    assert "HTTP 403" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert hub.ranges() == [f"bytes=0-{(1 << 30) - 1}", "bytes=5000-"]


def test_huggingface_hub_finds_the_file_in_its_cache(rorqual, hub):
    theirs = pytest.importorskip("huggingface_hub")
    path = rorqual("pull", "own/repo", env=hub.env).strip()
    assert theirs.try_to_load_from_cache("own/repo", "m-Q2_K.gguf", hub.folder.parent) == path
    assert not theirs.scan_cache_dir(hub.folder.parent).warnings


def test_a_second_run_carries_on_and_a_third_fetches_nothing(rorqual, hub):
    hub.faults = ["drop", 403]
    assert "HTTP 403" in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert hub.snapshot() == {}
    for _ in range(2):
        rorqual("pull", "own/repo", env=hub.env)
    assert hub.ranges() == [None, "bytes=5000-", "bytes=5000-"]
    assert hub.snapshot() == {"m-Q2_K.gguf": WEIGHTS}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"faults": ["corrupt"] * 2}, "wrong checksum"),
        ({"refusal": (403, "GatedRepo")}, "accept its terms"),
        ({"refusal": (401, "RepoNotFound")}, "check its name"),
        ({"refusal": (404, "RevisionNotFound")}, "no such revision"),
        ({"files": {"../../../m.gguf": WEIGHTS}}, "outside the repository"),
        ({"commit": "../elsewhere"}, "names no commit"),
        ({"lfs_changes": {"oid": "../" * 21 + "x"}}, "no checksum"),
        ({"lfs_changes": {"size": 1 << 60}}, "GB free"),
        ({"lfs_changes": {"size": 2000}}, "more of m-Q2_K.gguf than it listed"),
    ],
)
def test_failures_are_explained_and_leave_no_file(rorqual, hub, tmp_path, change, words):
    vars(hub).update(change)
    assert words in rorqual.refusal("pull", "own/repo", env=hub.env)
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize("name", ["repo", "../repo", "own/..", "own/repo/more", "own/repo:a/b"])
def test_a_malformed_name_is_wrong_usage(rorqual, hub, name):
    assert "OWNER/REPO" in rorqual.refusal("pull", name, status=2, env=hub.env)
