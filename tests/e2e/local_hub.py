"""One repository, served on loopback as the Hugging Face Hub would serve it. Standard library only.

As a script it serves a folder, prints the address to set HF_ENDPOINT to, and runs until killed:

    python3 tests/e2e/local_hub.py FOLDER [--name OWNER/REPO] [--port N] [--consume]
"""

import argparse
import contextlib
import hashlib
import json
import mmap
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "1234"
LARGE = 1000  # larger files are kept in LFS, and served by the store
STEP = 4 << 20
NEVER_CONSUMED = 32 << 20  # a header is asked for twice


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def pieces(content, start, end):
    if not isinstance(content, Path):
        yield content[start:end]
        return
    with content.open("rb", buffering=0) as file:
        file.seek(start)
        for at in range(start, end, STEP):
            yield file.read(min(STEP, end - at))


def digest_of(content):
    size = size_of(content)
    digest = hashlib.sha256() if size > LARGE else hashlib.sha1(b"blob %d\0" % size)
    for piece in pieces(content, 0, size):
        digest.update(piece)
    return digest.hexdigest()


def punch_hole(path, start, end):
    start, end = -(-max(start, NEVER_CONSUMED) // STEP) * STEP, end // STEP * STEP
    if start < end:
        with path.open("r+b") as file, mmap.mmap(file.fileno(), end - start, offset=start) as view:
            view.madvise(mmap.MADV_REMOVE)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        """A header whose value is None is left out."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.seen.append((urlsplit(self.path).path, self.headers))
        with contextlib.suppress(ConnectionError):
            self.answer(self.server.hub, urlsplit(self.path))

    def answer(self, hub, url):
        name = unquote(url.path).partition(f"/{hub.name}/resolve/{COMMIT}/")[2]
        if url.path.startswith(f"/api/models/{hub.name}/revision/"):
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif url.path == f"/api/models/{hub.name}/tree/{COMMIT}":
            self.send_page(hub, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif name not in hub.files:
            self.reply(404, b"no", {"X-Error-Code": "EntryNotFound" if name else "RepoNotFound"})
        elif self.server is hub.store or url.path.startswith("/cache/"):
            self.send_file(hub, hub.files[name])
        elif size_of(hub.files[name]) > LARGE:
            self.reply(302, b"Found", {"Location": hub.store.url + url.path})
        else:
            self.reply(307, b"", {"Location": "/cache" + url.path})

    def send_page(self, hub, first):
        names, step = list(hub.files), hub.page_size
        entries = [{"type": "directory", "path": "encoding", "oid": COMMIT}] * (first == 0)
        entries += map(hub.entry, names[first : first + step])
        here = hub.api.url + urlsplit(self.path).path
        link = f'<{here}>; rel="first", <{here}?cursor={first + step}>; rel="next"'
        more = {"Link": link} if first + step < len(names) else {}
        self.reply(200, json.dumps(entries).encode(), more)

    def span(self, size):
        """The bytes that were asked for, and the status and headers that go with them."""
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return 0, size, 200, {"Content-Length": size}
        start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
        where = f"bytes {start}-{end - 1}/{size}"
        return start, end, 206, {"Content-Length": end - start, "Content-Range": where}

    def send_file(self, hub, content):
        start, end, status, headers = self.span(size_of(content))
        self.reply(status, b"", headers)
        for piece in pieces(content, start, end):
            hub.sent.append(len(piece))
            self.wfile.write(piece)
        if hub.consume:
            punch_hole(content, start, end)


class Hub:
    """An API server, and a file store at another address. `files` maps paths to bytes or a Path."""

    def __init__(self, files, name="own/repo", port=0, handler=Handler):
        self.files, self.name, self.commit, self.page_size = files, name, COMMIT, 1000
        self.digests = {}  # by path, for files that should not be hashed at every listing
        self.consume, self.sent = False, []
        self.api, self.store = self.serve(handler, port), self.serve(handler, 0)

    def serve(self, handler, port):
        server = ThreadingHTTPServer(("127.0.0.1", port), handler)
        server.hub, server.seen, server.url = self, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def entry(self, path):
        content = self.files[path]
        facts = {"size": size_of(content), "oid": self.digests.get(path) or digest_of(content)}
        large = {"oid": COMMIT, "lfs": facts} if facts["size"] > LARGE else {}
        return {"type": "file", "path": path} | facts | large

    def close(self):
        for server in (self.api, self.store):
            server.shutdown()
            server.server_close()


def files_in(folder):
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def main():
    parser = argparse.ArgumentParser(description="Serves a folder as a repository of the Hub.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--name", default="own/repo")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument(
        "--consume",
        action="store_true",
        help="DESTROYS the files: frees each range once sent, where two copies would not fit",
    )
    options = parser.parse_args()
    files = files_in(options.folder)
    with ThreadPoolExecutor() as pool:
        digests = dict(zip(files, pool.map(digest_of, files.values()), strict=True))
    hub = Hub(files, options.name, options.port)
    hub.digests, hub.consume = digests, options.consume
    print(hub.api.url, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
