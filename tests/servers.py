"""Servers on loopback for remote shards: moto's S3, and a proxy that misbehaves on request."""

import contextlib
import http.client
import logging
import os
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

HOST = "127.0.0.1"
BUCKET = "bucket"
SECRET = "dummy-secret-key"

_SPAN = "Content-Range"
_S3_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes


def from_folder(root):
    """An origin that serves files, and honours Range."""

    def answer(target, headers):
        path = Path(root) / unquote(urlsplit(target).path).lstrip("/")
        if not path.is_file():
            return Answer(404, {}, b"")
        data = path.read_bytes()
        if "Range" not in headers:
            return Answer(200, {}, data)
        first, last = map(int, re.findall(r"\d+", headers["Range"]))
        if first >= len(data):
            return Answer(416, {}, b"")
        last = min(last, len(data) - 1)
        span = {_SPAN: f"bytes {first}-{last}/{len(data)}"}
        return Answer(206, span, data[first : last + 1])

    return answer


def from_port(port):
    """An origin that passes requests on to another server."""

    def answer(target, headers):
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as upstream:
            upstream.request("GET", target, headers=headers)
            response = upstream.getresponse()
            kept = (_SPAN, "Etag")
            span = {name: value for name, value in response.getheaders() if name.title() in kept}
            return Answer(response.status, span, response.read())

    return answer


class Request(NamedTuple):
    target: str
    headers: dict
    is_repeat: bool


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(ConnectionError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self):
        proxy, headers = self.server, dict(self.headers)
        fault = proxy.fault_for(self.path, headers)
        self.close_connection = fault in ("drop", "cut", "stall", "stall midway", "trickle")
        if fault == "drop":
            return
        if fault == "stall":
            self._stall()
            return
        if fault == "latency":
            proxy.ending.wait(0.03)
        if fault == "ignore range":
            headers.pop("Range", None)
        if fault == "other range" and "Range" in headers:
            first, last = map(int, re.findall(r"\d+", headers["Range"]))
            headers["Range"] = f"bytes={first + 1}-{last}"
        if fault == "short range" and "Range" in headers:
            first, last = map(int, re.findall(r"\d+", headers["Range"]))
            headers["Range"] = f"bytes={first}-{min(last, first + 999)}"
        if isinstance(fault, Answer):
            self._send(fault, None)
        elif isinstance(fault, int):
            text = f"<Error><Code>{_S3_CODES.get(fault, fault)}</Code><Message/></Error>"
            self._send(Answer(fault, {}, text.encode()), None)
        else:
            self._send(proxy.origin(self.path, headers), fault)

    def do_HEAD(self):
        self.do_GET()

    def _send(self, answer, fault):
        body, middle = bytearray(answer.body), len(answer.body) // 2
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault == "corrupt":
            body[middle] ^= 1
        if fault == "trickle":
            for at in range(len(body)):
                self.wfile.write(body[at : at + 1])
                if self.server.ending.wait(0.05):
                    return
            return
        self.wfile.write(body[:middle] if fault in ("cut", "stall midway") else body)
        if fault == "stall midway":
            self._stall()

    def _stall(self):
        self.server.stalled.release()
        self.connection.recv(1)


class Proxy(ThreadingHTTPServer):
    """Answers as `origin` does, but for the fault that `misbehave(request)` names.

    A fault is an `Answer`, a status, or "latency", "drop", "cut", "corrupt", "stall",
    "stall midway", "trickle", "ignore range", "short range" or "other range".
    """

    request_queue_size = 256
    daemon_threads = False

    def __init__(self, origin):
        super().__init__((HOST, 0), _Handler)
        self.origin = origin
        self.url = f"http://{HOST}:{self.server_port}"
        self.misbehave = lambda request: None
        self.requests, self.faults, self.connections = [], [], set()
        self.stalled, self.ending = threading.Semaphore(0), threading.Event()
        self._seen = set()

    def fault_for(self, target, headers):
        key = target, headers.get("Range")
        request = Request(target, dict(headers), key in self._seen)
        self._seen.add(key)
        self.requests.append(request)
        if fault := self.misbehave(request):
            self.faults.append(fault)
        return fault or None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


@contextlib.contextmanager
def s3_server():
    """moto's port. Meanwhile the environment points at it, with dummy keys and nothing else."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
        }.items():
            patch.setenv(name, value)
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer(HOST, 0, verbose=False)
        server.start()
        try:
            port = server.get_host_and_port()[1]
            patch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{port}")
            yield port
        finally:
            server.stop()


def upload(folder, prefix):
    """Put a folder's files in the bucket of the running `s3_server`."""
    import boto3

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    with contextlib.closing(boto3.client("s3", endpoint_url=endpoint)) as client:
        client.create_bucket(Bucket=BUCKET)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            key = f"{prefix}/{path.relative_to(folder).as_posix()}"
            client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes(), ACL="public-read")
