"""Requests to object storage, through fsspec. Each is retried, and no error leaves here with a secret in it."""

import errno
import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from http.client import responses
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.remote.retrying import Unreachable, patiently

EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
PATIENCE_SECONDS = 60
UNCOMPRESSED = {"Accept-Encoding": "identity"}  # A range counts the bytes as they are sent.
FOR_GOOD = re.compile(
    r"Credential|Token|Profile|SSL|Certificate|Validation|Redirects"
)  # in the name of an error's class

Answer = TypeVar("Answer")

_hosts_down: set[str] = set()

heartbeat: Callable[[], None] = lambda: None  # noqa: E731
"""Called as data arrives. A reader process sets it, so that a long copy is not taken for a hang."""


class Missing(Unreachable):
    pass


@dataclass(frozen=True)
class Facts:
    """`version` changes when the object is replaced. Without `ranges`, it can only be fetched whole."""

    size: int | None
    version: str
    is_folder: bool = False
    ranges: bool = True


def is_web(url: str) -> bool:
    return url.startswith("http")


def split_query(url: str) -> tuple[str, str]:
    path, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    return path, mark + query


def facts(url: str) -> Facts:
    def of_an_object(storage: Any) -> Facts:
        info = storage.info(url)
        return Facts(info["size"], str(info.get("ETag") or info.get("etag")), info["type"] == "directory")

    return _request(url, (lambda storage: _of_a_web_address(storage, url)) if is_web(url) else of_an_object)


def fetch(url: str, offset: int, size: int) -> bytes:
    """Return exactly these bytes, which must lie within the object."""

    def get(storage: Any) -> bytes:
        data = storage.cat_file(url, start=offset, end=offset + size)
        if len(data) != size:
            raise ConnectionError(f"it sent {len(data)} bytes in place of {size}")
        return data

    return _request(url, get)


def fetch_whole(url: str) -> bytes:
    return _request(url, lambda storage: storage.cat_file(url))


def download(url: str, file: IO[bytes]) -> None:
    """Stream a file from a web server that takes no ranges. After a dropped connection it starts again."""

    def get(storage: Any) -> None:
        file.seek(0)
        file.truncate()
        storage.get_file(url, file)

    _request(url, get)


def listing(url: str) -> dict[str, bool]:
    """Return the names in a folder, and whether each is a folder. On the web they are the links of its index page."""
    if not is_web(url):
        inside = url.partition("://")[2] + "/"
        entries = _request(url, lambda storage: storage.ls(url, detail=True))
        found = {each["name"].removeprefix(inside).rstrip("/"): each["type"] == "directory" for each in entries}
    else:
        path, query = split_query(url)
        page, inside = fetch_whole(f"{path}/{query}").decode(errors="replace"), unquote(urlsplit(path).path) + "/"
        links = re.findall(r"""href=(["'])(.*?)\1""", page, re.IGNORECASE)
        paths = [unquote(urlsplit(urljoin(f"{path}/", html.unescape(link))).path) for _, link in links]
        found = {each[len(inside) :].rstrip("/"): each.endswith("/") for each in paths if each.startswith(inside)}
    return {name: is_folder for name, is_folder in found.items() if name not in ("", ".", "..") and "/" not in name}


def _of_a_web_address(storage: Any, url: str) -> Facts:
    """Ask for one byte. fsspec's own `info` cannot tell whether ranges work, and calls every failure 'not found'."""
    from fsspec.asyn import sync

    async def ask() -> Facts:
        options = storage.kwargs | {"headers": storage.kwargs["headers"] | {"Range": "bytes=0-0"}}
        async with (await storage.set_session()).get(storage.encode_url(url), **options) as answer:
            if answer.status == 416:
                return Facts(0, "")
            answer.raise_for_status()
            total = answer.headers.get("Content-Range", "").rpartition("/")[2]
            if ranges := answer.status == 206 and total.isdigit():
                await answer.read()
            version = answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
            size = int(total) if ranges else answer.content_length if answer.status == 200 else None
            return Facts(size, version, answer.content_type == "text/html", ranges)

    return sync(storage.loop, ask)


def _request(url: str, send: Callable[[Any], Answer]) -> Answer:
    def attempt() -> Answer:
        try:
            return send(_storage(url.partition(":")[0]))
        except PipelineError:
            raise
        except Exception as error:  # Each storage has errors of its own, and they quote the whole address.
            failure = _explained(error, without_secrets(url))
        finally:
            heartbeat()
        raise failure

    host = "/".join(without_secrets(url).split("/")[:3])
    try:
        answer = patiently(attempt, failing=f"the connection to {host}", retry=host not in _hosts_down)
    except Unreachable as error:
        if error.__cause__:  # A thousand slides on a dead server must not each wait for it.
            _hosts_down.add(host)
        raise
    _hosts_down.discard(host)
    return answer


def _explained(error: Exception, address: str) -> Exception:
    """Return an error that ends the slide, or an OSError that `patiently` waits out."""
    status, kind = getattr(error, "status", None) or getattr(error, "code", None), type(error).__name__
    status = status if isinstance(status, int) and status >= 400 else 0
    cause = f"{status} {responses.get(status, '')}" if status else kind
    if not is_web(address) or type(error) is ConnectionError:
        cause = without_secrets(str(error)) or cause
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return Missing(f"{address} does not exist. Check the address.")
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        public = ", or set FSSPEC_S3_ANON=true for a public bucket" * address.startswith("s3")
        remedy = "Check its password, or sign it again" if is_web(address) else f"Check your credentials{public}"
        return Unreachable(f"access to {address} is refused ({cause}). {remedy}.")
    wrong = isinstance(error, ValueError | TypeError) or getattr(error, "errno", None) == errno.EINVAL
    if wrong or FOR_GOOD.search(kind) or (0 < status < 500 and status not in (408, 429)):
        return Unreachable(f"{address} cannot be fetched ({cause}). Check the address and the storage's settings.")
    return OSError(errno.ECONNRESET, cause)


@cache
def _storage(scheme: str) -> Any:
    import fsspec

    if is_web(scheme):
        import aiohttp

        told = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
        timeout = aiohttp.ClientTimeout(sock_connect=PATIENCE_SECONDS, sock_read=PATIENCE_SECONDS)
        # The environment gives proxies and ~/.netrc. A redirect may be signed, and must be followed to the letter.
        client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False} | told.get("client_kwargs", {})
        return fsspec.filesystem(
            scheme, encoded=True, client_kwargs=client, headers=told.get("headers", {}) | UNCOMPRESSED
        )
    try:
        return fsspec.filesystem(scheme, use_listings_cache=False)  # A replaced object must be noticed.
    except ImportError:
        raise UsageError(f"{scheme}:// needs an extra package: pip install 'wsi-pipeline[{EXTRAS[scheme]}]'") from None
