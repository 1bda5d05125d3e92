"""A web server and an S3 server on this machine, and a line to them that counts bytes, lags and drops."""

import logging
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"


@dataclass
class Manners:
    """How the web server answers. A test may change them while it runs."""

    ranges: bool = True
    signature: str = ""  # the query that every request must have
    hides_absence: bool = False  # It gives 403 for an absent file, as a bucket that may not be listed does.
    checks_tags: bool = True
    retry_after: list[str] = field(default_factory=list)  # The next requests each get a 429 with one of these.
    failed_conditions: int = 0


class _Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *arguments: Any, manners: "Manners", **options: Any) -> None:
        self._manners = manners
        super().__init__(*arguments, **options)

    def do_GET(self) -> None:
        manners = self._manners
        path = Path(self.translate_path(self.path))
        asked = re.findall(r"\d+", self.headers.get("Range", ""))
        if manners.retry_after:
            self._answer(429, {"Retry-After": manners.retry_after.pop(0)})
        elif self.path.partition("?")[2] != manners.signature or (manners.hides_absence and not path.is_file()):
            self.send_error(403)
        elif manners.ranges and asked and path.is_file():
            self._send_range(path, int(asked[0]), int(asked[1]))
        else:
            super().do_GET()

    def _send_range(self, path: Path, first: int, last: int) -> None:
        tag = f'"{path.stat().st_mtime_ns}"'
        if self._manners.checks_tags and self.headers.get("If-Match", tag) != tag:
            self._manners.failed_conditions += 1
            self._answer(412, {})
            return
        with path.open("rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        sent = f"bytes {first}-{first + len(data) - 1}/{path.stat().st_size}"
        self._answer(206 if data else 416, {"Content-Range": sent, "ETag": tag}, data)

    def _answer(self, status: int, headers: dict[str, str], data: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass


class Line(socketserver.ThreadingTCPServer):
    """Relays to a port. It cuts every `drop_every`th answer short, and holds each request for `lag` seconds."""

    daemon_threads = True
    request_queue_size = 128
    manners: Manners

    def __init__(self, port: int) -> None:
        super().__init__((HOST, 0), socketserver.BaseRequestHandler)
        self._port = port
        self._numbers = count(1)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.drop_every = 0
        self.lag = 0.0
        self.drops = 0
        self.carried: list[int] = []

    def finish_request(self, client: Any, _: Any) -> None:
        cut = threading.Event()

        def ask() -> None:
            with suppress(OSError):
                while request := client.recv(1 << 16):
                    if self.drop_every and next(self._numbers) % self.drop_every == 0:
                        cut.set()
                    time.sleep(self.lag)
                    server.sendall(request)
                server.shutdown(socket.SHUT_RDWR)

        with socket.create_connection((HOST, self._port)) as server, suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=ask, daemon=True).start()
            while answer := server.recv(1 << 16):
                self.carried.append(len(answer))
                if cut.is_set() and (self.drops % 2 or not answer.endswith(b"\r\n\r\n")):  # in the head, or the body
                    client.sendall(answer[: len(answer) // 2])
                    self.drops += 1
                    return
                client.sendall(answer)


@contextmanager
def _serving(server: Any) -> Iterator[Any]:
    server.handle_error = lambda *_: None  # Clients hang up on purpose.
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def web_server(folder: Path, ranges: bool = True, signature: str = "") -> Iterator[Line]:
    """Serve a folder, with index pages, to requests whose query is `signature`."""
    manners = Manners(ranges, signature)
    files = ThreadingHTTPServer((HOST, 0), partial(_Files, directory=folder, manners=manners))
    files.socket.listen(128)
    with _serving(files), _serving(Line(files.server_address[1])) as line:
        line.manners = manners
        yield line


@contextmanager
def s3_server(folder: Path, secret: str) -> Iterator[tuple[Line, dict[str, str]]]:
    """Serve a folder as s3://lab. Also yield the environment that leads there, and to no other address."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (moto := ThreadedMotoServer(HOST, 0, verbose=False)).start()
    try:
        with _serving(Line(moto.get_host_and_port()[1])) as line:
            keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": secret}
            client = boto3.client("s3", endpoint_url=line.url, region_name="us-east-1", **keys)
            client.create_bucket(Bucket="lab")
            for path in filter(Path.is_file, folder.rglob("*")):
                client.put_object(Bucket="lab", Key=str(path.relative_to(folder)), Body=path.read_bytes())
            fixed = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
            yield line, fixed | {"AWS_ENDPOINT_URL": line.url} | {key.upper(): value for key, value in keys.items()}
    finally:
        moto.stop()
