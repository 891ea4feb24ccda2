"""Servers on the loopback address: plain HTTP with faults, the Hub, S3 and GCS."""

import asyncio
import hashlib
import http.server
import logging
import math
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@dataclass
class Fault:
    """What goes wrong with one answer."""

    status: int | None = None
    retry_after: int | None = None
    drop_at: float | None = None  # The share of the body sent before the connection is closed.
    ignore_range: bool = False
    shift: int = 0  # Sends a later range than was asked for, and says so.
    stall: float = 0  # Seconds of silence half-way through the body.


@dataclass
class Request:
    name: str
    first: int
    end: int
    sent: int = 0


class FileServer:
    """Serves a folder. `fault(request)` may give a `Fault`; `requests` is the log."""

    def __init__(self, root: Path, latency: float = 0, ranges: bool = True, validators: bool = True):
        self.root, self.latency, self.ranges, self.validators = Path(root), latency, ranges, validators
        self.fault: Callable[[Request], Fault | None] = lambda request: None
        self.query: str | None = None  # If set, requests must carry exactly this query string.
        self.allows: Callable[[web.BaseRequest], bool] = lambda request: True
        self.requests: list[Request] = []
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"

    def fail(self, *faults: Fault, name: str = "") -> None:
        """The next requests for more than a byte of `name` get these faults, in turn."""
        waiting = list(faults)
        self.fault = lambda r: waiting.pop(0) if waiting and r.name.endswith(name) and r.end - r.first > 1 else None

    def sent(self, name: str = "") -> int:
        return sum(request.sent for request in self.requests if request.name.endswith(name))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self.query is not None and request.raw_path.partition("?")[2] != self.query:
            return web.Response(status=403)
        if not self.allows(request):
            return web.Response(status=403)
        if "list-type" in request.query:  # So that an S3 client can read single objects here too.
            return web.Response(text="<ListBucketResult/>")
        return await self.send(request, request.path[1:])

    async def send(self, request: web.BaseRequest, name: str) -> web.StreamResponse:
        await asyncio.sleep(self.latency)
        if not (path := self.root / name).is_file():
            return web.Response(status=404)
        status, wanted = path.stat(), request.http_range
        size, partial = status.st_size, self.ranges and wanted.start is not None
        entry = Request(name, wanted.start or 0, min(wanted.stop or size, size))
        self.requests.append(entry)
        fault = self.fault(entry) or Fault()
        if fault.status:
            return web.Response(status=fault.status, headers={"Retry-After": str(fault.retry_after or "")})
        partial = partial and not fault.ignore_range
        first, end = (entry.first + fault.shift, entry.end) if partial else (0, size)
        if partial and first >= size:
            return web.Response(status=416)
        headers = {"Content-Length": str(end - first)}
        if self.validators:
            headers["ETag"] = f'"{status.st_mtime_ns:x}-{size:x}"'
        if partial:
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        if request.method == "HEAD":
            return web.Response(headers=headers)
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(end - first)
        entry.sent = len(body)
        if fault.drop_at is None and not fault.stall:
            return web.Response(status=206 if partial else 200, headers=headers, body=body)
        response = web.StreamResponse(status=206 if partial else 200, headers=headers)
        await response.prepare(request)
        entry.sent = int(len(body) * (0.5 if fault.drop_at is None else fault.drop_at))
        await response.write(body[: entry.sent])
        await asyncio.sleep(fault.stall or 0.05)
        if request.transport:
            request.transport.close()
        return response

    def __enter__(self):
        self._loop = asyncio.new_event_loop()

        async def start():
            self._runner = web.ServerRunner(web.Server(self.handle, handler_cancellation=True), shutdown_timeout=0.1)
            await self._runner.setup()
            await web.TCPSite(self._runner, HOST, self.port, backlog=1024).start()

        self._loop.run_until_complete(start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Hub(FileServer):
    """The dataset `org/data`, as the Hub's documentation and huggingface_hub describe one.

    Listings come in pages, `siblings` is cut short, and API and resolver calls each have a quota. Files redirect to
    signed URLs on `cdn`, which expire and hold only for the Range that was resolved. Those in `in_git` stay on the Hub.
    """

    TOKEN, COMMIT = "hf_dummy", "c0" * 20

    def __init__(self, cdn: FileServer):
        super().__init__(cdn.root)
        self.cdn, self.options = cdn, {"endpoint": self.url, "token": self.TOKEN}
        self.page_size, self.most_siblings = 1000, 3
        self.quotas, self.window = {"api": 500, "resolvers": 3000}, 300
        self.calls = Counter()  # By quota; and "limited" and "refused", for each 429 of the Hub and 403 of the CDN.
        self.card, self.in_git = {}, {"README.md"}
        self._window_end, self._used, self._signatures = 0, Counter(), {}
        cdn.allows = self._is_signed

    def expire(self):
        self._signatures = dict.fromkeys(self._signatures)

    def _is_signed(self, request):
        signed = self._signatures.get(request.raw_path.partition("?")[2])
        valid = signed in ((request.path, None), (request.path, request.headers.get("Range")))
        valid = valid and "Authorization" not in request.headers
        self.calls["refused"] += not valid
        return valid

    def _entry(self, path: Path) -> dict:
        entry = {"type": "directory", "path": path.relative_to(self.root).as_posix(), "oid": "0" * 40, "size": 0}
        if path.is_dir():
            return entry
        data = path.read_bytes()
        entry |= {"type": "file", "size": len(data), "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry if entry["path"] in self.in_git else entry | {"lfs": lfs}

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return web.Response(status=401)
        if time.monotonic() >= self._window_end:
            self._window_end, self._used = time.monotonic() + self.window, Counter()
        kind = "resolvers" if "/resolve" in request.path else "api"
        self._used[kind] += 1
        left = self.quotas[kind] - self._used[kind]
        self.calls[kind if left >= 0 else "limited"] += 1
        response = await self._answer(request) if left >= 0 else web.Response(status=429)
        response.headers["RateLimit"] = f'"{kind}";r={max(left, 0)};t={math.ceil(self._window_end - time.monotonic())}'
        response.headers["RateLimit-Policy"] = f'"fixed window";"{kind}";q={self.quotas[kind]};w={self.window}'
        response.headers["X-Repo-Commit"] = self.COMMIT
        return response

    async def _answer(self, request):
        revision = f"(?:main|{self.COMMIT}|refs/convert/parquet)"
        routes = {
            f"/datasets/org/data/resolve/{revision}/(.+)": self._resolve,
            f"/api/resolve-cache/datasets/org/data/{revision}/(.+)": self._from_git,
            f"/api/datasets/org/data/tree/{revision}/?(.*)": self._tree,
            f"/api/datasets/org/data/paths-info/{revision}()": self._paths_info,
            f"/api/datasets/org/data(?:/revision/{revision})?()": self._info,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, request.path):
                if not (self.root / match[1]).exists():
                    return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
                return await answer(request, match[1])
        return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})

    async def _resolve(self, request, name):
        entry = self._entry(self.root / name)
        headers = {"X-Linked-Etag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Linked-Size": str(entry["size"])}
        if name in self.in_git:
            location = f"/api/resolve-cache/datasets/org/data/{self.COMMIT}/{quote(name)}"
            return web.Response(status=307, headers=headers | {"Location": location})
        query = f"Signature={len(self._signatures)}%2F"
        self._signatures[query] = (f"/{name}", request.headers.get("Range"))
        return web.Response(status=302, headers=headers | {"Location": f"{self.cdn.url}/{quote(name)}?{query}"})

    async def _from_git(self, request, name):
        response = await self.send(request, name)
        response.headers["ETag"] = f'"{self._entry(self.root / name)["oid"]}"'
        return response

    async def _tree(self, request, folder):
        if not (path := self.root / folder).is_dir():
            return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        found = sorted(path.rglob("*") if request.query.get("recursive", "").lower() == "true" else path.iterdir())
        first = int(request.query.get("cursor", "0=").removesuffix("="))
        end, headers = first + self.page_size, {}
        if end < len(found):
            query = f"recursive={request.query.get('recursive', 'false')}&cursor={end}%3D"
            headers["Link"] = f'<{self.url}{request.raw_path.partition("?")[0]}?{query}>; rel="next"'
        return web.json_response([self._entry(child) for child in found[first:end]], headers=headers)

    async def _paths_info(self, request, _):
        paths = [self.root / name for name in (await request.post()).getall("paths", [])]
        return web.json_response([self._entry(path) for path in paths if path.exists()])

    async def _info(self, request, _):
        files = sorted(path.relative_to(self.root).as_posix() for path in self.root.rglob("*") if path.is_file())
        siblings = [{"rfilename": name} for name in files[: self.most_siblings]]
        return web.json_response({"id": "org/data", "sha": self.COMMIT, "siblings": siblings, "cardData": self.card})


@dataclass
class Bucket:
    url: str
    options: dict
    fs: object  # An independent client, to see what is really there.


def s3_bucket(endpoint: str) -> Bucket:
    import s3fs

    options = {"endpoint_url": endpoint, "key": "dummy-key", "secret": "dummy-secret"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
    if not fs.exists("bucket"):
        fs.call_s3("create_bucket", Bucket="bucket")
    return Bucket("s3://bucket", options, fs)


@contextmanager
def s3():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(HOST, port := free_port(), verbose=False)
    server.start()
    try:
        yield s3_bucket(f"http://{HOST}:{port}")
    finally:
        server.stop()


@contextmanager
def gcs():
    from gcp_storage_emulator.server import create_server
    from gcsfs.core import GCSFileSystem

    http.server.HTTPServer.request_queue_size = 1024  # The emulator answers one request at a time.
    server = create_server(HOST, port := free_port(), in_memory=True, default_bucket="bucket")
    server.start()
    options = {"endpoint_url": f"http://{HOST}:{port}", "token": "anon", "project": "test"}
    try:
        yield Bucket("gs://bucket", options, GCSFileSystem(**options, use_listings_cache=False))
    finally:
        server.stop()
