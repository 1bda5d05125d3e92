"""`view`: starting and stopping the server."""

import getpass
import logging
import platform
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Unpack

from waitress import create_server, wasyncore

from wsi_pipeline.runner.console import say, shown, warn
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ViewFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.viewer.results import Results
from wsi_pipeline.viewer.routes import build_app

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8642
THREADS = 8
LARGEST_REQUEST = 4 << 20


class Address(NamedTuple):
    """Where a viewer listens. As text, it is the address to open."""

    port: int
    token: str | None

    def __str__(self) -> str:
        query = f"?token={self.token}" if self.token else ""
        return f"http://{LOOPBACK}:{self.port}/{query}"


@takes_flags
def view(
    *,
    port: int | None = None,
    token: bool = True,
    slide_folder: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ViewFlags],
) -> None:
    """Serve the output folder to a browser on this machine, and print the address. It runs until it is interrupted.

    Args:
        port: The port to listen on. By default 8642, or a free one if that is taken.
        token: Whether only requests with the token in the printed address are answered.
        slide_folder: Where the slides are now, if they have moved. It is the command's `--slides`.
        config: A config file or a recipe.
        settings: Any settings by their dotted names, as `--set` gives them.
    """
    chosen = load_settings(config, settings, flags)
    with serving(chosen, port, token, slide_folder) as address, suppress(KeyboardInterrupt):
        if not token:
            warn("With --no-token, anyone who can log in to this machine can see the slides and change the review.")
        tunnel = f"ssh -N -L {address.port}:{LOOPBACK}:{address.port} {_user()}@{platform.node()}"
        say(f"If this is a remote machine, first run this on your own:\n  {tunnel}")
        say(f"Open this address to see {shown(chosen.out.absolute())}. Ctrl-C stops the viewer.")
        print(address, flush=True)
        threading.Event().wait()


@contextmanager
def serving(
    settings: Settings, port: int | None = 0, token: bool = True, slide_folder: PathLike | None = None
) -> Iterator[Address]:
    """Serve an output folder from other threads while the block runs. Port 0 is any free one."""
    results = Results(settings, slide_folder)
    connections: dict[int, object] = {}
    stopped = threading.Event()
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A browser asks for many tiles at once.
    with _listen(port) as listener:
        address = Address(listener.getsockname()[1], secrets.token_urlsafe(24) if token else None)
        app = build_app(results, address.token)
        server = create_server(
            app, connections, sockets=[listener], threads=THREADS, max_request_body_size=LARGEST_REQUEST
        )

        def serve() -> None:
            while not stopped.is_set():
                wasyncore.loop(timeout=0.1, map=connections, count=1)
            server.task_dispatcher.shutdown(timeout=1)
            wasyncore.close_all(connections)

        loop = threading.Thread(target=serve, daemon=True)
        loop.start()
        try:
            yield address
        finally:
            stopped.set()
            loop.join()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise UsageError(f"--port {port}: {cause}. Choose another, or leave it out to take a free one.") from error


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "USER"
