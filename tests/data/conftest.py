"""Small images on disk, and a web server on this machine."""

import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from PIL import Image

from sslbench.runtime import downloads
from sslbench.runtime.files import data_root


@pytest.fixture
def root():
    return data_root()


@pytest.fixture(scope="session")
def paint():
    """`paint(folder, "a/1.jpg", ...)` writes images whose colours follow from their names."""

    def write(folder, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            colour = tuple(zlib.crc32(name.encode(errors="replace")).to_bytes(4)[:3])
            Image.new("RGB", (6, 4), colour).save(folder / name, "PNG")
        return folder

    return write


@pytest.fixture(scope="session")
def listing():
    """`listing(dataset, "test")` gives each image's name with that of its class."""

    def pairs(dataset, key):
        split = dataset.splits[key]
        return [(split.images.name(i), dataset.classes[n]) for i, n in enumerate(split.labels)]

    return pairs


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        content = server.files.get(self.path.rpartition("/")[2])
        if content is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return
        tag, start = f'"{zlib.crc32(content)}"', 0
        if server.resumes and self.headers["If-Range"] == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Type", "text/html" if fault == "page" else "application/x-tar")
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(content[start : start + 100 if fault == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `.files` at `.url`. Each request takes the next of `.faults`: cut, page or a code."""
    monkeypatch.setattr(downloads, "PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), _Handler) as http:
        http.url = f"http://127.0.0.1:{http.server_port}"
        http.files, http.faults, http.requests, http.resumes = {}, [], [], True
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()
