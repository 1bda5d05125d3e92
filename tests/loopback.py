"""A web server and an S3 server on this machine, and a line to them that counts bytes, lags and drops."""

import logging
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"


class _Files(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, *arguments: Any, ranges: bool, signature: str, **options: Any) -> None:
        self._ranges, self._signature = ranges, signature
        super().__init__(*arguments, **options)

    def do_GET(self) -> None:
        path, asked = Path(self.translate_path(self.path)), re.findall(r"\d+", self.headers.get("Range", ""))
        if self.path.partition("?")[2] != self._signature:
            self.send_error(403)
        elif not (self._ranges and asked and path.is_file()):
            super().do_GET()
        else:
            with path.open("rb") as file:
                file.seek(start := int(asked[0]))
                data = file.read(int(asked[1]) + 1 - start)
            self.send_response(206 if data else 416)
            self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{path.stat().st_size}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass


class Line(socketserver.ThreadingTCPServer):
    """Relays to a port. It cuts every `drop_every`th answer short, and holds each request for `lag` seconds."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port: int) -> None:
        super().__init__((HOST, 0), socketserver.BaseRequestHandler)
        self._port, self._numbers = port, count(1)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.drop_every, self.lag, self.drops = 0, 0.0, 0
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
    files = ThreadingHTTPServer((HOST, 0), partial(_Files, directory=folder, ranges=ranges, signature=signature))
    files.socket.listen(128)
    with _serving(files), _serving(Line(files.server_address[1])) as line:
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
