"""Servers on loopback, with faults on demand."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.do_GET(send_body=False)

    def do_GET(self, send_body=True):
        server, url = self.server, urlsplit(self.path)
        server.requests.append(self.path)
        server.encodings.add(self.headers.get("Accept-Encoding"))
        if url.path in server.redirects:
            self.send_response(302)
            self.send_header("Location", server.redirects[url.path])
            self.send_header("Content-Length", 0)
            self.end_headers()
            return
        time.sleep(server.delay)
        # With no query of its own, the server takes it for a folder's name.
        folder = server.folder / (url.query if server.query is None else "")
        path = folder / unquote(url.path).lstrip("/")
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = server.fault(path.name, wanted and int(wanted[1])) if send_body else None
        if fault == "stall":
            time.sleep(1)
            return
        if not path.is_file() or server.query not in (None, url.query) or isinstance(fault, int):
            self.send_error(fault or (403 if path.is_file() else 404))
            return
        size = path.stat().st_size
        start, stop = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        if fault == "ignores range":
            wanted, start, stop = None, 0, size
        stop -= fault == "short"
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", stop - start)
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        self.close_connection = fault is not None
        if send_body:
            with path.open("rb") as file, suppress(ConnectionError):
                self.connection.sendfile(
                    file, start, (stop - start) // (2 if fault == "drop" else 1)
                )

    def end_headers(self):
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def http_server(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.folder, server.requests, server.delay, server.query = folder, [], 0, ""
        server.fault, server.handle_error = lambda name, start: None, lambda *_: None
        server.encodings, server.redirects, server.retry_after = set(), {}, ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def s3_server():
    """Yield the environment in which S3 clients reach a moto server."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield S3_ENVIRONMENT | {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port())
        }
    finally:
        server.stop()
