"""An S3 server on loopback that is as slow as a real one: it waits, and limits each connection.

It serves a folder as one bucket, and spends little of the CPU that the contenders need. It speaks
only as much of the protocol as they use, and checks no signature.
"""

import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

BUCKET = "far"
WAIT_SECONDS = 0.05
BYTES_PER_SECOND = 60e6
KEYS_PER_PAGE = 1000
_SENT_AT_ONCE = 2**20


class Server(ThreadingHTTPServer):
    """`log` has each request's method, key, first byte and bytes sent."""

    request_queue_size = 512

    def __init__(self, root: Path, wait: float = WAIT_SECONDS) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.wait = root, wait
        self.log: list[tuple[str, str, int, int]] = []
        self.lock = threading.Lock()
        self.waiting = self.most_waiting = 0

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_: object) -> None:
        """A client that hangs up is no news."""


def environment(endpoint: str) -> dict[str, str]:
    """What points every client at the server, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    }


@contextmanager
def serving(root: Path) -> Iterator[str]:
    """The endpoint of a server in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.far_store", str(root)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().strip()
        finally:
            child.kill()


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:x}{status.st_size:x}"'


def _time(status: os.stat_result) -> str:
    return datetime.fromtimestamp(int(status.st_mtime), UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, *_: object) -> None:
        pass

    def _begin(self) -> bytes:
        """Wait as the network would, and return the request's body."""
        url, server = urlsplit(self.path), self.server
        self.key = unquote(url.path).removeprefix(f"/{BUCKET}").lstrip("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.file = server.root / self.key
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(server.wait + len(body) / BYTES_PER_SECOND)
        with server.lock:
            server.waiting -= 1
        return body

    def _head(self, code: int, size: int, headers: dict[str, str], first: int = 0) -> None:
        sent = size if self.command == "GET" and self.key and code < 300 else 0
        self.server.log.append(
            (self.command, self.key or self.query.get("prefix", ""), first, sent)
        )
        self.send_response_only(code)
        for name, value in (headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()

    def _reply(self, code: int, xml: str = "", **headers: str) -> None:
        body = b"" if self.command == "HEAD" else xml.encode()
        self._head(code, len(body), headers)
        self.wfile.write(body)

    def _refuse(self, code: int, name: str) -> None:
        self._reply(code, f"<Error><Code>{name}</Code><Message>{name}</Message></Error>")

    def do_GET(self) -> None:
        self._begin()
        if not self.key:
            return self._list()
        if not self.file.is_file() or self.key.endswith("/"):
            return self._refuse(404, "NoSuchKey")
        with self.file.open("rb") as file:
            status = os.fstat(file.fileno())
            code, first, end = 200, 0, status.st_size
            headers = {
                "ETag": _etag(status),
                "Last-Modified": formatdate(status.st_mtime, usegmt=True),
            }
            if match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
                low, high = match.groups()
                first = int(low) if low else max(end - int(high), 0)
                code, end = 206, min(int(high) + 1, end) if low and high else end
                if first >= end:
                    return self._refuse(416, "InvalidRange")
                headers["Content-Range"] = f"bytes {first}-{end - 1}/{status.st_size}"
            self._head(code, end - first, headers, first)
            began = time.monotonic()
            for at in range(first, end if self.command == "GET" else first, _SENT_AT_ONCE):
                size = min(_SENT_AT_ONCE, end - at)
                time.sleep(
                    max(began + (at + size - first) / BYTES_PER_SECOND - time.monotonic(), 0)
                )
                self.connection.sendfile(file, at, size)

    do_HEAD = do_GET

    def _list(self) -> None:
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        after = self.query.get("continuation-token") or self.query.get("start-after", "")
        most = int(self.query.get("max-keys", KEYS_PER_PAGE))
        found = []
        for entry in self._below(prefix, bool(delimiter)):
            if entry[0] > after:
                found.append(entry)
            if len(found) > most:
                break
        parts = [f"<IsTruncated>{str(len(found) > most).lower()}</IsTruncated>"]
        if len(found) > most:
            token = escape(found[most - 1][0])
            parts.append(f"<NextContinuationToken>{token}</NextContinuationToken>")
        parts.append(f"<KeyCount>{len(found[:most])}</KeyCount>")
        for key, status in found[:most]:
            if status is None:
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
            else:
                parts.append(
                    f"<Contents><Key>{escape(key)}</Key><LastModified>{_time(status)}"
                    f"</LastModified><ETag>{_etag(status)}</ETag><Size>{status.st_size}</Size>"
                    "</Contents>"
                )
        self._reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>")

    def _below(self, prefix: str, shallow: bool) -> Iterator[tuple[str, os.stat_result | None]]:
        """The keys with a prefix, in order. If `shallow`, a folder stands for its keys."""
        folder = prefix[: prefix.rfind("/") + 1]
        try:
            with os.scandir(f"{self.server.root}/{folder}") as entries:
                keys = sorted(folder + entry.name + "/" * entry.is_dir() for entry in entries)
        except OSError:
            return
        for key in (key for key in keys if key.startswith(prefix) and not key.endswith(".upload")):
            if not key.endswith("/"):
                with suppress(FileNotFoundError):
                    yield key, os.stat(f"{self.server.root}/{key}")
            elif not shallow:
                yield from self._below(key, False)
            elif any(self._below(key, False)):
                yield key, None

    def do_PUT(self) -> None:
        body, source = self._begin(), self.headers.get("x-amz-copy-source")
        if source:
            body = (self.server.root / unquote(source).lstrip("/").partition("/")[2]).read_bytes()
        draft = self.server.root / f"{uuid.uuid4().hex}.upload"
        draft.write_bytes(body)
        with self.server.lock:
            etag = _etag(self.file.stat()) if self.file.is_file() else None
            is_taken = etag and "If-None-Match" in self.headers
            if is_taken or self.headers.get("If-Match", etag) != etag:
                draft.unlink()
                return self._refuse(412, "PreconditionFailed")
            self.file.parent.mkdir(parents=True, exist_ok=True)
            etag = _etag(draft.replace(self.file).stat())
        copied = f"<CopyObjectResult><ETag>{etag}</ETag></CopyObjectResult>"
        self._reply(200, copied if source else "", ETag=etag)

    def do_DELETE(self) -> None:
        self._begin()
        self.file.unlink(missing_ok=True)
        self._reply(204)

    def do_POST(self) -> None:
        """Deleting several keys."""
        keys = re.findall("<Key>(.*?)</Key>", self._begin().decode())
        for key in keys:
            (self.server.root / unescape(key)).unlink(missing_ok=True)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self._reply(200, f"<DeleteResult>{deleted}</DeleteResult>")


if __name__ == "__main__":
    with Server(Path(sys.argv[1])) as started:
        print(started.endpoint, flush=True)
        started.serve_forever()
