"""Servers on 127.0.0.1, for the tests and the benchmark: a real MinIO, and a proxy before it.

As a script, it switches on the loopback interface of a new network namespace, and runs a command.
"""

from __future__ import annotations

import fcntl
import http.client
import os
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

KEY, SECRET = "testkey", "testsecret123"


def environment(endpoint: str) -> dict[str, str]:
    """What points an S3 client at a server of ours, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def client(endpoint: str) -> Any:
    import boto3

    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
    )


def _is_ready(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def minio(folder: Path, prefix: Path = Path(sys.prefix)) -> Iterator[str]:
    """Starts the server that is installed in `prefix`, with its data in `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_DOMAIN": "s3.localhost",
    }
    (folder / "data").mkdir(parents=True, exist_ok=True)
    command: list[str | Path] = [prefix / "bin/minio", "server", "--quiet"]
    command += ["--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs", folder / "data"]
    with subprocess.Popen(command, env={**os.environ, **settings}) as server:
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("MinIO did not start")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Exchange(BaseHTTPRequestHandler):
    """One request to a Server, with the ways to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.server.connected.add(self)
        try:
            super().handle()
        finally:
            self.server.connected.remove(self)

    def serve(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) < size:
            raise ConnectionError
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        self.server.answer(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def reply(
        self,
        status: int,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        cut_at: int | None = None,
    ) -> None:
        """With `cut_at`, only that much of the body is sent before the connection is closed."""
        self.send_response_only(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.body_sizes.append(len(body[:cut_at]))
            self.wfile.write(body[:cut_at])
        self.close_connection = cut_at is not None

    def reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def forward(self, endpoint: str) -> tuple[int, dict[str, str], bytes]:
        """The Host header stays as it is, so the signature still holds."""
        upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"))
        try:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, self.body or None, headers)
            response = upstream.getresponse()
            hop_only = ("Transfer-Encoding", "Connection")
            kept = {name: value for name, value in response.getheaders() if name not in hop_only}
            return response.status, kept, response.read()
        finally:
            upstream.close()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    """Calls `answer` for each request, and keeps a list of them."""

    request_queue_size = 256

    def __init__(
        self, answer: Callable[[Exchange], None], tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.answer = answer
        self.requests: list[tuple[str, str, dict[str, str]]] = []
        self.connected: set[Exchange] = set()
        self.body_sizes: list[int] = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *details: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Clients are killed, and hang up, on purpose.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


def proxy(endpoint: str, delay: float = 0) -> Server:
    def answer(exchange: Exchange) -> None:
        time.sleep(delay)
        exchange.reply(*exchange.forward(endpoint))

    return Server(answer)


if __name__ == "__main__":
    SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP.
    fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[1], sys.argv[1:])
