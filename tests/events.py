"""Ways to make something happen in the middle of a job, and a web server."""

import io
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from streampca.sources.rows import Rows


@contextmanager
def before_read(nth, action):
    """Call `action` once, before the nth block is read. Jobs should have one worker."""
    real, count = Rows.read, 0

    def read(*arguments):
        nonlocal count
        count += 1
        if count == nth:
            action()
        return real(*arguments)

    with mock.patch.object(Rows, "read", read):
        yield
    assert count >= nth, f"Only {count} blocks were read."


@contextmanager
def counting_reads():
    """A list that gets the number of rows in each block read."""
    real, heights = Rows.read, []

    def read(*arguments):
        block = real(*arguments)
        heights.append(block.shape[0])
        return block

    with mock.patch.object(Rows, "read", read):
        yield heights


class _Files(SimpleHTTPRequestHandler):
    """Serves the working folder's files and ranges of them, and lists nothing."""

    def send_head(self):
        path = Path(self.translate_path(self.path))
        status = next((code for part, code in self.server.failing.items() if part in self.path), 0)
        if status or not path.is_file():
            return self.send_error(status or 404)
        data, span = path.read_bytes(), self.headers.get("Range")
        self.send_response(206 if span else 200)
        if span:
            first, last = span.removeprefix("bytes=").split("-")
            start = int(first) if first else len(data) - int(last)
            stop = min(int(last) + 1, len(data)) if first and last else len(data)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            data = data[start:stop]
        self.send_header("Content-Length", str(len(data)))
        if self.server.with_times:
            self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        return io.BytesIO(data)

    def log_message(self, *_):
        pass


@contextmanager
def web_server(with_times=True):
    """It has a `url`, and answers with a status for each part of a path put in `failing`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.failing, server.with_times = {}, with_times
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
